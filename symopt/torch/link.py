"""A torch optimizer's parameters, groups and state, linked to one plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _increment_version
from torch.nn.parameter import is_lazy

from symopt.binding.identity import Identities
from symopt.binding.plan import Plan
from symopt.errors import InputError
from symopt.graph.ranks import Spread
from symopt.optimizers.scope import Scope
from symopt.runtime.executable import Executable
from symopt.torch.distributed import default_threads, refuse_tiles, spread_of
from symopt.torch.groups import GroupLink, core_of
from symopt.torch.members import Member, names_of, traits
from symopt.torch.places import Places
from symopt.torch.state import StateLink
from symopt.torch.tensors import (
    address_of,
    as_array,
    guard_for,
    is_distributed,
    local,
    read_only,
    real,
)

if TYPE_CHECKING:
    from symopt.torch.base import Compiled

Masks = Mapping[Tensor, Tensor]

_params_of = itemgetter("params")
# An empty tensor has no address, but has a step all the same.
_SOMEWHERE = np.zeros(64, np.uint8)


class Link:
    """It holds no reference to the optimizer, whose memory is thus freed as soon as it is dropped.

    A step first asks whether anything changed, in a few passes that run in C.
    """

    params: list[Tensor]
    plan: Plan
    _groups: GroupLink

    def __init__(self, owner: Compiled, earlier: Link | None, masks: Masks) -> None:
        groups, named = owner.param_groups, names_of(owner.param_groups)
        lists = list(map(_params_of, groups))
        self._listed, self._lengths = Identities(chain.from_iterable(lists)), list(map(len, lists))
        known = (
            {} if earlier is None else dict(zip(earlier.params, earlier.plan.slots, strict=True))
        )
        configured = core_of(owner._rule).groups.names()
        owners = owner._owners
        # Every rank must take part in each group's reductions, whatever parameters it was given.
        self._members = members = [
            Member(torch.empty(0), f"<group {group}>", group, Spread(owners), is_stand_in=True)
            for group in range(len(groups))
            if owners is not None
        ]
        members += [
            Member(param, name, group, spread_of(param, f"The parameter {name!r}", owners))
            for param, (name, group) in named.items()
            if (param.requires_grad and not is_lazy(param))
            or param.grad is not None
            or param in known
            or name in configured
        ]
        self.params = [member.param for member in members]
        included = set(self.params)
        self._idle = [param for param in named if param not in included]
        self._sharded = any(map(is_distributed, self.params))

        names: list[list[str]] = [[] for _ in groups]
        slots = []
        for member in members:
            names[member.group].append(member.name)
            param, grad = member.param, member.param.grad
            slot = member.slot(None)
            if param in known and known[param].shape == slot.shape:
                slot = slot._replace(form=known[param].form)
            if grad is not None:
                form = member.form(slot, grad, param in masks, groups[member.group], owner)
                slot = slot._replace(form=form)
            slots.append(slot)
        self._first = owner._first
        varied = () if earlier is None else earlier._groups.varied
        self._groups = GroupLink(owner._rule, owner._first, groups, names, owner._keys(), varied)
        threads = default_threads() if owner._options.threads is None else owner._options.threads
        options = replace(owner._options, threads=threads)
        self.plan = plan = Plan(self._groups.optimizer, slots, options)
        refuse_tiles(plan, self.params)
        averages, core = Scope.of(self._groups.core, plan.graph).averages, self._groups.core
        if core in averages:  # the user asks for them through the rule that was passed
            averages[self._groups.original] = averages[core]
        for member, weight in zip(members, plan.weights, strict=True):
            member.order = plan.runtime.store.orders.get(weight)

        self._places: list[Any] = [None] * len(members)
        self._attach_weights()
        self.state = StateLink(plan, members, core.stage, owner._hidden, owner._shows_all)
        if earlier is not None:
            plan.keep_originals(earlier.plan)
        self._plain_grads: Any = None  # a test for gradients that can all be used as they lie
        self._empty = [k for k, weight in enumerate(plan.weights) if not weight.size]
        self._host: Executable | None = None

    def follow(self, owner: Compiled) -> bool:
        """Catch up with all that the user changed. Returns False if that takes a new link."""
        groups = owner.param_groups
        lists = list(map(_params_of, groups))
        if not (
            list(map(len, lists)) == self._lengths
            and self._listed.are(chain.from_iterable(lists))
            and owner._first is self._first
            and self._groups.follow(groups)
            and self.plan.is_current()
        ):
            return False
        for param in self._idle:
            if param.grad is not None:
                return False
        held = list(map(local, self.params)) if self._sharded else self.params
        if not (
            self._weight_places is not None
            and self._weight_places.hold()
            and self._same_weights(*held)
            and (not self._sharded or self._held.are(held))
        ):
            slots = self.plan.slots
            if slots != [m.slot(slot.form) for m, slot in zip(self._members, slots, strict=True)]:
                return False
            self._attach_weights()
        self.state.follow(owner.state)
        return True

    def _attach_weights(self) -> None:
        held = list(map(local, self.params))
        self._weight_places: Places | None = None
        places = [(t.untyped_storage()._cdata, t.data_ptr(), t.stride()) for t in held]
        moved = [k for k, place in enumerate(places) if place != self._places[k]]
        for k, is_locked in zip(moved, read_only([held[k] for k in moved]), strict=True):
            member = self._members[k]
            if is_locked:
                raise InputError(f"The {member} is read-only, so it cannot be updated in place.")
            self._places[k] = None
            array = as_array(member.memory(), f"The {member}")
            self.plan.runtime.attach(self.plan.weights[k], array)
            self._places[k] = places[k]
        self._same_weights, self._held = guard_for(held), Identities(held)
        self._weight_places = Places(held)

    def step(self, owner: Compiled, masks: Masks) -> dict[str, Any] | None:
        """Returns what the rule exposes, or None if the gradients need a new link."""
        grads: list[Any]
        if self._sharded:
            grads = [member.local_grad() for member in self._members]
        else:
            grads = [param.grad for param in self.params]
        fed: Any = None
        if self._plain_grads is not None and not masks and self._plain_grads(*grads):
            addresses = list(map(address_of, grads))
            for k in self._empty:
                addresses[k] = _SOMEWHERE.ctypes.data
            if all(addresses):
                used = self.plan.used
                fed = (addresses if used is None else [addresses[k] for k in used], {})
                stepped = self.params
        if fed is None:
            values = self._values(owner, grads, masks)  # kept here, so that they outlive the step
            if values is None:
                return None
            fed = self._fed(values)
            stepped = [p for p, grad in zip(self.params, grads, strict=True) if grad is not None]

        state, before = self.state, self.state.clock()
        shown = None if owner._shows_all else grads
        try:
            host = self._host
            outputs = self.plan.executable.run(fed) if host is None else host.run_at(*fed)
            _increment_version(stepped)
            state.show(owner.state, shown)
        except BaseException:
            if state.clock() != before:  # Ctrl-C came after the step was taken
                _increment_version(stepped)
                state.show(owner.state, shown)
            raise
        return self.plan.report(outputs) if outputs else {}

    def _values(self, owner: Compiled, grads: list[Any], masks: Masks) -> list[Any] | None:
        values: list[Any] = []
        all_plain = True
        if masks and not set(masks) <= {*self.params, *self._idle}:
            raise InputError("masks has a key that is not one of the optimizer's parameters.")
        for member, slot, grad in zip(self._members, self.plan.slots, grads, strict=True):
            form = slot.form
            if grad is None:
                values += [None] * (1 if form.mask is None else 2)
                all_plain = False
                continue
            mask = masks.get(member.param) if masks else None
            found = traits(grad)
            if mask is None and found is not None and found == member.plain and grad.data_ptr():
                values.append(grad)
                continue
            group = owner.param_groups[member.group]
            if member.form(slot, grad, mask is not None, group, owner) != form:
                return None
            values += member.feeds(form, grad, mask)
            last = values[-1]
            if found and isinstance(last, Tensor) and last.data_ptr() == address_of(grad):
                member.plain = found
            else:
                all_plain = False
        self._compile()
        if all_plain and self._host is not None:
            self._plain_grads = guard_for(grads)
        used = self.plan.used
        return values if used is None else [values[k] for k in used]

    def _compile(self) -> None:
        executable = self.plan.executable
        if self._host is None:
            self._host = executable

    def _fed(self, values: list[Any]) -> Any:
        """The arguments of `run_at`, or on another device that of `run`."""
        if self._host is None:
            return [
                _flat_array(value).reshape(node.shape) if isinstance(value, Tensor) else value
                for node, value in zip(self.plan.executable.step.inputs, values, strict=True)
            ]
        addresses, others = [0] * len(values), {}
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                addresses[position] = value.data_ptr() or _SOMEWHERE.ctypes.data
            elif value is not None:
                others[position] = value
        return addresses, others


def _flat_array(packed: Tensor) -> Any:
    """The memory of a gradient without gaps, in the order in which it lies."""
    return as_array(real(packed.detach().as_strided((packed.numel(),), (1,))), "A gradient")
