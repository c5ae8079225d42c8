"""torch's tensors as the runtime's arrays."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from symopt.graph.coding import BFLOAT16
from symopt.graph.node import DType
from symopt.graph.tensor import Array
from symopt.runtime.device_array import AddressedArray, Flags

DTYPES: dict[torch.dtype, DType] = {torch.bfloat16: BFLOAT16} | {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "bool", "uint8", "int32", "int64")
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


class TensorArray(AddressedArray):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor = tensor.detach()
        self.shape, self.dtype, self.ndim = tuple(tensor.shape), DTYPES[tensor.dtype], tensor.ndim
        self.strides = tuple(self.dtype.itemsize * stride for stride in tensor.stride())
        self.size, self.nbytes, self.address = tensor.numel(), tensor.nbytes, tensor.data_ptr()
        self.flags = Flags(tensor.is_contiguous())

    def get(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        tensor_of(array).copy_(self.tensor)
        return array

    def set(self, array: Array | AddressedArray) -> None:
        self.tensor.copy_(
            array.tensor if isinstance(array, TensorArray) else tensor_of(np.array(array))
        )

    def reshape(self, *shape: Any) -> Self:
        return type(self)(self.tensor.reshape(*shape))

    def transpose(self, order: Any) -> Self:
        return type(self)(self.tensor.permute(*map(int, order)))


def tensor_of(array: Array) -> Tensor:
    """A view of an array in host memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
