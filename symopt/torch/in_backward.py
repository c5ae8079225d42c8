"""Steps each parameter as its gradient arrives, so that gradients never all exist at once."""

import copy
import operator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Self, SupportsIndex

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from symopt.binding.variables import COMMON
from symopt.errors import SettingError, StructureError
from symopt.torch.base import NO_MASKS, Compiled
from symopt.torch.binding import Binding, Masks
from symopt.torch.distributed import has_peers
from symopt.torch.parameters import names_of
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.report import read
from symopt.torch.state import Entry, State
from symopt.torch.switching import switched

_COUNT = "global_step"


@dataclass
class _Part:
    """One parameter, with a step of its own on its entry of the optimizer's state."""

    name: str
    group: int
    recipe: Recipe
    binding: Binding | None = None
    state: State = field(default_factory=dict)
    common: Entry = field(default_factory=dict)  # its own copies of the state of the whole step
    arrivals: int = 0

    def rebind(self, groups: list[ParamGroup]) -> Binding:
        binding = Binding(groups, self.recipe, self.binding, NO_MASKS)
        binding.state.adopt(self.state)
        shared = set(binding.step.state[COMMON].values())
        keys = [k for each in binding.state.variables for k, node in each.items() if node in shared]
        self.binding, self.common = binding, dict.fromkeys(keys)
        return binding

    def rewind(self, tensor: Tensor, before: Entry) -> bool:
        """Every part starts from the same counts. Returns whether its entry had to change."""
        entry, changes = self.state.get(tensor, {}), {}
        for key, own in self.common.items():
            if key in before and (own is None or entry.get(key) is not own or own != before[key]):
                changes[key] = copy.deepcopy(before[key])
        if changes:
            self.state.setdefault(tensor, entry).update(changes)
        return bool(changes)


class StepInBackward:
    """What `step_in_backward` returns. It is also a context manager."""

    def __init__(self, optimizer: Compiled, accumulate: int) -> None:
        self._optimizer, self._accumulate = optimizer, accumulate
        self._parts: dict[Tensor, _Part] = {}
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._seen: list[object] = []  # what `_parts` was made from
        self._stepped: set[Tensor] = set()  # in the step that is under way
        self._before: Entry = {}  # the scalars of the latest entry, before that step
        self._report: dict[str, Any] = {}
        self._repeated: str | None = None  # one that stepped twice since `optimizer.step()`
        self._follow_groups()
        optimizer._finish_step = self._finish

    def remove(self) -> None:
        """From now on `optimizer.step()` takes the whole step again."""
        for hook in self._hooks.values():
            hook.remove()
        if self._optimizer._finish_step == self._finish:
            self._optimizer._finish_step = None
        self._parts, self._hooks = {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _follow_groups(self) -> None:
        groups, recipe = self._optimizer.param_groups, self._optimizer._recipe
        _refuse_joint(groups, recipe)
        seen = [recipe, *chain.from_iterable((*group["params"], None) for group in groups)]
        if len(seen) != len(self._seen) or not all(map(operator.is_, seen, self._seen)):
            named = names_of(groups)
            recipe = replace(recipe, all_names=frozenset(name for name, _ in named.values()))
            earlier, self._seen = self._parts, seen
            self._parts = {tensor: _Part(*place, recipe) for tensor, place in named.items()}
            for tensor in earlier.keys() & named.keys():
                self._parts[tensor].binding = earlier[tensor].binding
                self._parts[tensor].arrivals = earlier[tensor].arrivals
        for tensor in self._parts.keys() - self._hooks.keys():
            if tensor.requires_grad:
                self._hooks[tensor] = tensor.register_post_accumulate_grad_hook(self._arrived)  # type: ignore[no-untyped-call]

    def _arrived(self, tensor: Tensor) -> None:
        if (part := self._parts.get(tensor)) is None or tensor.grad is None:
            return
        part.arrivals += 1
        if part.arrivals < self._accumulate:
            return
        if tensor in self._stepped:  # in a loop that does not call `optimizer.step()`
            self._repeated, self._stepped = part.name, set()
        if not self._stepped:
            self._begin()
        if tensor in self._parts:
            self._step(tensor)

    def _begin(self) -> None:
        optimizer = self._optimizer
        if optimizer._binding is not None and optimizer._binding.step.runtime.originals:
            raise StructureError(
                "The weights are swapped for their averages: restore them before the next step."
            )
        optimizer._before_parts()
        self._follow_groups()
        counted = [entry for entry in optimizer.state.values() if _COUNT in entry]
        latest: Entry = max(counted, key=lambda entry: float(entry[_COUNT]), default={})
        self._before = {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in latest.items()
            if not getattr(value, "ndim", 0)
        }
        optimizer.report = self._report = {}

    def _step(self, tensor: Tensor) -> None:
        part, state = self._parts[tensor], self._optimizer.state
        group = self._optimizer.param_groups[part.group]
        groups = [group | {"params": [tensor], "param_names": [part.name]}]
        if tensor in state:
            part.state[tensor] = state[tensor]
        else:
            part.state.clear()
        binding = part.binding
        if binding is None or not binding.refresh(groups, part.state, part.recipe):
            binding = part.rebind(groups)
        if part.rewind(tensor, self._before):
            binding.state.adopt(part.state)
        if (report := binding.run(groups, part.state, NO_MASKS)) is None:
            rebind = partial(part.rebind, groups)
            part.binding = switched(binding, groups, part.state, part.recipe, NO_MASKS, rebind)
            report = part.binding.run(groups, part.state, NO_MASKS)
        state.update(part.state)
        part.common = {key: part.state.get(tensor, {}).get(key) for key in part.common}
        part.arrivals, tensor.grad = 0, None
        self._stepped.add(tensor)
        for name, value in read(report or {}).items():
            if isinstance(value, dict):  # by weight
                self._report.setdefault(name, {}).update(value)
            else:
                self._report[name] = value

    def _finish(self, masks: Masks | None) -> None:
        """In place of `optimizer.step()`: steps the parameters that are still waiting."""
        repeated, self._repeated = self._repeated, None
        if masks or "found_inf" in vars(self._optimizer):
            raise StructureError(
                "Under step_in_backward the step is taken during backward, too early for "
                f"{'masks' if masks else 'GradScaler'}. Use one or the other."
            )
        if repeated is not None:
            self._stepped = set()
            raise StructureError(
                f"The parameter {repeated!r} has stepped more than once since the last "
                "optimizer.step(). Give step_in_backward the number of backward passes in a step "
                "as `accumulate`, and checkpoint shared layers with use_reentrant=False."
            )
        if self._stepped:
            self._follow_groups()
        else:
            self._begin()
        # A rule counts the step, and averages the weights, also where there is no gradient.
        recipe, state = self._optimizer._recipe, self._optimizer.state
        configured = set(recipe.core.groups.names())
        for tensor, part in self._parts.items():
            is_trained = tensor.requires_grad or part.name in configured or state.get(tensor)
            is_due = tensor.grad is not None or (is_trained and not recipe.is_drop_in)
            if is_due and tensor not in self._stepped:
                self._step(tensor)
            part.arrivals = 0
        self._stepped = set()


def step_in_backward(optimizer: Compiled, accumulate: int = 1) -> StepInBackward:
    """Step each parameter during `backward`, once `accumulate` gradients of it have arrived.

    Its `.grad` is then dropped. `optimizer.step()` may stay in the loop, where it steps only the
    parameters that had fewer gradients. A rule that needs all gradients at once is refused.
    """
    if not isinstance(optimizer, Compiled):
        raise SettingError(
            f"step_in_backward takes an optimizer of symopt.torch, not "
            f"{type(optimizer).__module__}.{type(optimizer).__name__}."
        )
    if not isinstance(accumulate, SupportsIndex) or operator.index(accumulate) < 1:
        raise SettingError(f"accumulate must be a whole number from 1, not {accumulate!r}.")
    if optimizer._finish_step is not None:
        raise SettingError("This optimizer already steps in backward: remove that handle first.")
    return StepInBackward(optimizer, operator.index(accumulate))


def _refuse_joint(groups: list[ParamGroup], recipe: Recipe) -> None:
    if has_peers():
        raise SettingError(
            "step_in_backward serves one process: with several, a gradient arrives before the "
            "ranks have averaged it. Call optimizer.step() after backward instead."
        )
    if recipe.is_drop_in:
        return
    rules = [recipe.core, *filter(None, map(recipe.rule_of, groups))]
    rules = [each for rule in rules for each in rule.rules()]  # type: ignore[misc]
    settings = [*groups, *(group.values() for rule in rules for group in rule.groups)]
    stages: list[Any] = [*recipe.stages, *rules]
    for values in settings:
        own = values.get("transforms")
        stages += own if isinstance(own, list | tuple) else [own]
        stages += [values.get("constraint"), values.get("regularizer")]
    for stage in stages:
        if getattr(stage, "joint", False):
            raise SettingError(
                f"{type(stage).__name__} needs all gradients before it can step any parameter, so "
                "it cannot step in backward. lazy_gradients saves their memory and allows this."
            )
