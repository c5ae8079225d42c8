"""The limit that a step is held against: a step that moves bytes and does next to nothing else."""

import functools
import operator
import time

import numpy as np

from symopt.errors import DeviceError
from symopt.graph import reductions
from symopt.graph.graph import Graph
from symopt.graph.step import select_step
from symopt.runtime.backend import Device, Runner
from symopt.runtime.store import Store

# With one stream read and three updated, as in Adam, this is 512 MiB: beyond any cache.
ELEMENTS_TO_MEASURE = 1 << 25
# A core keeps more loads in flight when it walks several distant places at once.
_PLACES = (1, 2, 4)
_TRIALS = 3
_GAP = 576  # bytes between pieces, which would otherwise evict each other from the cache


class Traffic:
    """Streams of `elements` floats: `read_only` are read, and `read_write` updated in place.

    Several ways to walk them are timed, and `run` uses the fastest, so that the limit flatters
    no step.
    """

    def __init__(self, device: Device, elements: int, read_only: int, read_write: int) -> None:
        if elements < 1 or min(read_only, read_write) < 0 or not read_only + read_write:
            raise ValueError("Traffic needs at least one stream of at least one element.")
        if not device.runs_kernels:
            raise DeviceError("The NumPy evaluator runs no kernels: choose another device.")
        self.device = device
        self.bytes = 4 * elements * (read_only + 2 * read_write)
        self._elements, self._read_only = elements, read_only
        size = 4 * elements + _GAP * 2 * max(_PLACES)
        try:
            self._streams = device.memory.allocate([size] * (read_only + read_write))
        except MemoryError as error:
            raise DeviceError(f"Cannot allocate streams of {size:,} bytes: {error}") from None
        for stream in self._streams:  # untouched pages would all be one page of zeros
            device.memory.upload(stream, np.broadcast_to(np.uint8(0), size))
        self.walks = list(map(self._walk, _PLACES if device.target.on_cpu else _PLACES[:1]))
        # In turns, since the bandwidth of a shared machine changes from one second to the next.
        rounds = [list(map(self._seconds, self.walks)) for _ in range(1 + _TRIALS)]
        self._fastest = self.walks[int(np.min(rounds[1:], axis=0).argmin())]

    def run(self) -> float:
        """Move `bytes` once, wait, and return the seconds that it took."""
        return self._seconds(self._fastest)

    def _walk(self, places: int) -> Runner:
        """A step that cuts each stream in this many pieces, and passes over all of them at once."""
        graph, length = Graph(), -(-self._elements // places)
        store, stride = Store(graph, self.device.memory), 4 * length + -4 * length % 64 + _GAP
        for stream in self._streams:
            for place in range(places):
                store.blocks[graph.zeros(length)] = stream.part(place * stride)
        pieces = list(store.blocks)
        # Every result depends on every piece, which makes one kernel of them.
        total = functools.reduce(operator.add, pieces)
        updates = [graph.update(each, total + each) for each in pieces[places * self._read_only :]]
        step = select_step(graph, updates, [] if updates else [reductions.sum(total)])
        runner = self.device.build(step, store)
        runner.relocate()
        return runner

    def _seconds(self, walk: Runner) -> float:
        start = time.perf_counter()
        walk.run(b"", {})
        self.device.wait()
        return time.perf_counter() - start


def measure_bandwidth(device: Device, elements: int = ELEMENTS_TO_MEASURE) -> float:
    """Bytes read and written in a second, at best, by streams that no cache holds."""
    traffic = Traffic(device, elements, read_only=1, read_write=3)
    return traffic.bytes / min(traffic.run() for _ in range(7))
