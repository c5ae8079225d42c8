"""The limit that a step is held against: kernels that move bytes and do nothing else."""

import time
from string import Template
from typing import Any

import numpy as np

from symopt.errors import DeviceError
from symopt.runtime.devices import Device, kind_of, open_device
from symopt.runtime.launch import Launch, build
from symopt.runtime.memory import Block, HostMemory

_WORD = 4
_LINE = 16  # words
_PIECE = 4096  # lines that one work-item of a CPU takes
_TRIALS = 3
# With one stream read and three updated, as in Adam, this is 512 MiB: beyond any cache.
ELEMENTS_TO_MEASURE = 1 << 25

_HEADER = """\
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define AHEAD(p) __builtin_prefetch((const void *)((size_t)(p) + 1024))
#else
#define AHEAD(p)
#endif
"""

# A core keeps more loads in flight when it walks several distant places at once.
_CPU = Template("""
__kernel void $name($parameters, long count) {
  $pointers
  const long length = (count + get_global_size(0) - 1) / get_global_size(0);
  const long begin = get_global_id(0) * length, end = min(begin + length, count);
  const long part = (end - begin + $ways - 1) / $ways;
  uint16 total = 0;
  for (long j = begin; j < begin + part; ++j)
    _Pragma("unroll") for (int way = 0; way < $ways; ++way) {
      const long i = j + way * part;
      if (i < end) { $prefetch $move }
    }
  $sink
}
""")

_GPU = Template("""
__kernel void $name($parameters, long count) {
  $pointers
  uint4 total = 0;
  for (long i = get_global_id(0); i < 4 * count; i += get_global_size(0)) { $move }
  $sink
}
""")


class Traffic:
    """Streams of `elements` 4-byte words: `read_only` are read, `read_write` updated in place.

    `device` is a runtime's `device`, or what `Runtime` takes. Several plain ways to walk memory
    are timed here, and `run` uses the fastest, so that the limit flatters no step.
    """

    def __init__(self, device: Any, elements: int, read_only: int, read_write: int) -> None:
        if elements < 1 or min(read_only, read_write) < 0 or not read_only + read_write:
            raise ValueError("Traffic needs at least one stream of at least one element.")
        self.device = device if isinstance(device, Device) else open_device(device, None, None)
        if self.device.queue is None:
            raise DeviceError("The NumPy evaluator runs no kernels: choose an OpenCL device.")
        self.bytes = _WORD * elements * (read_only + 2 * read_write)
        self._lines = -(-elements // _LINE)
        self._read_only = read_only
        self._on_host = isinstance(self.device.memory, HostMemory)
        try:
            sizes = [_WORD * _LINE * self._lines] * (read_only + read_write)
            self.streams: list[Block] = self.device.memory.allocate(sizes)
        except MemoryError as error:
            raise DeviceError(f"Cannot allocate {sum(sizes):,} bytes: {error}") from None
        for stream in self.streams:  # untouched pages would all be one page of zeros
            self.device.memory.upload(stream, np.broadcast_to(np.uint32(1), _LINE * self._lines))
        self.launches = self._gpu() if kind_of(self.device.queue.device) == "gpu" else self._cpu()
        rounds = [list(map(_seconds, self.launches)) for _ in range(1 + _TRIALS)]
        self.launch = self.launches[int(np.min(rounds[1:], axis=0).argmin())]

    def run(self) -> float:
        """Move `bytes` once, wait, and return the seconds that it took."""
        return _seconds(self.launch)

    def _cpu(self) -> list[Launch]:
        device = self.device
        prefetch = " ".join(f"AHEAD(s{k} + i);" for k in range(len(self.streams)))
        walks = {
            "plain": (1, ""),
            "one": (1, prefetch),
            "two": (2, prefetch),
            "four": (4, prefetch),
        }
        source = _HEADER + "".join(
            self._source(_CPU, "uint16", name=name, ways=ways, prefetch=ahead)
            for name, (ways, ahead) in walks.items()
        )
        # More work-items than `threads` would use cores that the runtime was told to leave.
        whole = device.threads == device.queue.device.max_compute_units
        shared = max(device.threads, min(self._lines // _PIECE, 16 * device.threads) * whole)
        grids = [(device.queue, items) for items in {device.threads, shared}]
        if device.calling_thread is not None and self.bytes < 1 << 26:
            grids.append((device.calling_thread, 1))
        return [self._launch(q, source, name, items, 1) for q, items in grids for name in walks]

    def _gpu(self) -> list[Launch]:
        queue, size = self.device.queue, self.device.target.group_size
        source = self._source(_GPU, "uint4", name="plain")
        most = -(-4 * self._lines // size)
        grids = {min(most, each * queue.device.max_compute_units) for each in (8, 32, 1 << 14)}
        return [self._launch(queue, source, "plain", groups * size, size) for groups in grids]

    def _source(self, template: Template, vector: str, **values: object) -> str:
        numbers = range(len(self.streams))
        base = "ulong" if self._on_host else "__global char *"
        pointer = f"__global {vector} *"
        # Every load comes before the first store, since the compiler cannot know them apart.
        move = [f"const {vector} x{k} = s{k}[i];" for k in numbers]
        fed = " + ".join(["1u", *(f"x{k}" for k in numbers[: self._read_only])])
        stores = [f"s{k}[i] = x{k} + {fed};" for k in numbers[self._read_only :]]
        lanes = " | ".join(f"total.s{lane:x}" for lane in range(int(vector[4:])))
        return template.substitute(
            values,
            parameters=", ".join(f"{base} b{k}, long at{k}" for k in numbers),
            pointers=" ".join(f"{pointer}s{k} = ({pointer})(b{k} + at{k});" for k in numbers),
            move=" ".join(move + (stores or [f"total |= {fed};"])),
            # Never true, but without it a compiler drops loads that feed no store.
            sink="" if stores else f"if (({lanes}) == UINT_MAX) s0[0] = total;",
        )

    def _launch(self, queue: Any, source: str, name: str, items: int, group: int) -> Launch:
        import pyopencl as cl

        kernel = cl.Kernel(build(queue.context, queue.device, source), name)
        arguments: list[Any] = []
        for buffer, offset, _ in self.streams:
            base = np.uint64(buffer.ctypes.data) if self._on_host else buffer
            arguments += [base, np.int64(offset)]
        kernel.set_args(*arguments, np.int64(self._lines))
        return queue, kernel, (items,), (group,)


def measure_bandwidth(device: Any, elements: int = ELEMENTS_TO_MEASURE) -> float:
    """Bytes read and written in a second, at best, by streams that no cache holds."""
    traffic = Traffic(device, elements, read_only=1, read_write=3)
    return traffic.bytes / min(traffic.run() for _ in range(7))


def _seconds(launch: Launch) -> float:
    import pyopencl as cl

    start = time.perf_counter()
    try:
        cl.enqueue_nd_range_kernel(*launch)
    finally:
        launch[0].finish()
    return time.perf_counter() - start
