"""A torch optimizer's parameters, groups and state, bound to one compiled step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from symopt.binding.specs import WeightSpec
from symopt.binding.state import keep_originals
from symopt.binding.step import BoundStep
from symopt.errors import InputError
from symopt.optimizers.scope import Scope
from symopt.torch.distributed import refuse_tiles
from symopt.torch.groups import GroupSettings
from symopt.torch.parameters import Parameter, select
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.snapshots import Gradients, placement, same_objects
from symopt.torch.state import SharedState, State
from symopt.torch.tensors import is_distributed, is_wrapper, local

Masks = Mapping[Tensor, Tensor]

_params_of = itemgetter("params")
_SOMEWHERE = np.zeros(64, np.uint8)  # an empty tensor has no address, but has a step all the same
_BRIEF = 1 << 20  # elements


class Binding:
    """It holds no reference to the optimizer, whose memory is thus freed as soon as it is dropped.

    Every step first asks whether anything changed, in a few passes that run in C.
    """

    step: BoundStep
    state: SharedState
    parameters: list[Parameter]
    tensors: list[Tensor]  # of `parameters`
    _settings: GroupSettings

    def __init__(
        self, groups: list[ParamGroup], recipe: Recipe, earlier: "Binding | None", masks: Masks
    ) -> None:
        self._recipe = recipe
        lists = list(map(_params_of, groups))
        self._grouped, self._lengths = list(chain.from_iterable(lists)), list(map(len, lists))
        known = dict(zip(earlier.tensors, earlier.step.specs, strict=True)) if earlier else {}
        parameters, self._idle = select(groups, recipe, known)
        names: list[list[str]] = [[] for _ in groups]
        specs = []
        for each in parameters:
            names[each.group].append(each.name)
            spec, grad = each.spec(None), each.tensor.grad
            old = known.get(each.tensor)
            if old is not None and (old.shape, old.dtype) == (spec.shape, spec.dtype):
                spec = spec._replace(form=old.form)
            if grad is not None:
                form = each.form(spec, grad, each.tensor in masks, groups[each.group], recipe)
                spec = spec._replace(form=form)
            specs.append(spec)
        varied = earlier._settings.varied if earlier else ()
        self._settings = settings = GroupSettings(recipe, groups, names, varied)
        self.step = step = BoundStep(settings.optimizer, specs, recipe.options)
        refuse_tiles(step, [each.tensor for each in parameters])
        averages = Scope.of(settings.core, step.graph).averages
        if settings.core in averages:  # the user asks for them through the rule that was passed
            averages[recipe.core] = averages[settings.core]
        self._attach(parameters)
        self.state = SharedState(step, parameters, recipe, earlier.state if earlier else None)
        if earlier is not None:
            former = {p.name: known[p.tensor].name for p in parameters if p.tensor in known}
            keep_originals(step, earlier.step, former)
        self.is_brief = sum(weight.size for weight in step.weights) < _BRIEF

    def _attach(self, parameters: list[Parameter]) -> None:
        self._placement: object = None
        for each, weight in zip(parameters, self.step.weights, strict=True):
            self.step.runtime.attach(weight, each.array)
        self.parameters, self.tensors = parameters, [each.tensor for each in parameters]
        self._is_sharded = any(map(is_distributed, self.tensors))
        self._buffered = [each for each in parameters if each.buffer is not None]
        self._types: list[type] | None = None  # of the last gradients, if none was copied
        self._placement = self._place()

    def _place(self) -> object:
        if not (self._is_sharded or self._buffered):
            return placement(self.tensors)
        held = list(map(local, self.tensors))
        wrappers = [(tensor.shape, tensor.dtype) for tensor in held if is_wrapper(tensor)]
        return placement([tensor for tensor in held if not is_wrapper(tensor)]), wrappers

    def refresh(self, groups: list[ParamGroup], state: State, recipe: Recipe) -> bool:
        """Catch up with all that the user changed. Returns False if that takes a new binding."""
        lists = list(map(_params_of, groups))
        if not (
            recipe is self._recipe
            and list(map(len, lists)) == self._lengths
            and same_objects(chain.from_iterable(lists), self._grouped)
            and self._settings.refresh(groups)
            and self.step.is_current()
        ):
            return False
        for tensor in self._idle:
            if tensor.grad is not None:
                return False
        if self._placement != self._place():
            parameters, idle = select(groups, recipe, set(self.tensors))
            specs = self.step.specs
            if (
                len(parameters) != len(specs)
                or [p.spec(spec.form) for p, spec in zip(parameters, specs, strict=True)] != specs
            ):
                return False
            self._idle = idle
            self._attach(parameters)
        self.state.refresh(state)
        return True

    def run(self, groups: list[ParamGroup], state: State, masks: Masks) -> dict[str, Any] | None:
        """Returns what the rule exposes, or None if the gradients need a new binding."""
        grads: list[Any]
        if self._is_sharded:
            grads = [each.local_grad() for each in self.parameters]
        else:
            grads = [tensor.grad for tensor in self.tensors]
        if not masks and list(map(type, grads)) == self._types:
            given = self._given
            found = self._gradients.addresses(grads if given is None else [grads[k] for k in given])
            if found is not None:
                if given is not None:
                    addresses = self._addresses.copy()
                    addresses[self._inputs] = found
                    found = addresses.tolist()
                return self._launch(state, grads, self._stepped, found, {})
        if masks and not set(masks) <= set(self._grouped):
            raise InputError("masks has a key that is not one of the optimizer's parameters.")
        feeds = []  # kept here, so that they outlive the step
        for number, spec in enumerate(self.step.specs):
            if (each := self._feeds(number, spec, grads[number], groups, masks)) is None:
                return None
            feeds.append(each)
        return self._run_in_turns(state, grads, feeds)

    def _feeds(
        self, number: int, spec: WeightSpec, grad: Any, groups: list[ParamGroup], masks: Masks
    ) -> list[Any] | None:
        if grad is None:
            return [None] * (1 if spec.form.mask is None else 2)
        each = self.parameters[number]
        mask = masks.get(each.tensor) if masks else None
        if each.form(spec, grad, mask is not None, groups[each.group], self._recipe) != spec.form:
            return None
        order = self.step.runtime.store.orders.get(self.step.weights[number])
        return each.feeds(spec, order, grad, mask)

    def _run_in_turns(
        self, state: State, grads: list[Any], feeds: list[list[Any]]
    ) -> dict[str, Any]:
        step, report = self.step, {}
        inputs = len(step.executable.step.inputs)
        for turn in sorted({0, *(each.turn for each in self._buffered)}):
            due = [
                g if p.turn == turn else None for p, g in zip(self.parameters, grads, strict=True)
            ]
            values = [(k, v) for k, each in enumerate(feeds) for v in each]
            values = values if step.used is None else [values[k] for k in step.used]
            addresses, others = [0] * inputs, {}
            in_place: dict[int, int] = {}  # by parameter, the input that is its gradient as it lies
            for position, (number, value) in enumerate(values):
                if (grad := due[number]) is None:
                    continue
                if not isinstance(value, Tensor):
                    others[position] = value
                    continue
                addresses[position] = value.data_ptr() or _SOMEWHERE.ctypes.data
                if type(grad) is Tensor and grad.layout is torch.strided and not grad.is_complex():
                    in_place[number] = position if value.data_ptr() == grad.data_ptr() else -1
            stepped = [t for t, grad in zip(self.tensors, due, strict=True) if grad is not None]
            fed = inputs - addresses.count(0)
            if not (others or self._buffered or -1 in in_place.values()) and len(in_place) == fed:
                self._remember(grads, stepped, addresses, in_place)
            with self.buffers(set(stepped)):
                report = self._launch(state, due, stepped, addresses, others)
        return report

    def _remember(
        self, grads: list[Any], stepped: list[Tensor], addresses: list[int], inputs: dict[int, int]
    ) -> None:
        """Let later gradients that lie as these do go straight to the step."""
        self._types = None
        given = [number for number in inputs if grads[number].numel()]
        self._gradients = Gradients([grads[number] for number in given])
        self._given = None if len(given) == len(grads) == len(addresses) else given
        self._inputs = np.array([inputs[number] for number in given], int)
        self._addresses, self._stepped = np.array(addresses, np.int64), stepped
        self._types = list(map(type, grads))

    def _launch(
        self,
        state: State,
        grads: list[Any],
        stepped: list[Tensor],
        addresses: Any,
        others: dict[int, Any],
    ) -> dict[str, Any]:
        step, before = self.step, self.state.clock()
        try:
            outputs = step.executable.run_at(addresses, others)
            increment_version(stepped)
            self.state.publish(state, grads)
        except BaseException:
            if self.state.clock() != before:  # Ctrl-C came after the step was taken
                increment_version(stepped)
                self.state.publish(state, grads)
            raise
        return step.report(outputs) if outputs else {}

    @contextmanager
    def buffers(self, written: set[Tensor]) -> Iterator[None]:
        """Copy in the parameters that the step cannot reach, and afterwards copy these out."""
        pairs = [
            (p, local(p.tensor).detach(), p.buffer) for p in self._buffered if p.buffer is not None
        ]
        for _, held, buffer in pairs:
            buffer.copy_(held)
        pairs = [(p, held, buffer) for p, held, buffer in pairs if p.tensor in written]
        for _, held, buffer in pairs:
            if is_wrapper(held):
                held.copy_(buffer)  # if its class cannot do this, it raises before any change
        try:
            yield
        finally:
            for _, held, buffer in pairs:
                held.copy_(buffer)
