"""`optimizer.state` as the memory of a plan's state. Whatever the user puts there is followed."""

from collections.abc import Iterable, Mapping, MutableMapping
from gc import get_referents
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.binding.identity import Identities
from symopt.binding.plan import Plan
from symopt.errors import InputError
from symopt.graph.coding import BFLOAT16, EIGHT_BIT, is_blocked, stored_bytes, stored_shape
from symopt.graph.node import INT64, Node, Tier
from symopt.graph.tensor import Array, weight_of
from symopt.runtime.memory import HostMemory, view
from symopt.runtime.stored import Stored, coding_of
from symopt.torch.distributed import distributed_like
from symopt.torch.members import Member
from symopt.torch.places import Places
from symopt.torch.tensors import (
    as_array,
    as_tensor,
    is_distributed,
    local,
    read_only,
    resolved,
)

Entry = dict[str, Any]
State = MutableMapping[Tensor, Entry]

CODING = "/coding"  # after a key: the key of the text that says how its bytes are coded

_EXACT_IN_FLOAT32 = 2**24


class StateLink:
    """The rule's state goes under torch's keys, and that of other stages under `stage/slot`.

    `hidden` keys are not shown, and with `shared` each entry also shows the global step.
    """

    def __init__(
        self, plan: Plan, members: list[Member], stage: str, hidden: Iterable[str], shared: bool
    ) -> None:
        self._plan, self._members, self._hidden = plan, members, set(hidden)
        self._store = store = plan.runtime.store
        variables = [node for node in plan.graph.variables.values() if node.tensor.role != "weight"]
        store.ensure(node for node in variables if node.tier is Tier.HOST)
        self._initial = {dtype: values.copy() for dtype, values in store.scalars.items()}
        by_weight: dict[Node | None, dict[str, Node]] = {w: {} for w in (None, *plan.weights)}
        for node in variables:
            owner = node.tensor.owner
            key = node.name if owner is None else node.name[len(owner.name) + 1 :]
            by_weight[owner][key.removeprefix(f"{stage}/")] = node
        common = by_weight[None]
        self._clock = store.slots[common["global_step"]] if "global_step" in common else None
        self._variables = [by_weight[w] | (common if shared else {}) for w in plan.weights]
        counts = [node for node in variables if _is_count(node)]
        self._count_slots = np.array([store.slots[node] for node in counts], int)
        self._count_places = {node: place for place, node in enumerate(counts)}
        self._counts: Array = np.zeros(0)  # what `step` shows: a float, as in torch
        self._shown_counts = b""
        self._exact_for = 0  # steps until float32 cannot hold a count
        self._attached: dict[Node, tuple[Tensor, int]] = {}
        self._pending: dict[int, Entry] = {}  # by member: what its first step will show
        self._state: State | None = None
        self._values = Identities(())
        self._places = Places([])

    def follow(self, state: State) -> None:
        if not (
            state is self._state
            and self._values.are(get_referents(*state.values()))
            and self._places.hold()
            and self._counts.tobytes() == self._shown_counts
        ):
            self.adopt(state)

    def clock(self) -> int:
        """Moves when a step is taken."""
        return 0 if self._clock is None else self._store.scalars[INT64][self._clock]

    def show(self, state: State, grads: list[Any] | None) -> None:
        """After a step on `grads`, or with None on everything. Safe to call again."""
        counts = self._store.scalars[INT64][self._count_slots]
        self._counts[:] = counts
        self._shown_counts = self._counts.tobytes()
        if self._pending:
            stepped = [k for k in self._pending if grads is None or grads[k] is not None]
            for number in stepped:
                state.setdefault(self._members[number].param, {}).update(self._pending[number])
            if stepped:
                self._watch(state)
            for number in stepped:
                del self._pending[number]
        self._exact_for -= 1
        if self._exact_for <= 0 and self._counts.dtype == np.float32:
            self.adopt(state)

    def adopt(self, state: State, copy: bool = False) -> None:
        """Take every value from `state`, and leave there the tensors that steps will update."""
        self._state = None
        entries = [state.get(member.param) or {} for member in self._members]
        scalars, found = self._read(entries)
        staying = [] if copy else [node for node, s in found.items() if self._usable(node, *s[:2])]
        locked = read_only([local(found[node][0]) for node in staying])
        arrays = {n: found[n][1].array for n, no in zip(staying, locked, strict=True) if not no}
        tensors = {node: found[node][0] for node in arrays}
        for number, variables in enumerate(self._variables):
            for key, node in variables.items():
                if node.tier is not Tier.HOST and self._is_attached(node, entries[number].get(key)):
                    tensors[node] = entries[number][key]
        fresh = {
            node: member
            for member, variables in zip(self._members, self._variables, strict=True)
            for node in variables.values()
            if node.tier is not Tier.HOST and node not in tensors
        }
        blocks = HostMemory().allocate([stored_bytes(node) for node in fresh])
        for (node, member), block in zip(fresh.items(), blocks, strict=True):
            packed = view(block, stored_shape(node), node.tensor.storage)
            arrays[node] = self._store.in_axis_order(node, packed)
            if node in found:
                arrays[node][...] = found[node][1].converted(node)
            else:
                self._plan.graph.write_initial(node, packed)
            tensors[node] = _shown(member, node, arrays[node])

        for node, array in arrays.items():
            self._attached.pop(node, None)
            self._store.attach(node, array)
            self._attached[node] = (tensors[node], local(tensors[node]).data_ptr())
        tensors |= self._new_scalars(scalars)
        self._places = Places([local(tensor) for tensor in tensors.values()])
        self._pending = {}
        for number, (entry, variables) in enumerate(zip(entries, self._variables, strict=True)):
            for key, node in variables.items():
                if key not in self._hidden and not self._members[number].is_stand_in:
                    shown = entry.get(key) is not None
                    target = entry if shown else self._pending.setdefault(number, {})
                    coding = {key + CODING: coding_of(node)} if is_blocked(node) else {}
                    target.update({key: tensors[node]} | coding)
                    if not coding:
                        target.pop(key + CODING, None)
        self._watch(state)

    def refuse_foreign(self, state: State) -> None:
        """Raise for the state of another rule, which would otherwise be a silent new start."""
        for member, variables in zip(self._members, self._variables, strict=True):
            entry = {k: v for k, v in (state.get(member.param) or {}).items() if v is not None}
            lacking = [k for k in variables if k not in entry and k not in self._hidden]
            lacking = [k for k in lacking if "/" not in k and variables[k].tensor.owner is not None]
            extra = [k for k in entry if k not in variables and "/" not in str(k)]
            if lacking and set(extra) - {"global_step", "step"}:
                raise InputError(
                    f"The state of {member} has {extra} but not {lacking}: it is that of another "
                    "kind of optimizer."
                )

    def would_narrow(self, state: State) -> bool:
        """Whether a vector has 16-bit state for 8 bits, as it does if its gradient is sparse."""
        return any(
            is_blocked(node)
            and node.ndim == 1
            and getattr(state.get(member.param, {}).get(key), "dtype", None) == torch.bfloat16
            for member, variables in zip(self._members, self._variables, strict=True)
            for key, node in variables.items()
        )

    def widened(self, state: State) -> dict[Tensor, Entry]:
        """The entries of sharded parameters with 8-bit state as float32, which can be resharded."""
        entries = {}
        for member, variables in zip(self._members, self._variables, strict=True):
            if is_distributed(member.param) and state.get(member.param):
                entry = entries[member.param] = dict(state[member.param])
                for key, node in variables.items():
                    if key in entry and is_blocked(node):
                        wide = _stored(member, key, entry).decoded(node).astype(np.float32)
                        entry[key] = _shown(member, node, wide)
                        entry.pop(key + CODING, None)
        return entries

    def _read(
        self, entries: list[Entry]
    ) -> tuple[dict[Node, float], dict[Node, tuple[Tensor, Stored]]]:
        """The scalars, and the tensors that are new here, checked."""
        scalars: dict[Node, float] = {}
        found: dict[Node, tuple[Tensor, Stored]] = {}
        for member, entry, variables in zip(self._members, entries, self._variables, strict=True):
            for key, node in variables.items():
                value = entry.get(key)
                if value is None:
                    # torch's SGD keeps no count: that it has a buffer says that it has stepped.
                    if key == "step" and any(
                        entry.get(other) is not None for other in variables if "/" not in other
                    ):
                        scalars[node] = 1
                elif node.tier is Tier.HOST:
                    number = _number(member, key, node, value)
                    scalars[node] = max(number, scalars.get(node, number))
                elif not self._is_attached(node, value):
                    found[node] = (value, _stored(member, key, entry))
                    try:
                        found[node][1].check(node)
                    except InputError as error:
                        raise InputError(f"The state of {member} does not fit: {error}") from None
        return scalars, found

    def _is_attached(self, node: Node, value: Any) -> bool:
        tensor, address = self._attached.get(node, (None, 0))
        return value is not None and value is tensor and local(value).data_ptr() == address

    def _usable(self, node: Node, tensor: Tensor, stored: Stored) -> bool:
        """Whether steps can update a tensor that someone else made where it lies."""
        array, held = stored.array, local(tensor)
        order = self._store.order_of(node)
        return (
            stored.fits(node)
            and held.layout is torch.strided
            and (not array.size or array.ctypes.data == held.data_ptr())
            and (array if order is None else array.transpose(order)).flags.c_contiguous
        )

    def _new_scalars(self, values: Mapping[Node, float]) -> dict[Node, Tensor]:
        """In new memory, since the user may have kept the tensors that showed the old values."""
        store = self._store
        scalars = {dtype: initial.copy() for dtype, initial in self._initial.items()}
        for node, value in values.items():
            scalars[node.dtype][store.slots[node]] = value
        store.scalars.update(scalars)
        counts = scalars[INT64][self._count_slots]
        self._exact_for = _EXACT_IN_FLOAT32 - int(counts.max(initial=0))
        self._counts = counts.astype(np.float32 if self._exact_for > 0 else np.float64)
        self._shown_counts = self._counts.tobytes()
        places = self._count_places
        return {
            node: torch.from_numpy(
                self._counts[places[node], ...] if node in places else store.view(node)
            )
            for node in store.slots
        }

    def _watch(self, state: State) -> None:
        self._values = Identities(get_referents(*state.values()))  # the values in the entries
        self._state = state


def _is_count(node: Node) -> bool:
    return node.dtype == INT64 and bool(node.tensor.role == "step")


def _number(member: Member, key: str, node: Node, value: Any) -> float:
    try:
        number = (local(value) if isinstance(value, Tensor) else np.asarray(value)).item()
        if node.dtype != INT64:
            return float(number)
        if number == int(number) and 0 <= number < 2**63:
            return int(number)
    except (RuntimeError, ValueError, TypeError, OverflowError):
        pass
    kind = "a count" if node.dtype == INT64 else "one number"
    raise InputError(f"The state {key!r} of {member} must be {kind}, but is {value!r}.")


def _stored(member: Member, key: str, entry: Entry) -> Stored:
    what, value = f"The state {key!r} of {member}", entry[key]
    if not isinstance(value, Tensor):
        raise InputError(f"{what} must be a tensor, but is a {type(value).__name__}.")
    tensor = local(value).cpu()
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return Stored(as_array(resolved(tensor), what), entry.get(key + CODING))


def _shown(member: Member, node: Node, array: Array) -> Tensor:
    """State as torch would hold it: complex or sharded if its parameter is."""
    tensor = as_tensor(array)
    per_element = array.shape == weight_of(node).shape
    if member.param.is_complex() and per_element and array.dtype != BFLOAT16:
        tensor = torch.view_as_complex(tensor)
    if is_distributed(member.param) and array.shape and array.dtype != EIGHT_BIT:
        return distributed_like(member.param, tensor)
    return tensor
