"""Gradients whose form changes from step to step, as lazy ones do with the number of tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor

from symopt.torch.binding import Binding, Masks
from symopt.torch.lazy.gradient import written_out
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.state import State

_MOST_KEPT = 6


@dataclass
class _History:
    bindings: list[Binding] = field(default_factory=list)  # on the same state, for other forms
    dense: list[Tensor] = field(default_factory=list)  # parameters that no longer switch


# By the binding in use, so that the others go when that is replaced for any other reason.
_histories: WeakKeyDictionary[Binding, _History] = WeakKeyDictionary()


def switched(
    binding: Binding,
    groups: list[ParamGroup],
    state: State,
    recipe: Recipe,
    masks: Masks,
    rebind: Callable[[], Binding],
) -> Binding:
    """A binding for gradients that `binding` does not take: an earlier one, if there is one.

    Layers that each see their own number of tokens have too many combinations to keep. So once
    the history is full, a parameter that is stepped on a dense gradient stays with that.
    """
    history = _histories.pop(binding, None) or _History()
    known = [binding, *([] if binding.step.runtime.originals else history.bindings)]
    written_out([tensor.grad for tensor in history.dense])
    for chosen in known:
        if takes(chosen, groups, recipe, masks) and chosen.refresh(groups, state, recipe):
            break
    else:
        if len(known) > _MOST_KEPT:
            pairs = zip(binding.tensors, binding.step.specs, strict=True)
            history.dense = [t for t, spec in pairs if not (spec.form.outer or spec.form.sparse)]
            written_out([tensor.grad for tensor in history.dense])
        chosen = rebind()
    history.bindings = [each for each in known if each is not chosen][:_MOST_KEPT]
    _histories[chosen] = history
    return chosen


def takes(binding: Binding, groups: list[ParamGroup], recipe: Recipe, masks: Masks) -> bool:
    return all(
        each.form(spec, grad, each.tensor in masks, groups[each.group], recipe) == spec.form
        for each, spec in zip(binding.parameters, binding.step.specs, strict=True)
        if (grad := each.tensor.grad) is not None
    )
