"""The limit that a step is held against: a step that moves bytes and does next to nothing else."""

import functools
import operator
import time
from typing import NamedTuple

import numpy as np

from symopt.errors import DeviceError
from symopt.graph import reductions
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.step import select_step
from symopt.runtime.backend import Device, Runner
from symopt.runtime.store import Store

# With one stream read and three updated, as in Adam, this is 512 MiB: beyond any cache.
ELEMENTS_TO_MEASURE = 1 << 25
# A core keeps more loads in flight when it walks several distant places at once.
_PLACES = (1, 2, 4)
_TRIALS = 4


class Walk(NamedTuple):
    runner: Runner
    store: Store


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
        self._elements, self._read_only, self._read_write = elements, read_only, read_write
        ways = _PLACES[:1] if device.target.kind == "gpu" else _PLACES
        self._walk = self.walk(min(ways, key=self._least_seconds) if ways[1:] else ways[0])

    def run(self) -> float:
        """Move `bytes` once, wait, and return the seconds that it took."""
        return self._seconds(self._walk)

    def walk(self, places: int) -> Walk:
        """A step that cuts each stream in this many pieces, and passes over all of them at once."""
        graph, length = Graph(), -(-self._elements // places)
        read = [graph.zeros(length) for _ in range(places * self._read_only)]
        updated = [graph.zeros(length) for _ in range(places * self._read_write)]
        # Every result depends on every stream, which makes one kernel of them.
        total: Node = functools.reduce(operator.add, read + updated)
        updates = [graph.update(each, total - each) for each in updated]
        step = select_step(graph, updates, [] if updates else [reductions.sum(total)])
        store = Store(graph, self.device.memory)
        store.ensure(step.variables)
        for each in step.variables:  # untouched pages would all be one page of zeros
            store.write(each, np.broadcast_to(np.float32(0), length))
        runner = self.device.build(step, store)
        runner.relocate()
        return Walk(runner, store)

    def _least_seconds(self, places: int) -> float:
        walk = self.walk(places)
        return min(self._seconds(walk) for _ in range(_TRIALS))

    def _seconds(self, walk: Walk) -> float:
        start = time.perf_counter()
        walk.runner.run(b"", {})
        self.device.wait()
        return time.perf_counter() - start


def measure_bandwidth(device: Device, elements: int = ELEMENTS_TO_MEASURE) -> float:
    """Bytes read and written in a second, at best, by streams that no cache holds."""
    traffic = Traffic(device, elements, read_only=1, read_write=3)
    return traffic.bytes / min(traffic.run() for _ in range(7))
