"""Step counts and other host scalars, as the tensors that `optimizer.state` holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.errors import InputError
from symopt.graph.node import INT64, Node
from symopt.graph.tensor import Array
from symopt.runtime.store import Store
from symopt.torch.tensors import as_array, is_direct, local

_EXACT_IN_FLOAT32 = 2**24


@dataclass
class _Borrowed:
    """A scalar in a tensor that someone else made, and that others may be counting in too."""

    variable: Node
    array: Array
    seen: float


class Scalars:
    """Our own tensors are views of a few arrays, so that thousands cost as much as one."""

    def __init__(self, store: Store, variables: list[Node], earlier: "Scalars | None") -> None:
        self._store, self._variables = store, variables
        store.ensure(variables)
        self._initial = {dtype: values.copy() for dtype, values in store.scalars.items()}
        counts = [node for node in variables if node.dtype == INT64 and node.tensor.role == "step"]
        self._positions = {node: position for position, node in enumerate(counts)}
        self._count_slots = np.array([store.slots[node] for node in counts], int)
        self._counts: Array = np.zeros(0)  # what `step` shows: a float, as in torch
        self._shown = b""
        self._borrowed: list[_Borrowed] = []
        self._own: dict[Tensor, int] = {} if earlier is None else earlier._own  # with addresses
        self.exact_for = 0  # steps until float32 cannot hold a count

    def is_own(self, tensor: Tensor) -> bool:
        return tensor in self._own and self._own[tensor] == tensor.data_ptr()

    def adopt(
        self, numbers: Mapping[Node, float], kept: Mapping[Node, Tensor]
    ) -> dict[Node, Tensor]:
        """Take these values, and return the tensors that show them: those `kept`, if they can."""
        store = self._store
        # In new memory, since the user may have put aside tensors that show the old values.
        scalars = {dtype: initial.copy() for dtype, initial in self._initial.items()}
        for node, number in numbers.items():
            scalars[node.dtype][store.slots[node]] = number
        store.scalars.update(scalars)
        counts = scalars[INT64][self._count_slots]
        largest = int(counts.max(initial=0))
        self._counts = counts.astype(np.float32 if largest < _EXACT_IN_FLOAT32 else np.float64)
        self._shown = self._counts.tobytes()
        tensors, own, borrowed = {}, {}, []
        for node in self._variables:
            tensor = kept.get(node)
            if tensor is not None and not self.is_own(tensor) and _can_hold(tensor, node, numbers):
                borrowed.append(_Borrowed(node, as_array(local(tensor), node.name), numbers[node]))
            else:
                position = self._positions.get(node)
                array = store.view(node) if position is None else self._counts[position, ...]
                if tensor is not None and self.is_own(tensor):
                    tensor.data = torch.from_numpy(array)
                else:
                    tensor = torch.from_numpy(array)
                own[tensor] = tensor.data_ptr()
            tensors[node] = tensor
        self._own, self._borrowed = own, borrowed
        self._count_down_from(largest)
        return tensors

    def read(self) -> bool:
        """Take what others have written since the last step. False if that needs `adopt`."""
        scalars, slots = self._store.scalars, self._store.slots
        if self._counts.tobytes() != self._shown:
            return False
        for each in self._borrowed:
            if (number := each.array.item()) != each.seen:
                if each.variable.dtype == INT64 and not (
                    0 <= number < _EXACT_IN_FLOAT32 and number == int(number)
                ):
                    return False
                scalars[each.variable.dtype][slots[each.variable]] = each.seen = number
                self._count_down_from(number if each.variable.dtype == INT64 else 0, self.exact_for)
        return True

    def write(self) -> None:
        """After a step. Safe to call again."""
        scalars, slots = self._store.scalars, self._store.slots
        self._counts[:] = scalars[INT64][self._count_slots]
        self._shown = self._counts.tobytes()
        for each in self._borrowed:
            number = scalars[each.variable.dtype].item(slots[each.variable])
            if number != each.seen:
                # A count is added to, so that steps which others took meanwhile stay counted.
                others = each.array.item() - each.seen if each.variable.dtype == INT64 else 0
                each.array[...], each.seen = number + others, number
        self.exact_for -= 1

    def _count_down_from(self, count: float, most: int = 2**62) -> None:
        self.exact_for = min(most, _EXACT_IN_FLOAT32 - int(count)) if count < 2**24 else most


def _can_hold(tensor: Tensor, variable: Node, numbers: Mapping[Node, float]) -> bool:
    dtypes = [torch.float64]
    if variable.dtype != INT64 or numbers[variable] < _EXACT_IN_FLOAT32:
        dtypes.append(torch.float32)
    if variable.dtype == INT64:
        dtypes += [torch.int32, torch.int64]
    held = local(tensor)
    return held.dtype in dtypes and held.is_cpu and is_direct(held)


def number_in(value: Any, variable: Node, what: str) -> float:
    try:
        number = (local(value) if isinstance(value, Tensor) else np.asarray(value)).item()
        if variable.dtype != INT64:
            return float(number)
        if number == int(number) and 0 <= number < 2**63:
            return int(number)
    except (RuntimeError, ValueError, TypeError, OverflowError):
        pass
    kind = "a count" if variable.dtype == INT64 else "one number"
    raise InputError(f"{what} must be {kind}, but is {value!r}.")
