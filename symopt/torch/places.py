"""Where a step finds a tensor: in host memory through NumPy, or on a device through Triton."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from symopt.binding.options import Options
from symopt.errors import DeviceError, InputError
from symopt.graph.node import Shape
from symopt.graph.sparse import SparseRows
from symopt.runtime.addresses import RowsAt
from symopt.runtime.backends.triton.arrays import DTYPES, TensorArray
from symopt.runtime.backends.triton.device import GPU_TYPES, torch_device
from symopt.runtime.backends.triton.memory import is_capturing
from symopt.runtime.devices import ENVIRONMENT_VARIABLE
from symopt.torch.tensors import (
    FLOATS,
    HOST,
    as_array,
    copy_of,
    is_direct,
    real,
    require_memory,
    values_of,
)


@dataclass(frozen=True)
class Place:
    device: torch.device = HOST
    by_triton: bool = False  # on a GPU, and on the CPU under Triton's interpreter

    def options(self, given: Options) -> Options:
        if not self.by_triton:  # where Triton was asked for, this step has no parameters
            return replace(given, device="host") if _triton_choice(given) else given
        return replace(
            given, device="triton" if self.device == HOST else f"triton:{self.device.index}"
        )

    def holds(self, tensor: Tensor) -> bool:
        """Whether a step here can use the tensor's own memory."""
        return tensor.device == self.device and is_direct(tensor)

    def array(self, tensor: Tensor, what: str) -> Any:
        """A view of a tensor that it `holds`."""
        if not self.by_triton:
            return as_array(tensor, what)
        if real(tensor).dtype not in DTYPES:
            raise InputError(f"{what} has dtype {tensor.dtype}, which symopt cannot use.")
        require_memory(tensor, what)
        return TensorArray(real(tensor))

    def values(self, tensor: Tensor, what: str) -> Any:
        """Any tensor as an input of a step here."""
        if not self.by_triton:
            return values_of(tensor, what)
        held = tensor if self.holds(tensor) else copy_of(tensor, what, self.device)
        return self.array(held.detach().contiguous(), what)

    def rows(self, indices: Tensor, values: Tensor, shape: Shape, what: str) -> RowsAt | SparseRows:
        """The parts of a sparse tensor of `shape`, which must outlive the step, as an input."""
        count = indices.shape[1]
        if (
            not self.by_triton
            and values.shape == (count, *shape[1:])
            and values.dtype in FLOATS
            and indices.is_contiguous()
            and values.is_contiguous()
            and is_direct(values)
            and all(rows := RowsAt(indices.data_ptr(), values.data_ptr(), count))
        ):
            return rows
        return SparseRows(self.values(indices[0], what), self.values(values, what))

    def refuse_capture(self, reason: str) -> None:
        if is_capturing(self.device):
            raise DeviceError(f"A graph cannot capture this step: {reason}")


IN_HOST_MEMORY = Place()


def _triton_choice(options: Options) -> str | None:
    choice = os.environ.get(ENVIRONMENT_VARIABLE, "") if options.device is None else options.device
    name = choice.strip().lower() if isinstance(choice, str) else ""
    return name if name.startswith("triton") else None


def place_of(tensor: Tensor, options: Options, what: str = "A parameter") -> Place:
    if tensor.device.type in GPU_TYPES:
        return Place(tensor.device, by_triton=True)
    if not tensor.is_cpu:
        raise InputError(
            f"{what} is on the device {str(tensor.device)!r}, but symopt.torch updates tensors on "
            f"the CPU, {' and '.join(map(repr, GPU_TYPES))}. Move it, or use torch.optim for it."
        )
    if not (choice := _triton_choice(options)):
        return IN_HOST_MEMORY
    if torch_device(choice) != HOST:
        raise InputError(f"{what} is on the CPU, which Triton cannot reach. Leave `device` unset.")
    return Place(HOST, by_triton=True)
