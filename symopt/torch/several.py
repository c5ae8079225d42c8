"""An optimizer whose parameters lie on several devices has a step on each."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from symopt.errors import InputError, SettingError
from symopt.graph.tensor import Array
from symopt.runtime.process import interrupt_deferred
from symopt.torch import places
from symopt.torch.binding import Binding, Masks
from symopt.torch.parameters import names_of
from symopt.torch.places import IN_HOST_MEMORY, Place
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.report import Report, joined
from symopt.torch.state import State
from symopt.torch.switching import switched, takes
from symopt.torch.tensors import HOST, is_distributed, local


class _Meeting:
    """The steps exchange their sums as ranks do, each from a thread of its own."""

    def __init__(self, count: int) -> None:
        self.barrier = threading.Barrier(count)
        self._values: list[Any] = [None] * count

    def gather(self, rank: int, values: Array) -> Array:
        self._values[rank] = values
        self.barrier.wait()
        gathered = np.stack(self._values)
        self.barrier.wait()
        return gathered


@dataclass
class Share:
    """The parameters in one place. `groups` are copies of the optimizer's that hold only those."""

    recipe: Recipe
    groups: list[ParamGroup]
    binding: Binding | None = None

    def rebind(self, state: State, masks: Masks) -> Binding:
        binding = Binding(self.groups, self.recipe, self.binding, masks)
        binding.state.adopt(state)
        self.binding = binding
        return binding

    def bound(self, state: State, masks: Masks) -> Binding:
        binding, groups, recipe = self.binding, self.groups, self.recipe
        if binding is None or not binding.refresh(groups, state, recipe):
            return self.rebind(state, masks)
        if not takes(binding, groups, recipe, masks):
            rebind = partial(self.rebind, state, masks)
            self.binding = binding = switched(binding, groups, state, recipe, masks, rebind)
        return binding


class SeveralDevices:
    def __init__(self) -> None:
        self._shares: dict[Place, Share] = {}
        self._seen: object = None

    def shares(self, groups: list[ParamGroup], recipe: Recipe) -> dict[Place, Share]:
        named, members = names_of(groups), dict[Place, list[list[Any]]]()
        for tensor, (_, number) in named.items():
            try:
                place = places.place_of(local(tensor), recipe.options)
            except InputError:  # which its step raises again, if it gets a gradient
                place = IN_HOST_MEMORY
            members.setdefault(place, [[] for _ in groups])[number].append(tensor)
        order = sorted(members, key=lambda place: place.by_triton)
        names = frozenset(name for name, _ in named.values())
        if self._seen != (recipe, order, names):
            if not recipe.is_drop_in and (recipe.partition or any(map(is_distributed, named))):
                raise SettingError(
                    "These parameters are spread over ranks, and on this rank over the devices "
                    f"{[str(place.device) for place in order]}. Give each device an optimizer."
                )
            self._meeting, self._threads = _Meeting(len(order)), ThreadPoolExecutor(len(order))
            earlier, self._shares = self._shares, {}
            for rank, place in enumerate(order):
                gather = None if recipe.is_drop_in else partial(self._meeting.gather, rank)
                own = replace(recipe, partition=gather, all_names=names)
                self._shares[place] = Share(own, [], getattr(earlier.get(place), "binding", None))
            self._seen = (recipe, order, names)
        for place, share in self._shares.items():
            share.groups = [
                group | {"params": tensors, "param_names": [named[t][0] for t in tensors]}
                for group, tensors in zip(groups, members[place], strict=True)
            ]
        return self._shares

    def raise_refusal(self) -> None:
        for share in self._shares.values():
            if share.binding is not None:
                share.binding.raise_refusal()

    def step(self, groups: list[ParamGroup], state: State, recipe: Recipe, masks: Masks) -> Report:
        shares = self.shares(groups, recipe)
        if not set(masks) <= {tensor for group in groups for tensor in group["params"]}:
            raise InputError("masks has a key that is not one of the optimizer's parameters.")
        steps: list[Callable[[], Any]] = []
        meet = False
        for place, share in shares.items():
            place.refuse_capture("the optimizer has parameters on several devices.")
            held = {tensor for group in share.groups for tensor in group["params"]}
            own = {tensor: mask for tensor, mask in masks.items() if tensor in held}
            binding = share.bound(state, own)
            meet |= bool(binding.step.executable.program.exchanges)
            steps.append(partial(binding.run, share.groups, state, own))
        with interrupt_deferred():
            return joined(self._together(steps) if meet else [step() for step in steps])

    def _together(self, steps: list[Callable[[], Any]]) -> list[Any]:
        """No step writes before its last exchange, so one that fails stops them all in time."""
        barrier, errors = self._meeting.barrier, list[BaseException]()
        barrier.reset()

        def take(step: Callable[[], Any], stream: Any) -> Any:
            try:
                if stream is not None:
                    torch.accelerator.set_stream(stream)
                return step()
            except BaseException as error:
                errors.append(error)
                barrier.abort()

        devices = [place.device for place in self._shares][1:]
        streams = [None if d == HOST else torch.accelerator.current_stream(d) for d in devices]
        others = self._threads.map(take, steps[1:], streams)
        reports = [take(steps[0], None), *others]
        if errors:
            raise errors[0]
        return reports
