"""Memory in a device's own buffers."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from symopt.codegen.passes.parts import part_starts
from symopt.graph.coding import stored_bytes
from symopt.graph.node import Node
from symopt.graph.tensor import Array, as_bytes
from symopt.runtime.backends.opencl.driver import check_process
from symopt.runtime.feeds import is_device_array, is_packed
from symopt.runtime.memory import Block, Memory

_LARGEST_FILL = 1 << 30  # NVIDIA's driver is unreliable from 2 GiB
_MOST_UPLOADS = 64  # under way at once


class BufferMemory(Memory):
    def __init__(self, queue: Any) -> None:
        import pyopencl as cl

        self.queue, self._context, self._buffer_type = queue, queue.context, cl.MemoryObjectHolder
        self.uploads: deque[Any] = deque()  # events, which are kept since dropping one waits
        self.largest = min(queue.device.max_mem_alloc_size, 1 << 32)
        self.largest_buffer: int = queue.device.max_mem_alloc_size

    def allocate_tensors(self, tensors: Sequence[Node]) -> list[Block]:
        if sum(map(stored_bytes, tensors)) > (held := self.queue.device.global_mem_size):
            raise MemoryError(f"the device has {held:,} bytes in all. Use device='cpu'.")
        edges = [[*part_starts(t, self.largest_buffer), stored_bytes(t)] for t in tensors]
        blocks = iter(self.allocate([b - a for each in edges for a, b in pairwise(each)]))
        return [
            Block(dict(zip(starts, blocks, strict=False)), 0, size) if starts[1:] else next(blocks)
            for *starts, size in edges
        ]

    def _arena(self, size: int) -> Any:
        import pyopencl as cl

        check_process()
        size += -size % 4
        try:
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
            # Drivers allocate on first use, so this is where they run out.
            for start in range(0, size, _LARGEST_FILL):
                length = min(size - start, _LARGEST_FILL)
                cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), start, length).wait()
        except cl.Error as error:
            device = self.queue.device
            raise MemoryError(
                f"the device has {device.global_mem_size:,} bytes, at most "
                f"{device.max_mem_alloc_size:,} in one buffer, and said {error}. Use device='cpu'."
            ) from None
        return buffer

    def upload(self, block: Block, array: Array) -> None:
        self.start_upload(block, array)
        self.finish_uploads()

    def start_upload(self, block: Block, array: Array) -> None:
        import pyopencl as cl

        check_process()
        for buffer, offset, piece in _pieces(block, as_bytes(np.ascontiguousarray(array))):
            event = cl.enqueue_copy(self.queue, buffer, piece, dst_offset=offset, is_blocking=False)
            self.uploads.append(event)
        self.finish_uploads(_MOST_UPLOADS)

    def finish_uploads(self, but: int = 0) -> None:
        while len(self.uploads) > but:
            self.uploads.popleft().wait()

    def download(self, block: Block, array: Array) -> None:
        import pyopencl as cl

        check_process()
        packed = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        for buffer, offset, piece in _pieces(block, as_bytes(packed)):
            cl.enqueue_copy(self.queue, piece, buffer, src_offset=offset)
        if packed is not array:
            array[...] = packed

    def borrow(self, array: Any) -> Block | None:
        usable = (
            is_device_array(array)
            and is_packed(array)
            and isinstance(array.base_data, self._buffer_type)
            and array.context == self._context
            and array.offset % array.dtype.itemsize == 0
        )
        return Block(array.base_data, array.offset, array.nbytes) if usable else None


def part_of(block: Block, number: int) -> Block:
    """Where the tensor would begin, if all of it lay in the buffer of that part."""
    if not isinstance(block.buffer, dict):
        return block
    start, part = list(block.buffer.items())[number]
    return Block(part.buffer, part.offset - start, block.size)


def _pieces(block: Block, data: Array) -> list[tuple[Any, int, Array]]:
    """The buffer and offset of each piece of `data`."""
    if not isinstance(block.buffer, dict):
        return [(block.buffer, block.offset, data)] if data.size else []
    parts = block.buffer.items()
    return [(part.buffer, part.offset, data[start : start + part.size]) for start, part in parts]
