"""Arrays in a GPU's memory that are known by their addresses, as torch's tensors are."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from symopt.graph.node import DType, Shape
from symopt.graph.tensor import Array
from symopt.runtime.memory import Block, Memory


class Flags(NamedTuple):
    c_contiguous: bool
    forc: bool = True  # a step can copy it, whatever gaps it has


class AddressedArray(ABC):
    """It has what the runtime uses of a pyopencl array. Only `get` waits for the device."""

    shape: Shape
    dtype: DType
    strides: Shape
    ndim: int
    size: int
    nbytes: int
    flags: Flags
    address: int

    @abstractmethod
    def get(self) -> Array: ...

    @abstractmethod
    def set(self, array: "Array | AddressedArray") -> None: ...

    @abstractmethod
    def reshape(self, *shape: Any) -> Self: ...

    @abstractmethod
    def transpose(self, order: Any) -> Self: ...

    def finish(self) -> None:  # noqa: B027
        """Copies are ordered after its writers already."""

    def byte_bounds(self) -> tuple[int, int]:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.address, self.address + last + self.dtype.itemsize


class AddressedMemory(Memory):
    """It holds the counts and the other host scalars too, so that a step needs nothing back."""

    @abstractmethod
    def new_array(self, shape: Shape, dtype: DType) -> AddressedArray:
        """Of zeros."""

    @abstractmethod
    def array_at(self, block: Block, shape: Shape, dtype: DType) -> AddressedArray: ...
