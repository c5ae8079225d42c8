"""torch's tensors as NumPy arrays and back, with no copy."""

import bisect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.errors import InputError
from symopt.graph.coding import BFLOAT16, FLOAT16
from symopt.graph.node import FLOAT32, FLOAT64, DType
from symopt.graph.tensor import Array
from symopt.runtime.backends.triton.arrays import DTYPES, TORCH_DTYPES, tensor_of
from symopt.runtime.overlap import span_of

HOST = torch.device("cpu")  # named wherever it is meant, whatever torch's default is

FLOATS: dict[torch.dtype, DType] = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
}


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Any) -> Tensor:
    """The part of a DTensor that this process holds, or any other tensor as it is."""
    if type(tensor) is not Tensor and is_distributed(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor  # type: ignore[no-any-return]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class decides what operations on it mean, so that its memory tells nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_direct(tensor: Tensor) -> bool:
    """Whether its memory holds its values, which that of a wrapper or a lazy conjugate does not."""
    return tensor.layout is torch.strided and not (
        is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg()
    )


def is_shared(tensor: Tensor) -> bool:
    """Whether other processes may hold its memory."""
    held: Any = local(tensor)
    return bool(held.is_cpu and is_direct(held) and held.is_shared())


def copy_of(tensor: Tensor, what: str, device: torch.device = HOST) -> Tensor:
    """The values of any tensor in a plain and dense one."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    try:
        copy.copy_(tensor.detach() if tensor.layout is torch.strided else tensor.to_dense())
    except Exception as error:  # a subclass may raise anything
        raise InputError(
            f"{what}, a {type(tensor).__name__} on {str(tensor.device)!r}, cannot be copied to a "
            f"plain tensor ({error}). Use torch.optim for it."
        ) from error
    return copy


def real(tensor: Tensor) -> Tensor:
    """As in torch.optim, a complex number is updated as two real ones."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


class _Memory:
    """`Tensor.numpy` refuses bfloat16, and forbids resizing the storage ever after."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self.storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(size * stride for stride in tensor.stride()),
            "typestr": f"<u{size}",
        }


def as_array(tensor: Tensor, what: str) -> Array:
    """A view that is valid until torch moves the storage, which changes `data_ptr`."""
    tensor = real(tensor)
    if tensor.dtype not in DTYPES:
        raise InputError(f"{what} has dtype {tensor.dtype}, which symopt cannot use.")
    if not tensor.numel():
        return np.empty(tensor.shape, DTYPES[tensor.dtype])
    require_memory(tensor, what)
    return np.asarray(_Memory(tensor)).view(DTYPES[tensor.dtype])


def values_of(tensor: Tensor, what: str) -> Array:
    """A view where there can be one, and otherwise a copy."""
    return as_array(tensor if tensor.is_cpu and is_direct(tensor) else copy_of(tensor, what), what)


def require_memory(tensor: Tensor, what: str) -> None:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise InputError(f"{what} has no memory: its storage was freed.")


def as_tensor(array: Array) -> Tensor:
    if not array.size:  # its address is another tensor's, which `torch.save` would object to
        return torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device=HOST)
    return tensor_of(array)


def read_only(tensors: Sequence[Tensor]) -> list[bool]:
    """Whether the system forbids writing to each, as when it maps a file. torch cannot say."""
    foreign = [
        t.is_cpu and bool(t.numel()) and not t.untyped_storage().resizable() for t in tensors
    ]
    if not any(foreign) or not (maps := Path("/proc/self/maps")).exists():
        return [False] * len(tensors)
    regions = [line.split(maxsplit=2) for line in maps.read_bytes().splitlines()]
    starts = [int(region[0].partition(b"-")[0], 16) for region in regions]
    return [
        is_foreign and b"w" not in regions[bisect.bisect(starts, tensor.data_ptr()) - 1][1]
        for tensor, is_foreign in zip(tensors, foreign, strict=True)
    ]


def overlaps(arrays: Sequence[Array]) -> list[tuple[int, int]]:
    """The positions of the arrays that share memory: ascending pairs, in order."""
    pairs: list[tuple[int, int]] = []
    reaching: list[tuple[int, int]] = []
    for start, end, k in sorted((*span_of(a), k) for k, a in enumerate(arrays) if a.size):
        reaching = [(stop, j) for stop, j in reaching if stop > start]
        sharing = (j for _, j in reaching if _share_memory(arrays[j], arrays[k]))
        pairs += [(min(j, k), max(j, k)) for j in sharing]
        reaching.append((end, k))
    return sorted(pairs)


def _share_memory(a: Any, b: Any) -> bool:
    """On a device, all that reach into each other's range are taken to."""
    return not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or np.shares_memory(a, b)


def device_name(device: object) -> object:
    """A `torch.device` stands for its kind. Anything else is left for the runtime to judge."""
    return device.type if isinstance(device, torch.device) else device
