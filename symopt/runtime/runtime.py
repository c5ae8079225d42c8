"""The owner of a graph's variables on one device."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from symopt.codegen.target import Target
from symopt.errors import GraphError, InputError
from symopt.graph.coding import decode, encode, stored_shape
from symopt.graph.graph import Graph
from symopt.graph.node import Node, Tier
from symopt.graph.step import select_step
from symopt.graph.tensor import Array
from symopt.runtime.checkpoint import load_runtime, save_runtime
from symopt.runtime.devices import open_device
from symopt.runtime.executable import Executable, ReferenceExecutable
from symopt.runtime.feeds import checked_array, is_device_array, on_host
from symopt.runtime.on_buffers import BufferExecutable
from symopt.runtime.on_host import HostExecutable
from symopt.runtime.on_team import TeamExecutable
from symopt.runtime.store import Store


class Runtime:
    """Holds the variables of `graph`; the steps that it compiles share them.

    `device` is "cpu", "gpu", "numpy", part of a name that `symopt doctor` lists, or a pyopencl
    queue. By default it is what SYMOPT_DEVICE says, or else the best device that works.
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
        self.device = open_device(device, threads, target)
        self.target = self.device.target
        self.store = Store(graph, self.device.memory)
        self.team: Callable[..., None] | None = None
        self.lock = threading.RLock()
        self.originals: dict[Node, Array] = {}  # of the weights that `substitute` replaced
        self._substitutions: dict[tuple[Node, ...], Executable] = {}

    @property
    def queue(self) -> Any:
        """The pyopencl queue on which to make arrays for this runtime."""
        return self.device.queue

    def borrow_threads(self, parallel: Callable[..., None] | None) -> None:
        """Steps compiled from now on run through this `GOMP_parallel`, if the driver allows."""
        if parallel is not None and self.device.lends_kernels:
            self.team, self.target = parallel, replace(self.target, entry_points=True)

    def compile(
        self, updates: Node | Iterable[Node], outputs: Node | Iterable[Node] = ()
    ) -> Executable:
        """A step that runs `updates` and returns `outputs`."""
        step = select_step(self.graph, updates, outputs)
        self.device.check_process()
        with self.lock:
            self.store.ensure(step.variables)
            if self.device.queue is None:
                return ReferenceExecutable(self, step)
            if self.team is not None:
                return TeamExecutable(self, step)
            if self.target.addressing == "host":
                return HostExecutable(self, step)
            return BufferExecutable(self, step)

    def read(self, variable: Node | str) -> Array:
        """A copy of a variable, given by node or by name. Narrow state comes as float32."""
        node = self.graph.lookup(variable)
        with self.lock:
            stored = self.store.read(node)
        return decode(node, stored) if node.tensor.owner is not None else stored

    def write(self, variable: Node | str, value: ArrayLike) -> None:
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
        """Resume from what `save` wrote for a like graph. If it raises, nothing has changed."""
        with self.lock:
            load_runtime(self, path)

    def substitute(self, values: Mapping[Node, Node]) -> None:
        """Set each variable to the value of an expression, until `restore`."""
        with self.lock:
            self.restore()
            expressions = tuple(values.values())
            if expressions not in self._substitutions:
                self._substitutions[expressions] = self.compile([], expressions)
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
