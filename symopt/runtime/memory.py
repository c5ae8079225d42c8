"""Where tensors live: in host memory that kernels reach directly, or in a device's buffers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from symopt.codegen.arenas import ALIGNMENT, packed
from symopt.graph.coding import stored_bytes
from symopt.graph.node import DType, Node, Shape
from symopt.graph.tensor import Array, as_bytes
from symopt.runtime.addresses import address_of


class Block(NamedTuple):
    """Contiguous bytes. Holding it keeps them alive."""

    buffer: Any  # a pyopencl buffer, an array of bytes, or a dict of parts by their first byte
    offset: int
    size: int

    def part(self, offset: int) -> "Block":
        """All from `offset` on."""
        return Block(self.buffer, self.offset + offset, self.size - offset)


class Memory(ABC):
    largest: int  # bytes in one arena
    is_host = False  # whether `view` can show its blocks

    def allocate(self, sizes: Sequence[int]) -> list[Block]:
        """Zeroed blocks, packed into few arenas."""
        blocks: list[Block] = []
        for placed in packed(sizes, self.largest):
            arena = self._arena(max(sum(placed[-1]), ALIGNMENT))
            blocks += [Block(arena, offset, size) for offset, size in placed]
        return blocks

    def allocate_tensors(self, tensors: Sequence[Node]) -> list[Block]:
        return self.allocate([stored_bytes(tensor) for tensor in tensors])

    @abstractmethod
    def _arena(self, size: int) -> Any: ...

    @abstractmethod
    def upload(self, block: Block, array: Array) -> None:
        """Copy `array`, in any layout, to the start of `block`."""

    def start_upload(self, block: Block, array: Array) -> None:
        """`upload`, which may read `array` until the device is next waited for."""
        self.upload(block, array)

    def addresses(self, blocks: Collection[Block]) -> list[int]:
        """What an `AddressLauncher` writes in its tables."""
        raise NotImplementedError

    @abstractmethod
    def download(self, block: Block, array: Array) -> None:
        """Fill `array`, in any layout, from the start of `block`."""

    @abstractmethod
    def borrow(self, array: Any) -> Block | None:
        """The caller's array as a block, if kernels can use it where it lies."""


class HostMemory(Memory):
    # Arenas come from NumPy, which asks for huge pages; a cap lets a huge request fail alone.
    largest = 1 << 30
    is_host = True

    def _arena(self, size: int) -> Array:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % ALIGNMENT :]

    def upload(self, block: Block, array: Array) -> None:
        view(block, array.shape, array.dtype)[...] = array

    def download(self, block: Block, array: Array) -> None:
        array[...] = view(block, array.shape, array.dtype)

    def addresses(self, blocks: Collection[Block]) -> list[int]:
        return [address_of(block.buffer) + block.offset for block in blocks]

    def borrow(self, array: Any) -> Block | None:
        if isinstance(array, np.ndarray) and array.flags.c_contiguous:
            return Block(as_bytes(np.asarray(array)), 0, array.nbytes)
        return None


def view(block: Block, shape: Shape, dtype: DType) -> Array:
    """The start of a block of host memory, as an array."""
    return np.ndarray(shape, dtype, block.buffer, block.offset)
