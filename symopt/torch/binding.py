"""A torch optimizer's parameters, groups and state, bound to one compiled step."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from symopt.binding.arrays import feeds_for
from symopt.binding.specs import WeightSpec
from symopt.binding.state import keep_originals
from symopt.binding.step import BoundStep
from symopt.errors import InputError
from symopt.optimizers.scope import Scope
from symopt.runtime.backends.triton.launcher import TritonLauncher
from symopt.runtime.process import core_quota
from symopt.torch.distributed import refuse_tiles
from symopt.torch.groups import GroupSettings
from symopt.torch.inputs import Inputs, further_feeds
from symopt.torch.layouts import SOMEWHERE, Layouts, layout_of
from symopt.torch.parameters import Parameter, select
from symopt.torch.places import IN_HOST_MEMORY, Place
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.report import Report
from symopt.torch.state import SharedState, State
from symopt.torch.tensors import HOST, is_distributed, is_wrapper, local

Masks = Mapping[Tensor, Tensor]

_params_of = itemgetter("params")
_core_quota = functools.cache(core_quota)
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
    _runner: TritonLauncher | None = None

    def __init__(
        self, groups: list[ParamGroup], recipe: Recipe, earlier: "Binding | None", masks: Masks
    ) -> None:
        if earlier is not None:
            earlier.raise_refusal()
        self._recipe = recipe
        lists = list(map(_params_of, groups))
        self._grouped, self._lengths = list(chain.from_iterable(lists)), list(map(len, lists))
        known = dict(zip(earlier.tensors, earlier.step.specs, strict=True)) if earlier else {}
        parameters, self._idle = select(groups, recipe, known)
        self.place = place = _place_of(parameters)
        place.refuse_capture("it is not built yet. Take an ordinary step first.")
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
        self._settings = settings = GroupSettings(recipe, groups, names, varied, place)
        self.step = step = BoundStep(settings.optimizer, specs, place.options(recipe.options))
        refuse_tiles(step, [each.tensor for each in parameters])
        averages = Scope.of(settings.core, step.graph).averages
        for twin, original in settings.originals.items():
            if twin in averages:  # the user asks for them through the rule that was passed
                averages[original] = averages[twin]
        self._attach(parameters)
        self.state = SharedState(
            step, parameters, recipe, place, earlier.state if earlier else None
        )
        if earlier is not None:
            former = {p.name: known[p.tensor].name for p in parameters if p.tensor in known}
            keep_originals(step, earlier.step, former)
        self._plain: list[object] = [None] * len(specs)  # of a gradient that was fed as it lay
        self._threads = 0
        self.is_brief = sum(math.prod(s.shape) for s in specs if not s.form.sparse) < _BRIEF

    def _attach(self, parameters: list[Parameter]) -> None:
        self._layouts: Layouts | None = None
        for each, weight in zip(parameters, self.step.weights, strict=True):
            self.step.runtime.attach(weight, each.array)
        self.parameters, self.tensors = parameters, [each.tensor for each in parameters]
        self._is_sharded = any(map(is_distributed, self.tensors))
        self._buffered = [each for each in parameters if each.buffer is not None]
        self._types: list[type] | None = None  # of the last gradients, if none was copied
        self._layouts = Layouts(self._held())

    def _held(self) -> list[Tensor]:
        """What this process holds of each parameter. Of a wrapper, something with its shape."""
        held = map(local, self.tensors)
        return [_outline(t.shape, t.dtype) if is_wrapper(t) else t for t in held]

    def refresh(self, groups: list[ParamGroup], state: State, recipe: Recipe) -> bool:
        """Catch up with all that the user changed. Returns False if that takes a new binding."""
        lists = list(map(_params_of, groups))
        if not (
            recipe is self._recipe
            and list(map(len, lists)) == self._lengths
            and all(map(is_, chain.from_iterable(lists), self._grouped))
            and self._settings.refresh(groups)
            and self.step.is_current()
        ):
            return False
        for tensor in self._idle:
            if tensor.grad is not None:
                return False
        held = self._held() if self._is_sharded or self._buffered else self.tensors
        if self._layouts is None or not self._layouts.are_in_place(held):
            parameters, idle = select(groups, recipe, set(self.tensors))
            specs = self.step.specs
            if (len(parameters), _place_of(parameters)) != (len(specs), self.place) or [
                p.spec(spec.form) for p, spec in zip(parameters, specs, strict=True)
            ] != specs:
                return False
            self._idle = idle
            self._attach(parameters)
        self.state.refresh(state)
        return True

    def run(
        self, groups: list[ParamGroup], state: State, masks: Masks, inputs: Inputs = None
    ) -> Report | None:
        """Returns what the rule exposes, or None if the gradients need a new binding."""
        grads: list[Any]
        if self._is_sharded:
            grads = [each.local_grad() for each in self.parameters]
        else:
            grads = [tensor.grad for tensor in self.tensors]
        if (
            not (masks or inputs)
            and list(map(type, grads)) == self._types
            and (found := self._gradients.addresses(grads)) is not None
            # A lazily negated view has gaps, unless it has one element.
            and not (self._single and any([grads[k].is_neg() for k in self._single]))
        ):
            if self._sources is not None:
                found = np.frombuffer(found, np.int64)[self._sources].tobytes()
            return self._launch(state, grads, self._stepped, found, {})
        if masks and not set(masks) <= set(self._grouped):
            raise InputError("masks has a key that is not one of the optimizer's parameters.")
        feeds = []  # kept here, so that they outlive the step
        for number, spec in enumerate(self.step.specs):
            if (each := self._feeds(number, spec, grads[number], groups, masks)) is None:
                return None
            feeds.append(each)
        further = []
        if inputs is not None or self.step.graph.step_inputs:
            further = further_feeds(self.step, self.parameters, self._grouped, grads, inputs)
        return self._run_in_turns(state, grads, feeds, further)

    def _feeds(
        self, number: int, spec: WeightSpec, grad: Any, groups: list[ParamGroup], masks: Masks
    ) -> list[Any] | None:
        if grad is None:
            return feeds_for(spec, spec.form, [None]) + [None] * (spec.form.mask is not None)
        each = self.parameters[number]
        mask = masks.get(each.tensor) if masks else None
        is_plain = mask is None and type(grad) is Tensor and grad.layout is torch.strided
        layout = (layout_of(grad), grad.is_neg()) if is_plain and grad.data_ptr() else None
        if layout is not None and layout == self._plain[number]:
            return [grad]
        if each.form(spec, grad, mask is not None, groups[each.group], self._recipe) != spec.form:
            return None
        order = self.step.runtime.store.orders.get(self.step.weights[number])
        feeds = each.feeds(spec, order, grad, mask)
        self._plain[number] = layout if _is_fed_as_it_lies(grad, feeds) else None
        return feeds

    def _run_in_turns(
        self, state: State, grads: list[Any], feeds: list[list[Any]], further: list[Any]
    ) -> Report:
        report: Report = {}
        step = self.step
        inputs = [(number, value) for number, each in enumerate(feeds) for value in each]
        inputs += [(-1, value) for value in further]
        if step.used is not None:
            inputs = [inputs[position] for position in step.used]
        for turn in sorted({0, *(each.turn for each in self._buffered)}):
            pairs = zip(self.parameters, grads, strict=True)
            due = [grad if each.turn == turn else None for each, grad in pairs]
            addresses, others = [0] * len(inputs), {}
            for position, (number, value) in enumerate(inputs):
                is_due = number < 0 or due[number] is not None
                if is_due and isinstance(value, Tensor):
                    addresses[position] = value.data_ptr() or SOMEWHERE
                elif is_due:
                    others[position] = value
            stepped = [t for t, grad in zip(self.tensors, due, strict=True) if grad is not None]
            if not (others or further or self._buffered) and all(
                map(_is_fed_as_it_lies, grads, feeds)
            ):
                self._remember(grads, stepped, [number for number, _ in inputs])
            with self.buffers(stepped) if self._buffered else nullcontext():
                report = self._launch(state, due, stepped, addresses, others)
        return report

    def _remember(self, grads: list[Any], stepped: list[Tensor], sources: list[int]) -> None:
        """Let later gradients that lie as these do go straight to the inputs that they feed."""
        self._types = None
        self._gradients, self._stepped = Layouts(grads), stepped
        self._single = [k for k, grad in enumerate(grads) if grad is not None and grad.numel() == 1]
        self._sources = None if sources == list(range(len(grads))) else np.array(sources, int)
        self._types = list(map(type, grads))

    def _launch(
        self,
        state: State,
        grads: list[Any],
        stepped: list[Tensor],
        addresses: Any,
        others: dict[int, Any],
    ) -> Report:
        step, runner = self.step, self._ready_runner() if self.place.by_triton else None
        before = self.state.clock() if runner is None else runner.steps_started
        if (threads := torch.get_num_threads()) != self._threads:
            step.runtime.threads = step.options.threads or min(threads, _core_quota() or threads)
            self._threads = threads
        try:
            outputs = step.executable.run_at(addresses, others)
            increment_version(stepped)
            self.state.publish(state, grads)
        except BaseException:
            now = self.state.clock() if runner is None else runner.steps_started
            if now != before:  # Ctrl-C came after the step was taken
                increment_version(stepped)
                self.state.publish(state, grads)
            raise
        if runner is not None and outputs:
            return lambda: step.report(runner.outputs())
        return step.report(outputs) if outputs else {}

    def _ready_runner(self) -> TritonLauncher:
        runner, scaler = self.step.executable.runner, self._recipe.scaler
        assert isinstance(runner, TritonLauncher)
        runner.defers_outputs, runner.skip_flag = True, scaler.found_inf
        runner.device_settings = self._settings.on_device() | scaler.scales
        self._runner = runner
        return runner

    def raise_refusal(self) -> None:
        """Wait for a device that may have refused a step, and raise if it has."""
        if self._runner is not None:
            self._runner.check()

    @contextmanager
    def buffers(self, written: list[Tensor]) -> Iterator[None]:
        """Copy in the parameters that the step cannot reach, and afterwards copy these out."""
        due = set(written)
        pairs = []
        for each in self._buffered:
            assert each.buffer is not None
            held = local(each.tensor).detach()
            each.buffer.copy_(held)
            if each.tensor in due:
                pairs.append((held, each.buffer))
                held.copy_(each.buffer)  # if a wrapper cannot do this, it raises before any change
        try:
            yield
        finally:
            for held, buffer in pairs:
                held.copy_(buffer)


def _place_of(parameters: list[Parameter]) -> Place:
    return parameters[0].place if parameters else IN_HOST_MEMORY


def _is_fed_as_it_lies(grad: Any, feeds: list[Any]) -> bool:
    return grad is None or (
        type(grad) is Tensor
        and not grad.is_complex()
        and len(feeds) == 1
        and isinstance(feeds[0], Tensor)
        and grad.layout is torch.strided
        and feeds[0].data_ptr() == grad.data_ptr()
    )


@functools.lru_cache(maxsize=4096)
def _outline(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device=HOST).expand(shape)
