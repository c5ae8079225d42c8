"""Rows that time a whole step of `minimize`: forward, backward and update."""

import itertools
from functools import partial

import numpy as np
import torch

import symopt as so
from benchmarks.models import mlp
from benchmarks.peers import FUSED
from benchmarks.row import SYMOPT, Outcome, Row, Setup, Target
from benchmarks.timing import Step, race
from symopt.graph.tensor import Array

_LR, _MOMENTUM = 1e-3, 0.9
_BATCHES = 16


def training_row(widths: tuple[int, ...], batch: int, *targets: Target) -> Row:
    """One output is a regression, and more are classes."""

    def measure(setup: Setup) -> Outcome:
        rng = np.random.default_rng(0)
        inputs = rng.standard_normal((_BATCHES, batch, widths[0]), np.float32)
        labels: Array = rng.integers(widths[-1], size=(_BATCHES, batch))
        if widths[-1] == 1:
            labels = rng.standard_normal((_BATCHES, batch, 1), np.float32)
        model = mlp(*widths, batch=batch)[0]
        contenders = {
            SYMOPT: partial(_symopt_step, model, inputs, labels, setup),
            FUSED: partial(_torch_step, model, inputs, labels),
        }
        return race(contenders, setup)

    return Row(f"{'-'.join(map(str, widths))} network, batch {batch}", measure, targets)


def _symopt_step(model: torch.nn.Module, inputs: Array, labels: Array, setup: Setup) -> Step:
    graph = so.Graph()
    x, y = graph.input(inputs.shape[1:]), graph.input(labels.shape[1:], labels.dtype)
    value = x
    for layer in model.children():
        if isinstance(layer, torch.nn.Linear):
            weight, bias = (graph.variable(p.detach().numpy().T) for p in layer.parameters())
            value = value @ weight + bias
        else:
            value = so.relu(value)
    loss = (so.mean_squared_error if labels.dtype.kind == "f" else so.cross_entropy)(value, y)
    updates = so.SGD(_LR, momentum=_MOMENTUM).minimize(loss)
    executable = so.Runtime(graph, setup.device, threads=setup.threads).compile(updates, [loss])
    feeds = itertools.cycle([{x: a, y: b} for a, b in zip(inputs, labels, strict=True)])
    return lambda: executable.execute(next(feeds))


def _torch_step(model: torch.nn.Module, inputs: Array, labels: Array) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), _LR, _MOMENTUM, fused=True)
    loss = torch.nn.MSELoss() if labels.dtype.kind == "f" else torch.nn.CrossEntropyLoss()
    batches = itertools.cycle(zip(torch.from_numpy(inputs), torch.from_numpy(labels), strict=True))

    def step() -> None:
        x, y = next(batches)
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return step
