"""Memory in a device's own buffers."""

from typing import Any

import numpy as np

from symopt.graph.tensor import Array, as_bytes
from symopt.runtime.driver import check_process
from symopt.runtime.feeds import is_device_array
from symopt.runtime.memory import Block, Memory


class BufferMemory(Memory):
    def __init__(self, queue: Any) -> None:
        self.queue = queue
        self.largest = min(queue.device.max_mem_alloc_size, 1 << 32)

    def _arena(self, size: int) -> Any:
        import pyopencl as cl

        check_process()
        size += -size % 4
        try:
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
            # Drivers allocate on first use, so this is where they run out.
            cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), 0, size).wait()
        except cl.Error as error:
            device = self.queue.device
            raise MemoryError(
                f"the device has {device.global_mem_size:,} bytes, at most "
                f"{device.max_mem_alloc_size:,} in one buffer, and said {error}. Use device='cpu'."
            ) from None
        return buffer

    def upload(self, block: Block, array: Array) -> None:
        self.start_upload(block, array, blocking=True)

    def start_upload(self, block: Block, array: Array, blocking: bool = False) -> Any:
        """Keep the event that this returns, since dropping it waits for the copy."""
        import pyopencl as cl

        check_process()
        if not array.size:
            return None
        data = as_bytes(np.ascontiguousarray(array))
        return cl.enqueue_copy(
            self.queue, block.buffer, data, dst_offset=block.offset, is_blocking=blocking
        )

    def download(self, block: Block, array: Array) -> None:
        import pyopencl as cl

        check_process()
        packed = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        if array.size:
            cl.enqueue_copy(self.queue, as_bytes(packed), block.buffer, src_offset=block.offset)
        if packed is not array:
            array[...] = packed

    def borrow(self, array: Any) -> Block | None:
        import pyopencl as cl

        usable = (
            is_device_array(array)
            and array.flags.c_contiguous
            and isinstance(array.base_data, cl.MemoryObjectHolder)
            and array.context == self.queue.context
            and array.offset % array.dtype.itemsize == 0
        )
        return Block(array.base_data, array.offset, array.nbytes) if usable else None
