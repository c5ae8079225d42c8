"""How state passes to a new step, after a change of structure or from the caller's own memory."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from symopt.binding.step import BoundStep
from symopt.graph.coding import stored_bytes, stored_shape
from symopt.graph.node import Node
from symopt.runtime.device_array import AddressedMemory
from symopt.runtime.memory import Block, HostMemory, view
from symopt.runtime.store import Store
from symopt.runtime.stored import Stored, coding_of

DRAWS = "storage/draws"  # the key of the count that the noise of stochastic rounding goes by

# By name, how many weights of this process have begun to round stochastically.
_namesakes: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class Resident(NamedTuple):
    """State in the memory of an earlier step."""

    store: Store
    variable: Node

    def stored(self) -> Stored:
        return Stored(self.store.read(self.variable), coding_of(self.variable))


def adopt_state(
    step: BoundStep,
    values: Mapping[Node, Stored | Resident | None],
    borrowed: Collection[Node] = (),
    as_arrays: bool = False,
) -> dict[Node, Any]:
    """Give variables these values, or for None their initial ones, converted to their storage.

    The arrays of the `borrowed` variables are updated in place from now on, and resident state
    keeps its memory if that fits. With `as_arrays`, the others get new arrays too: on the host,
    unless the device has arrays with addresses. Returns all the arrays.
    """
    store = step.runtime.store
    arrays: dict[Node, Any] = {}
    copied: dict[Node, Stored | Resident | None] = {}
    for node, value in values.items():
        if isinstance(value, Stored) and node in borrowed:
            arrays[node] = value.array
        elif not (isinstance(value, Resident) and store.share(node, *value)):
            copied[node] = value
    if as_arrays and isinstance(store.memory, AddressedMemory):
        for node, value in copied.items():
            new = store.memory.new_array(stored_shape(node), node.tensor.storage)
            if value is None:
                store.initialize(node, cast(Block, store.memory.borrow(new)))
            arrays[node] = store.in_axis_order(node, new)
    elif as_arrays:
        blocks = HostMemory().allocate([stored_bytes(node) for node in copied])
        for (node, value), block in zip(copied.items(), blocks, strict=True):
            packed = view(block, stored_shape(node), node.tensor.storage)
            if value is None:
                step.graph.write_initial(node, packed)
            arrays[node] = store.in_axis_order(node, packed)
    for node, array in arrays.items():
        store.attach(node, array)
    store.ensure(copied)
    for node, value in copied.items():
        if value is not None:
            stored = value.stored() if isinstance(value, Resident) else value
            store.write(node, stored.converted(node))
    return arrays


def keep_originals(step: BoundStep, earlier: BoundStep, former: Mapping[str, str]) -> None:
    """Carry on from a step whose weights are swapped for their averages.

    `former` gives the name that each weight had there.
    """
    originals = {weight.name: value for weight, value in earlier.runtime.originals.items()}
    for weight in step.weights if originals else ():
        original = originals.get(former.get(weight.name, ""))
        if original is not None and original.shape == weight.shape:
            step.runtime.originals[weight] = np.asarray(original, weight.tensor.storage)


class FirstDraws:
    """Where each weight's noise begins, so that weights in separate optimizers round apart.

    The noise is keyed on a weight's name, and every optimizer calls its first weight "0". The
    count of draws is saved with the rest of the state, so a resumed run draws what it would have.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def of(self, step: BoundStep, weight: Node, number: int | None = None) -> int:
        """`number` tells namesakes apart. By default they are counted as they come."""
        if step.optimizer.hyper(weight, step.graph).seed:
            return 0
        if weight.name not in self._numbers:
            self._numbers[weight.name] = next(_namesakes[weight.name]) if number is None else number
        # Multiples of the golden ratio lie far apart, and the noise goes by runs of 32 draws.
        return self._numbers[weight.name] * 0x9E3779B1 % 2**32 * 32
