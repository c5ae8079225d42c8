"""The owner of a graph's variables on one device."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from symopt.codegen.target import Target
from symopt.errors import DeviceError, GraphError, InputError
from symopt.graph.coding import decode, encode, stored_shape
from symopt.graph.collector import without_collection
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT64, Node, Tier
from symopt.graph.step import select_step
from symopt.graph.tensor import Array
from symopt.runtime.checkpoint import load_runtime, save_runtime
from symopt.runtime.devices import checked_threads, open_device
from symopt.runtime.executable import Executable
from symopt.runtime.feeds import checked_array, is_device_array, on_host
from symopt.runtime.store import Store

_SECONDS_TO_FINISH = 10
# Not a WeakSet, whose callback is Python code: that would swallow a Ctrl-C which came during it.
_runtimes: set["weakref.ref[Runtime]"] = set()


class Runtime:
    """Holds the variables of `graph`; the steps that it compiles share them.

    `device` is "host", "cpu", "gpu", "triton", "numpy", part of a name that `symopt doctor`
    lists, or a pyopencl queue. By default it is what SYMOPT_DEVICE says, or else the best OpenCL
    device that works, or else "host".
    `threads` limits the cores of a CPU device. `target` overrides how kernels are written.
    """

    def __init__(
        self,
        graph: Graph,
        device: Any = None,
        *,
        threads: int | None = None,
        target: Target | str | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise GraphError(f"A runtime needs a Graph, not {type(graph).__name__}.")
        self.graph = graph
        self.device = open_device(device, threads, target, _has_float64(graph))
        self.target = self.device.target
        self.store = Store(graph, self.device.memory)
        self.lock = threading.RLock()
        self.originals: dict[Node, Array] = {}  # of the weights that `substitute` replaced
        self._substitutions: dict[tuple[Node, ...], Executable] = {}
        _runtimes.add(weakref.ref(self, _runtimes.discard))

    @property
    def queue(self) -> Any:
        """The pyopencl queue on which to make arrays for this runtime."""
        return self.device.queue

    @property
    def threads(self) -> int:
        """How many cores a large step uses on a CPU. Assign a count, or None for the default."""
        return self.device.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        if count != self.device.thread_limit:
            self.device.thread_limit = checked_threads(count)

    def wait(self) -> None:
        """Return when the device has finished. Only steps on pyopencl arrays return sooner."""
        with self.lock:
            self.device.wait()

    @without_collection
    def compile(
        self, updates: Node | Iterable[Node], outputs: Node | Iterable[Node] = ()
    ) -> Executable:
        """Build a step that runs `updates` and returns the values of `outputs`."""
        step = select_step(self.graph, updates, outputs)
        with self.lock:
            self.store.ensure(step.variables)
            return Executable(self, step)

    def read(self, variable: Node | str) -> Array:
        """A copy of a variable, given by node or by name. Narrow state comes as float32."""
        node = self.graph.lookup(variable)
        with self.lock:
            stored = self.store.read(node)
        return decode(node, stored) if node.tensor.owner is not None else stored

    def write(self, variable: Node | str, value: ArrayLike) -> None:
        """Copy `value` into a variable, given by node or by name."""
        node = self.graph.lookup(variable)
        array = on_host(checked_array(node, value, node.shape, convert=True))
        with self.lock:
            self.store.write(node, encode(node, array))

    def attach(self, variable: Node | str, array: Any) -> None:
        """Make the caller's NumPy or pyopencl array the variable: steps update it in place."""
        node = self.graph.lookup(variable)
        if node.tier is Tier.HOST or not (isinstance(array, np.ndarray) or is_device_array(array)):
            raise InputError(f"Cannot keep {node!r} in a {type(array).__name__}: pass an array.")
        if array.dtype != node.tensor.storage:
            raise InputError(f"Cannot keep {node!r} in an array of dtype {array.dtype}.")
        if array.shape != stored_shape(node):
            raise InputError(f"Cannot keep {node!r} in an array of shape {array.shape}.")
        with self.lock:
            self.store.attach(node, array)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every variable and hyperparameter to one safetensors file, atomically."""
        with self.lock:
            save_runtime(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume from what `save` wrote for an equal graph. If it raises, nothing has changed."""
        with self.lock:
            load_runtime(self, path)

    def substitute(self, values: Mapping[Node, Node]) -> None:
        """Set each variable to the value of an expression, until `restore`."""
        with self.lock:
            self.restore()
            expressions = tuple(values.values())
            if expressions not in self._substitutions:
                self._substitutions[expressions] = self.compile([], expressions)
                self._substitutions[expressions].runtime = weakref.proxy(self)  # or a cycle
            computed = self._substitutions[expressions].execute()
            self.originals = {self.graph.lookup(node): self.read(node) for node in values}
            for variable, value in zip(self.originals, computed, strict=True):
                self.write(variable, self.store.in_axis_order(variable, value))

    def restore(self) -> None:
        """Undo `substitute`, bit for bit."""
        with self.lock:
            for variable, original in self.originals.items():
                self.store.write(variable, original)
            self.originals = {}


def _has_float64(graph: Graph) -> bool:
    tensors = (*graph.variables.values(), *graph.inputs.values())
    return any(node.dtype == FLOAT64 and node.tier is not Tier.HOST for node in tensors)


def _living() -> list[Runtime]:
    return [runtime for each in list(_runtimes) if (runtime := each()) is not None]


@atexit.register
def _stop_stepping() -> None:
    """A daemon thread that is inside a driver when Python ends aborts the process.

    The locks are never released, so such a thread waits in Python, where it can be ended.
    """
    for runtime in _living():
        if runtime.lock.acquire(timeout=_SECONDS_TO_FINISH):
            with suppress(DeviceError):  # a forked child has nothing to wait for
                runtime.device.wait()


def _renew_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for runtime in _living():
        runtime.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
