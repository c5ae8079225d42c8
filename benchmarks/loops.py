"""Rows that time `symopt.torch` inside a real forward and backward loop."""

import copy
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.fronts import torch_optimizer
from benchmarks.limit import limit_step
from benchmarks.models import MODELS, Model
from benchmarks.peers import torch_optimizers, torch_step
from benchmarks.recipes import RECIPES
from benchmarks.row import LIMIT, SYMOPT, Outcome, Row, Setup, Target
from benchmarks.timing import Step, race


def loop_row(
    rule: str, model: str, peers: tuple[str, ...], *targets: Target, groups: int = 1
) -> Row:
    recipe = RECIPES[rule]

    def measure(setup: Setup) -> Outcome:
        torch.manual_seed(0)
        original = MODELS["MLP 235k" if setup.quick else model]()
        updates: dict[str, Callable[[Any], Step]] = {
            SYMOPT: lambda params: torch_optimizer(recipe, params, groups).step
        }
        for peer in peers:
            if peer in torch_optimizers(recipe):
                updates[peer] = partial(torch_step, peer, recipe, groups=groups)
        contenders = {name: partial(_iteration, original, make) for name, make in updates.items()}
        elements = sum(param.numel() for param in original[0].parameters())
        contenders[LIMIT] = partial(limit_step, recipe.passes, elements, setup)
        return race(contenders, setup, always_lead_in=True)

    grouping = f" in {groups} groups" if groups > 1 else ""
    return Row(f"{rule}, {model}{grouping}, in a loop", measure, targets)


def _iteration(original: Model, make_update: Callable[[Any], Step]) -> Step:
    model, batch = copy.deepcopy(original)
    params = list(model.parameters())
    update = make_update(params)
    # Targets that cannot be fitted keep gradients from vanishing into slow subnormals.
    targets = itertools.cycle(torch.randn(7, *model(batch).shape).unbind())

    def iteration() -> dict[str, float]:
        start = time.perf_counter()
        for param in params:
            param.grad = None
        torch.autograd.backward(torch.nn.functional.mse_loss(model(batch), next(targets)))
        before = time.perf_counter()
        update()
        end = time.perf_counter()
        return {"step": end - before, "iteration": end - start}

    return iteration
