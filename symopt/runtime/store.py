"""The values of a graph's variables."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from symopt.errors import DeviceError, InputError
from symopt.graph.coding import stored_bytes, stored_shape
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT64, INT64, DType, Node, Tier
from symopt.graph.tensor import Array, weight_of
from symopt.runtime.device_array import AddressedArray, AddressedMemory
from symopt.runtime.feeds import is_device_array, on_host
from symopt.runtime.memory import Block, Memory, view


class Store:
    """Variables get their memory when they are first needed, so a graph may still grow.

    Values go in and out in their stored form, with their axes in the usual order.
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
        # For a weight that lies in memory with its axes in another order: those, outermost first.
        # Its state lies likewise, and so must what is fed for it.
        self.orders: dict[Node, tuple[int, ...]] = {}
        self._pins: dict[Node, object] = {}
        self.revision = 0  # moves when a block does

    def ensure(self, variables: Iterable[Node]) -> None:
        missing = [v for v in variables if v not in self.blocks and v not in self.slots]
        for dtype, known in (
            () if isinstance(self.memory, AddressedMemory) else self.scalars.items()
        ):
            added = [v for v in missing if v.tier is Tier.HOST and v.dtype == dtype]
            if added:
                self.scalars[dtype] = np.concatenate([known, np.zeros(len(added), dtype)])
            for slot, variable in enumerate(added, len(known)):
                self.slots[variable] = slot
                self.graph.write_initial(variable, self.view(variable))
        tensors = [variable for variable in missing if variable not in self.slots]
        for variable, block in zip(tensors, self.allocate(tensors), strict=True):
            self.initialize(variable, block)
            self.blocks[variable] = block

    def allocate(self, tensors: list[Node]) -> list[Block]:
        sizes = [stored_bytes(tensor) for tensor in tensors]
        try:
            return self.memory.allocate_tensors(tensors)
        except MemoryError as error:
            largest = tensors[sizes.index(max(sizes))]
            raise DeviceError(
                f"Cannot allocate {sum(sizes):,} bytes, {max(sizes):,} of them for {largest!r}: "
                f"{error}"
            ) from None

    def attach(self, variable: Node, array: Any) -> None:
        # NumPy refuses to resize an array, which would free its memory, while it has one of these.
        owners = [
            each for each in (array, getattr(array, "base", 0)) if isinstance(each, np.ndarray)
        ]
        self._pins[variable] = list(map(weakref.ref, owners))
        array = self._in_memory_order(variable, array)
        block = self.memory.borrow(array)
        if block is None:
            if not isinstance(array, np.ndarray) and not array.flags.forc:
                raise InputError(f"Cannot keep {variable!r} in a pyopencl array with gaps.")
            reusable = variable in self.staged
            block = self.blocks[variable] if reusable else self.allocate([variable])[0]
            self.staged[variable] = array
        else:
            self.staged.pop(variable, None)
        self.attached[variable] = array
        self.blocks[variable] = block
        self.revision += 1

    def share(self, variable: Node, other: "Store", source: Node) -> bool:
        """Take over the memory of a variable of another store, if it lies as `variable` would."""
        fits = (
            source in other.blocks
            and source not in other.attached
            and _traits(source) == _traits(variable)
            and other.order_of(source) == self.order_of(variable)
        )
        if fits:
            self.blocks[variable] = other.blocks[source]
            self.revision += 1
        return fits

    def order_of(self, variable: Node) -> tuple[int, ...] | None:
        weight = weight_of(variable)
        return self.orders.get(weight) if variable.shape == weight.shape else None

    def in_axis_order(self, variable: Node, packed: Any) -> Any:
        """A view of contiguous values that lie as `variable` does, indexed as usual."""
        order = self.order_of(variable)
        if order is None:
            return packed
        return packed.reshape([packed.shape[axis] for axis in order]).transpose(np.argsort(order))

    def view(self, variable: Node) -> Array:
        """The live value of a variable that the host can see. A host scalar's may later move."""
        if variable.tier is Tier.HOST:
            slot = self.slots[variable]
            return self.scalars[variable.dtype][slot : slot + 1].reshape(())
        packed = view(self.blocks[variable], stored_shape(variable), variable.tensor.storage)
        ordered: Array = self.in_axis_order(variable, packed)
        return ordered

    def read(self, variable: Node) -> Array:
        self.ensure([variable])
        if variable in self.slots:
            return self.view(variable).copy()
        array = np.empty(stored_shape(variable), variable.tensor.storage)
        self._wait_for_owner(variable)
        if variable in self.staged:
            self._in_memory_order(variable, array)[...] = on_host(self.staged[variable])
        else:
            self.memory.download(self.blocks[variable], self._in_memory_order(variable, array))
        return array

    def peek(self, variable: Node) -> Array:
        """Like `read`, but with no copy where the value is already contiguous on the host."""
        self.ensure([variable])
        if self.memory.is_host and variable not in self.staged:
            return np.asarray(self.view(variable), order="C")
        return self.read(variable)

    def write(self, variable: Node, array: Array) -> None:
        self.ensure([variable])
        self._wait_for_owner(variable)
        if variable in self.slots:
            self.view(variable)[...] = array
        elif variable in self.staged:
            copy_into(self.staged[variable], self._in_memory_order(variable, array))
        else:
            self.memory.upload(self.blocks[variable], self._in_memory_order(variable, array))

    def stage_in(self, variable: Node) -> None:
        source, block = self.staged[variable], self.blocks[variable]
        if isinstance(source, AddressedArray) and isinstance(self.memory, AddressedMemory):
            self.memory.array_at(block, source.shape, source.dtype).set(source)
        else:
            self.memory.upload(block, on_host(source))

    def stage_out(self, variable: Node) -> None:
        target = self.staged[variable]
        if isinstance(target, AddressedArray) and isinstance(self.memory, AddressedMemory):
            return target.set(
                self.memory.array_at(self.blocks[variable], target.shape, target.dtype)
            )
        array = target if isinstance(target, np.ndarray) else np.empty(target.shape, target.dtype)
        self.memory.download(self.blocks[variable], array)
        if array is not target:
            copy_into(target, array)

    def _wait_for_owner(self, variable: Node) -> None:
        if is_device_array(self.attached.get(variable)):
            self.attached[variable].finish()

    def _in_memory_order(self, variable: Node, array: Any) -> Any:
        order = self.order_of(variable)
        return array if order is None else array.transpose(order)

    def initialize(self, variable: Node, block: Block) -> None:
        tensor = variable.tensor
        if self.memory.is_host:
            self.graph.write_initial(variable, view(block, stored_shape(variable), tensor.storage))
        elif tensor.snapshot is not None or tensor.fill:
            array = np.zeros(stored_shape(variable), tensor.storage)
            self.graph.write_initial(variable, array)
            self.memory.upload(block, array)


def copy_into(target: Any, array: Array) -> None:
    """Write to the caller's NumPy or pyopencl array."""
    if isinstance(target, np.ndarray):
        target[...] = array
    elif target.size:
        target.set(np.asarray(array, order="C" if target.flags.c_contiguous else "F"))


def _traits(variable: Node) -> tuple[object, ...]:
    return variable.shape, variable.tensor.storage, variable.tensor.kind
