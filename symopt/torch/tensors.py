"""torch's tensors as NumPy arrays and back, with no copy."""

import bisect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from symopt.errors import InputError
from symopt.graph.coding import BFLOAT16, FLOAT16
from symopt.graph.node import FLOAT32, FLOAT64, DType
from symopt.graph.tensor import Array

FLOATS: dict[torch.dtype, DType] = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
}
_DTYPES = FLOATS | {
    getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int32", "int64")
}

address_of = torch._C.TensorBase.data_ptr


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Any) -> Tensor:
    """The part of a DTensor that this process holds, or any other tensor as it is."""
    held: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return held


def real(tensor: Tensor) -> Tensor:
    """As in torch.optim, a complex number is updated as two real ones."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def resolved(tensor: Tensor) -> Tensor:
    """Real numbers whose memory holds their values, which a lazy conjugate's does not."""
    return real(tensor.detach().resolve_conj().resolve_neg())


def require_cpu(tensor: Tensor, what: str) -> None:
    if not tensor.is_cpu:
        raise InputError(
            f"{what} is on the device {str(tensor.device)!r}, but symopt.torch updates CPU "
            "tensors only. Keep it on the CPU, or use torch.optim for it."
        )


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
    if tensor.dtype not in _DTYPES:
        raise InputError(f"{what} has dtype {tensor.dtype}, which symopt cannot use.")
    if not tensor.numel():
        return np.empty(tensor.shape, _DTYPES[tensor.dtype])
    require_memory(tensor, what)
    return np.asarray(_Memory(tensor)).view(_DTYPES[tensor.dtype])


def require_memory(tensor: Tensor, what: str) -> None:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    if not tensor.data_ptr() or tensor.untyped_storage().nbytes() < needed:
        raise InputError(
            f"{what} has no memory of its own: its storage was freed, or its type, "
            f"{type(tensor).__name__}, only wraps other tensors."
        )


def as_tensor(array: Array) -> Tensor:
    if not array.size:  # its address is another tensor's, which `torch.save` would object to
        (dtype,) = (theirs for theirs, ours in _DTYPES.items() if ours == array.dtype)
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_only(tensors: Sequence[Tensor]) -> list[bool]:
    """Whether the system forbids writing to each, as when it maps a file. torch cannot say."""
    foreign = [bool(t.numel()) and not t.untyped_storage().resizable() for t in tensors]
    maps = Path("/proc/self/maps")
    if not any(foreign) or not maps.exists():
        return [False] * len(tensors)
    regions = [line.split(maxsplit=2) for line in maps.read_bytes().splitlines()]
    starts = [int(region[0].partition(b"-")[0], 16) for region in regions]
    return [
        is_foreign and b"w" not in regions[bisect.bisect(starts, tensor.data_ptr()) - 1][1]
        for tensor, is_foreign in zip(tensors, foreign, strict=True)
    ]


def guard_for(tensors: Sequence[Tensor]) -> Any:
    """A test, in one call to C++, that as many tensors have these types, shapes and strides."""
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def device_name(device: object) -> object:
    """A `torch.device` stands for its kind. Anything else is left for the runtime to judge."""
    return device.type if isinstance(device, torch.device) else device
