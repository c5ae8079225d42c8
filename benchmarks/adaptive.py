"""Rows for Adafactor and Prodigy, which reduce over each tensor before they update it."""

from collections.abc import Iterator
from functools import partial

import symopt as so
from benchmarks import fronts
from benchmarks.limit import limit_step
from benchmarks.peers import DEFAULT, FOREACH, synchronized, torch_step
from benchmarks.recipes import Recipe
from benchmarks.row import LIMIT, SYMOPT, Faster, Outcome, Row, Setup
from benchmarks.tensors import Tensors
from benchmarks.timing import Step, race

# Adafactor needs the means of the gradient's rows and columns, then the norm of its update.
_ADAFACTOR = Recipe(so.Adafactor, ((8, 0), (4, 0), (4, 4)), "Adafactor", drop_in=True)
# Prodigy's weights wait for its new estimate, which needs two sums over all tensors.
_PRODIGY = Recipe(so.Prodigy, ((12, 12), (8, 4)))


def _prodigyopt_step(tensors: Tensors) -> Step:
    import prodigyopt

    return synchronized(prodigyopt.Prodigy(tensors.params).step, tensors.params[0])


def _measure(recipe: Recipe, shapes: str, setup: Setup) -> Outcome:
    tensors = Tensors(shapes, setup)
    params = tensors.params
    contenders = {
        SYMOPT: lambda: synchronized(fronts.torch_optimizer(recipe, params).step, params[0]),
        LIMIT: partial(limit_step, recipe.passes, tensors.elements, setup),
    }
    if recipe.torch:
        contenders |= {p: partial(torch_step, p, recipe, params) for p in (DEFAULT, FOREACH)}
    else:
        contenders["prodigyopt"] = partial(_prodigyopt_step, tensors)
    return race(contenders, setup)


def rows() -> Iterator[Row]:
    for name, recipe in (("Adafactor", _ADAFACTOR), ("Prodigy", _PRODIGY)):
        for shapes in ("GPT-2", "ViT-S", "ResNet-50"):
            yield Row(f"{name}, {shapes}", partial(_measure, recipe, shapes), (Faster(4),))
