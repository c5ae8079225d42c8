"""Memory from torch's allocator. Every copy is ordered by torch's current stream."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.errors import DeviceError
from symopt.graph.node import DType, Shape
from symopt.graph.tensor import Array, as_bytes
from symopt.runtime.backends.triton.arrays import TORCH_DTYPES, TensorArray
from symopt.runtime.device_array import AddressedMemory
from symopt.runtime.memory import Block

_BYTE = np.dtype(np.uint8)
_MOST_PINNED = 16 << 20  # torch keeps pinned memory for ever, so larger copies wait instead


class TorchMemory(AddressedMemory):
    largest = 1 << 30

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @torch.inference_mode(False)
    def zeros(self, shape: Shape, dtype: DType) -> Tensor:
        try:
            return torch.zeros(shape, dtype=TORCH_DTYPES[dtype], device=self.device)
        except RuntimeError as error:
            raise MemoryError(str(error)) from None

    @torch.inference_mode(False)
    def pinned(self, size: int) -> Tensor:
        """Bytes in host memory, which the device copies without making the host wait."""
        pin = self.device.type != "cpu"
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)

    def _arena(self, size: int) -> Tensor:
        return self.zeros((size,), _BYTE)

    def new_array(self, shape: Shape, dtype: DType) -> TensorArray:
        return TensorArray(self.zeros(shape, dtype))

    def array_at(self, block: Block, shape: Shape, dtype: DType) -> TensorArray:
        return TensorArray(tensor_at(block, shape, dtype))

    def upload(self, block: Block, array: Array) -> None:
        if array.size:
            self.array_at(block, array.shape, array.dtype).set(array)

    def start_upload(self, block: Block, array: Array, through: Tensor | None = None) -> None:
        if through is None and is_capturing(self.device):
            raise DeviceError("A graph cannot capture a step that has inputs in host memory.")
        if through is None and not 0 < array.nbytes <= _MOST_PINNED:
            return self.upload(block, array)
        pinned = self.pinned(array.nbytes) if through is None else through[: array.nbytes]
        pinned.numpy()[:] = as_bytes(np.ascontiguousarray(array))
        tensor_at(block, (array.nbytes,), _BYTE).copy_(pinned, non_blocking=True)

    def download(self, block: Block, array: Array) -> None:
        if array.size:
            array[...] = self.array_at(block, array.shape, array.dtype).get()

    def addresses(self, blocks: Collection[Block]) -> list[int]:
        # An empty tensor has no address, but 0 would say that it is absent.
        return [(block.buffer.data_ptr() or 64) + block.offset for block in blocks]

    def borrow(self, array: Any) -> Block | None:
        usable = (
            isinstance(array, TensorArray)
            and array.tensor.device == self.device
            and array.flags.c_contiguous
            and array.address % array.dtype.itemsize == 0
        )
        return Block(array.tensor, 0, array.nbytes) if usable else None


def tensor_at(block: Block, shape: Shape, dtype: DType) -> Tensor:
    """The start of a block, as a tensor."""
    whole: Tensor = block.buffer
    size = math.prod(shape) * dtype.itemsize
    raw = whole.as_strided((whole.numel(),), (1,)).view(torch.uint8)
    return raw[block.offset : block.offset + size].view(TORCH_DTYPES[dtype]).view(shape)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the current stream is being recorded in a graph, and not run."""
    return device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing()
