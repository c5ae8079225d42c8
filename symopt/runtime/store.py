"""The values of a graph's variables."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from symopt.errors import DeviceError
from symopt.graph.coding import stored_shape
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT64, INT64, DType, Node, Tier
from symopt.graph.tensor import Array
from symopt.runtime.feeds import on_host
from symopt.runtime.memory import Block, HostMemory, Memory, view


class Store:
    """Variables get their memory when they are first needed, so a graph may still grow.

    Values go in and out in their stored form.
    """

    def __init__(self, graph: Graph, memory: Memory) -> None:
        self.graph = graph
        self.memory = memory
        self.blocks: dict[Node, Block] = {}
        # Counts and other host scalars, with the place of each variable in its dtype's array.
        self.scalars: dict[DType, Array] = {dtype: np.zeros(0, dtype) for dtype in (INT64, FLOAT64)}
        self.slots: dict[Node, int] = {}
        self.attached: dict[Node, Any] = {}  # variables whose values the caller holds
        self.staged: dict[Node, Any] = {}  # those of them that are copied in and out at each step
        self.revision = 0  # moves when a block does

    def ensure(self, variables: Iterable[Node]) -> None:
        missing = [v for v in variables if v not in self.blocks and v not in self.slots]
        for dtype, known in self.scalars.items():
            added = [v for v in missing if v.tier is Tier.HOST and v.dtype == dtype]
            if added:
                self.scalars[dtype] = np.concatenate([known, np.zeros(len(added), dtype)])
            for slot, variable in enumerate(added, len(known)):
                self.slots[variable] = slot
                self.graph.write_initial(variable, self.view(variable))
        tensors = [variable for variable in missing if variable.tier is not Tier.HOST]
        for variable, block in zip(tensors, self.allocate(tensors), strict=True):
            self._initialize(variable, block)
            self.blocks[variable] = block

    def allocate(self, tensors: list[Node]) -> list[Block]:
        sizes = [stored_bytes(tensor) for tensor in tensors]
        try:
            return self.memory.allocate(sizes)
        except MemoryError as error:
            largest = tensors[sizes.index(max(sizes))]
            raise DeviceError(
                f"Cannot allocate {sum(sizes):,} bytes, {max(sizes):,} of them for {largest!r}: "
                f"{error}"
            ) from None

    def attach(self, variable: Node, array: Any) -> None:
        block = self.memory.borrow(array)
        if block is None:
            reusable = variable in self.staged
            block = self.blocks[variable] if reusable else self.allocate([variable])[0]
            self.staged[variable] = array
        else:
            self.staged.pop(variable, None)
        self.attached[variable] = array
        self.blocks[variable] = block
        self.revision += 1

    def view(self, variable: Node) -> Array:
        """The live value of a variable that the host can see. A host scalar's may later move."""
        if variable.tier is Tier.HOST:
            slot = self.slots[variable]
            return self.scalars[variable.dtype][slot : slot + 1].reshape(())
        return view(self.blocks[variable], stored_shape(variable), variable.attr.storage)

    def read(self, variable: Node) -> Array:
        self.ensure([variable])
        if variable.tier is Tier.HOST:
            return self.view(variable).copy()
        if variable in self.staged:
            return np.array(on_host(self.staged[variable]), order="C")
        array = np.empty(stored_shape(variable), variable.attr.storage)
        self.memory.download(self.blocks[variable], array)
        return array

    def write(self, variable: Node, array: Array) -> None:
        self.ensure([variable])
        if variable.tier is Tier.HOST:
            self.view(variable)[...] = array
        elif variable in self.staged:
            self.staged[variable][...] = array
        else:
            self.memory.upload(self.blocks[variable], array)

    def stage_in(self, variable: Node) -> None:
        self.memory.upload(self.blocks[variable], on_host(self.staged[variable]))

    def stage_out(self, variable: Node) -> None:
        target = self.staged[variable]
        array = target if isinstance(target, np.ndarray) else np.empty(target.shape, target.dtype)
        self.memory.download(self.blocks[variable], array)
        if array is not target:
            target[...] = array

    def _initialize(self, variable: Node, block: Block) -> None:
        tensor = variable.attr
        if isinstance(self.memory, HostMemory):
            self.graph.write_initial(variable, view(block, stored_shape(variable), tensor.storage))
        elif tensor.snapshot is not None or tensor.fill:
            array = np.zeros(stored_shape(variable), tensor.storage)
            self.graph.write_initial(variable, array)
            self.memory.upload(block, array)


def stored_bytes(tensor: Node) -> int:
    return int(math.prod(stored_shape(tensor)) * tensor.attr.storage.itemsize)
