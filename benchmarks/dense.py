"""Rows that time a dense step by itself."""

from collections.abc import Callable
from functools import partial

from benchmarks import fronts
from benchmarks.exported import exported_step
from benchmarks.limit import limit_step
from benchmarks.peers import OPTAX, optax_step, torch_optimizers, torch_step
from benchmarks.recipes import RECIPES, Recipe
from benchmarks.row import LIMIT, SYMOPT, Outcome, Row, Setup, Target
from benchmarks.tensors import Tensors
from benchmarks.timing import Step, race

FRONTS: dict[str, Callable[[Recipe, Tensors], Step]] = {
    "execute": fronts.execute_step,
    "bind": fronts.bind_step,
    "exported C": exported_step,
    "symopt.torch": fronts.torch_optimizer_step,
}


def dense_row(
    rule: str,
    shapes: str,
    peers: tuple[str, ...],
    *targets: Target,
    front: str = "execute",
    layout: str = "contiguous",
    beside: tuple[str, str, str] | None = None,
) -> Row:
    """Of `peers`, those that have the rule run. `beside` is a name, a rule and a front."""
    recipe = RECIPES[rule]

    def measure(setup: Setup) -> Outcome:
        tensors = Tensors(shapes, setup, recipe.dtype, layout)
        _ = tensors.grads  # made now, so that no contender's first step pays for them
        contenders = {SYMOPT: partial(FRONTS[front], recipe, tensors)}
        if beside:
            contenders[beside[0]] = partial(FRONTS[beside[2]], RECIPES[beside[1]], tensors)
        for peer in peers:
            if peer == OPTAX and recipe.optax:
                contenders[peer] = partial(optax_step, recipe, tensors)
            elif peer in torch_optimizers(recipe):
                contenders[peer] = partial(torch_step, peer, recipe, tensors.params)
        contenders[LIMIT] = partial(limit_step, recipe.passes, tensors.elements, setup)
        return race(contenders, setup)

    details = [part for part in (layout, front) if part not in ("contiguous", "execute")]
    return Row(", ".join([rule, shapes, *details]), measure, targets)
