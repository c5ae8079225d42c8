"""A recipe's step through each of symopt's ways in."""

from typing import Any

import torch

import symopt as so
from benchmarks.peers import in_groups, synchronized
from benchmarks.recipes import Recipe
from benchmarks.row import Setup
from benchmarks.tensors import Tensors
from benchmarks.timing import Step
from symopt.runtime.profile import resident


def update_graph(recipe: Recipe, tensors: Tensors) -> tuple[so.Graph, list[so.Node], list[so.Node]]:
    """With its weights and their updates."""
    graph = so.Graph()
    weights = [graph.zeros(shape, tensors.dtype) for shape in tensors.shapes]
    grads = [graph.input(shape, tensors.dtype) for shape in tensors.shapes]
    return graph, weights, recipe.symopt().make_multiple(weights, grads, graph)


def execute_step(recipe: Recipe, tensors: Tensors) -> Step:
    graph, weights, updates = update_graph(recipe, tensors)
    runtime = so.Runtime(graph, tensors.setup.device, threads=tensors.setup.threads)
    executable = runtime.compile(updates)
    for weight, value in zip(weights, tensors.weights(), strict=True):
        runtime.write(weight, value)
    grads = (resident(runtime.device, grad) for grad in tensors.grads)
    feeds = dict(zip(graph.inputs.values(), grads, strict=True))
    return finished(lambda: executable.execute(feeds), runtime, tensors.setup)


def finished(step: Step, runtime: so.Runtime, setup: Setup) -> Step:
    return (lambda: (step(), runtime.wait())) if setup.on_gpu else step


def bind_step(recipe: Recipe, tensors: Tensors) -> Step:
    setup, grads = tensors.setup, tensors.grads
    stepper = so.bind(
        recipe.symopt(), tensors.weights(), device=setup.device, threads=setup.threads
    )
    return lambda: stepper.step(grads)


def torch_optimizer_step(recipe: Recipe, tensors: Tensors) -> Step:
    return synchronized(torch_optimizer(recipe, tensors.params).step, tensors.params[0])


def torch_optimizer(recipe: Recipe, params: list[torch.Tensor], groups: int = 1) -> Any:
    import symopt.torch

    if recipe.drop_in and recipe.torch:
        return getattr(symopt.torch, recipe.torch)(in_groups(params, groups), **recipe.options)
    return symopt.torch.Optimizer(params, recipe.symopt())
