"""`optimizer.state` as the memory that a step updates, whatever the user puts there."""

import zlib
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import Tensor

from symopt.binding.state import DRAWS, FirstDraws, adopt_state
from symopt.binding.step import BoundStep
from symopt.binding.variables import COMMON
from symopt.errors import InputError
from symopt.graph.coding import BFLOAT16, EIGHT_BIT, is_blocked
from symopt.graph.node import INT64, Node, Tier
from symopt.graph.tensor import Array
from symopt.optimizers.scope import Scope
from symopt.runtime.backends.triton.arrays import TensorArray
from symopt.runtime.stored import Stored
from symopt.torch.coded import CODING, Codes, coding_number, stored_state, unguarded
from symopt.torch.device_scalars import DeviceScalars
from symopt.torch.distributed import distributed_like, has_peers
from symopt.torch.layouts import Layouts, layout_of
from symopt.torch.parameters import Parameter
from symopt.torch.places import Place
from symopt.torch.recipe import Recipe, core_of
from symopt.torch.scalars import Scalars, number_in
from symopt.torch.tensors import (
    as_array,
    as_tensor,
    is_direct,
    is_distributed,
    is_shared,
    local,
    overlaps,
    read_only,
)

Entry = dict[str, Any]
State = MutableMapping[Tensor, Entry]


@dataclass
class _Found:
    """What some entries hold, checked."""

    numbers: dict[Node, float] = field(default_factory=dict)
    stored: dict[Node, Stored] = field(default_factory=dict)  # the tensors that are new here
    tensors: dict[Node, Tensor] = field(default_factory=dict)  # those that may stay where they are


class SharedState:
    """The rule's state goes under torch's keys, and that of other stages under `stage/slot`."""

    def __init__(
        self,
        step: BoundStep,
        parameters: list[Parameter],
        recipe: Recipe,
        place: Place,
        earlier: "SharedState | None",
    ) -> None:
        self._step, self._parameters, self._recipe = step, parameters, recipe
        self._place = place
        self._store = store = step.runtime.store
        common, prefix = step.state[COMMON], f"{recipe.core.stage}/"
        shown = {} if recipe.is_drop_in else _without(prefix, common)
        scope = Scope.of(core_of(step.optimizer), step.graph)
        self.variables = [
            _without(f"{scope.route(weight).rules[-1].stage}/", step.state[weight.name]) | shown
            for weight in step.weights
        ]
        on_host = [n for each in step.state.values() for n in each.values() if n.tier is Tier.HOST]
        self._scalars: Scalars | DeviceScalars
        if place.by_triton:
            self._scalars = DeviceScalars(store, on_host, place)
        else:
            former = earlier._scalars if earlier else None
            self._scalars = Scalars(store, on_host, former if isinstance(former, Scalars) else None)
        self._first_draws: FirstDraws = earlier._first_draws if earlier else FirstDraws()
        self._clock = store.slots.get(common.get(f"{prefix}global_step"))  # type: ignore[arg-type]
        self._attached: dict[Node, tuple[Tensor, object]] = {}  # each with what `_mark` gave
        self._pending: dict[int, Entry] = {}  # by parameter: what its first step will show
        self._misfits: list[Tensor] = []  # parameters with no gradient whose state is unusable
        self._state: State | None = None
        self.revision = object()  # another whenever state was adopted

    def refresh(self, state: State) -> None:
        if not (
            state is self._state
            and len(state) == len(self._keys)
            and all(map(is_, state, self._keys))  # `==` would compare the values of tensors
            and all(map(is_, state.values(), self._entries))
            and all(map(is_, map(dict.get, self._holders, self._names), self._values))
            and self._layouts.are_in_place(self._held() if self._is_sharded else self._watched)
            and not (self._misfits and any(each.grad is not None for each in self._misfits))
            and self._scalars.read()
        ):
            self.adopt(state)

    def clock(self) -> int:
        """Moves when a step is taken."""
        return 0 if self._clock is None else self._store.scalars[INT64][self._clock]

    def publish(self, state: State, grads: list[Any]) -> None:
        """After a step on `grads`. As in torch, an entry appears with its first gradient."""
        self._scalars.write()
        if self._pending:
            everyone = not self._recipe.is_drop_in
            stepped = [k for k in self._pending if everyone or grads[k] is not None]
            for number in stepped:
                state.setdefault(self._parameters[number].tensor, {}).update(self._pending[number])
            if stepped:
                self._watch(state)
            for number in stepped:
                del self._pending[number]
        if self._scalars.exact_for <= 0:
            self.adopt(state)

    @torch.inference_mode(False)
    def adopt(self, state: State, loading: bool = False) -> None:
        """Take every value from `state`, and leave there the tensors that steps will update.

        Tensors stay where they are if they can, since others may hold them. `loading` copies all
        but those in shared memory, and checks the state of parameters without a gradient too.
        """
        self._place.refuse_capture("its state has changed. Take an ordinary step first.")
        self._state, self._misfits, self.revision = None, [], object()
        entries = [state.get(each.tensor) or {} for each in self._parameters]
        found = _Found()
        for number, each in enumerate(self._parameters):
            try:
                self._read(number, entries[number], loading, found)
            except InputError:
                if loading or each.tensor.grad is not None:
                    raise
                self._misfits.append(each.tensor)
                entries[number] = {}
        tensors = self._attach(found)
        self._pending, misfits = {}, set(self._misfits)
        for number, (each, entry) in enumerate(zip(self._parameters, entries, strict=True)):
            for key, node in self.variables[number].items():
                if key in self._recipe.hidden or each.is_placeholder or each.tensor in misfits:
                    continue
                is_shown = entry.get(key) is not None or (key == DRAWS and bool(entry))
                target = entry if is_shown else self._pending.setdefault(number, {})
                target[key] = tensors[node]
                if is_blocked(node):
                    target[key + CODING] = coding_number(node)
                else:
                    target.pop(key + CODING, None)
        self._watched = list(map(unguarded, tensors.values()))
        self._is_sharded = any(map(is_distributed, self._watched))
        self._layouts = Layouts(self._held())
        self._watch(state)

    def _read(self, number: int, entry: Entry, loading: bool, found: _Found) -> None:
        each, variables, new = self._parameters[number], self.variables[number], _Found()
        if not isinstance(entry, dict):
            raise InputError(f"The state of {each} must be a dict, not {type(entry).__name__}.")
        for key, node in variables.items():
            value, what = entry.get(key), f"The state {key!r} of {each}"
            if value is None:
                # torch's SGD keeps no count: that it has a buffer says that it has stepped.
                if key == "step" and any(
                    entry.get(k) is not None for k in variables if "/" not in k
                ):
                    new.numbers[node] = 1
                elif key == DRAWS:
                    new.numbers[node] = self._first_draw(number)
                continue
            may_stay = isinstance(value, Tensor) and (not loading or is_shared(unguarded(value)))
            if node.tier is Tier.HOST:
                new.numbers[node] = number_in(value, node, what)
                if new.numbers[node] < found.numbers.get(node, new.numbers[node]):
                    del new.numbers[node]  # the global step, which another entry has later
                    continue
            elif node in found.stored or node in found.tensors:  # shared by all entries
                continue
            elif not (may_stay and self._is_attached(node, entry, key)):
                stored = new.stored[node] = stored_state(entry, key, node, what, self._place)
                held = local(unguarded(value))
                fits = stored.fits(node) and (held.dtype == torch.uint8) == is_blocked(node)
                if may_stay and not fits and not loading and is_shared(unguarded(value)):
                    raise InputError(
                        f"{what} is in shared memory with dtype {value.dtype}, but the step keeps "
                        f"it as {node.tensor.storage}. Share it after the first step."
                    )
                may_stay = may_stay and fits and self._place.holds(held)
            if may_stay:
                new.tensors[node] = value
        found.numbers |= new.numbers
        found.stored |= new.stored
        found.tensors |= new.tensors

    def _attach(self, found: _Found) -> dict[Node, Tensor]:
        """Hand the step what was found. Returns the tensor that shows each variable."""
        tensors, scalars = found.tensors, self._scalars
        foreign = [
            node
            for node, tensor in tensors.items()
            if node in found.stored
            or (node.tier is Tier.HOST and not scalars.is_own(tensor) and is_direct(local(tensor)))
        ]
        held = [local(unguarded(tensors[node])) for node in foreign]
        for node, is_locked in zip(foreign, read_only(held), strict=True):
            if is_locked:
                del tensors[node]
        kept = {node: tensor for node, tensor in tensors.items() if node.tier is Tier.HOST}
        if len(set(kept.values())) < len(kept):
            raise InputError(
                "Several parameters have one tensor as their count: give each a clone."
            )
        owners = {
            node: each
            for each, variables in zip(self._parameters, self.variables, strict=True)
            for node in variables.values()
            if node.tier is not Tier.HOST and (node in found.stored or node not in tensors)
        }
        if any(node in tensors for node in owners):
            _refuse_overlap({n: t for n, t in tensors.items() if n.tier is not Tier.HOST})
        for node in owners:
            self._attached.pop(node, None)
        values = {node: found.stored.get(node) for node in owners}
        for node, array in adopt_state(self._step, values, tensors, as_arrays=True).items():
            if node not in tensors:
                tensors[node] = shown(owners[node], node, array)
            if is_blocked(node) and type(tensors[node]) is not Codes:
                tensors[node] = tensors[node].as_subclass(Codes)
            self._attached[node] = (tensors[node], _mark(tensors[node], coding_number(node)))
        return tensors | scalars.adopt(found.numbers, kept)

    def _is_attached(self, node: Node, entry: Entry, key: str) -> bool:
        tensor, mark = self._attached.get(node, (None, None))
        return entry[key] is tensor and _mark(entry[key], entry.get(key + CODING)) == mark

    def _first_draw(self, number: int) -> int:
        # Replicas must round alike even if one rank has made more optimizers than the others.
        each = self._parameters[number]
        is_replica = has_peers() and not is_distributed(each.tensor)
        checksum = None
        if is_replica:
            first = each.array.reshape(-1).tensor[:64] if each.place.by_triton else None
            values = each.array.flat[:64] if first is None else TensorArray(first).get()
            checksum = zlib.crc32(values.tobytes())
        return self._first_draws.of(self._step, self._step.weights[number], checksum)

    def _held(self) -> list[Tensor]:
        return list(map(local, self._watched))

    def _watch(self, state: State) -> None:
        self._keys, self._entries = list(state), list(state.values())
        self._holders: list[Entry] = []
        self._names: list[str] = []
        for each, variables in zip(self._parameters, self.variables, strict=True):
            if isinstance(entry := state.get(each.tensor), dict):
                coded = [key + CODING for key, node in variables.items() if is_blocked(node)]
                self._names += [*variables, *coded]
                self._holders += [entry] * (len(variables) + len(coded))
        self._values = list(map(dict.get, self._holders, self._names))
        self._state = state


def _without(prefix: str, variables: dict[str, Node]) -> dict[str, Node]:
    return {key.removeprefix(prefix): node for key, node in variables.items()}


def shown(parameter: Parameter, variable: Node, array: Array | TensorArray) -> Tensor:
    """State as torch would hold it: complex or sharded if its parameter is."""
    per_element, device = array.shape == parameter.array.shape, parameter.place.device
    tensor = array.tensor if isinstance(array, TensorArray) else as_tensor(array).to(device)
    if parameter.tensor.is_complex() and per_element and array.dtype != BFLOAT16:
        tensor = torch.view_as_complex(tensor)
    is_whole = variable.graph.spreads.get(variable, True) is None
    is_shard = (per_element or variable.tensor.owner is not None) and not is_whole
    if is_distributed(parameter.tensor) and is_shard and array.shape and array.dtype != EIGHT_BIT:
        return distributed_like(parameter.tensor, tensor)
    return tensor


def _refuse_overlap(tensors: dict[Node, Tensor]) -> None:
    names = [node.name for node in tensors]
    arrays = [as_array(local(unguarded(tensor)), "State") for tensor in tensors.values()]
    for first, second in overlaps(arrays):
        raise InputError(
            f"The state {names[first]!r} shares memory with {names[second]!r}: give each a clone."
        )


def _mark(tensor: Tensor, coding: object) -> object:
    held = local(unguarded(tensor))
    return held.data_ptr(), layout_of(held), coding
