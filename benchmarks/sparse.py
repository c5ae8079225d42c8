"""Rows that time a step on listed rows of embedding tables, checking and merging included."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import symopt as so
from benchmarks.fronts import finished
from benchmarks.limit import limit_step
from benchmarks.peers import FBGEMM, synchronized
from benchmarks.row import LIMIT, SYMOPT, Outcome, Row, Setup, Target
from benchmarks.tensors import fill, torch_device
from benchmarks.timing import Step, race, seconds
from symopt.graph.tensor import Array
from symopt.runtime.profile import resident

TORCH_SPARSE = "torch sparse"

# symopt's rule, torch's, and the elementwise states.
_RULES: dict[str, tuple[Any, Any, int]] = {
    "row-wise Adagrad": (so.RowWiseAdagrad, None, 0),
    "Adagrad": (so.Adagrad, torch.optim.Adagrad, 1),
    "Adam": (so.Adam, torch.optim.SparseAdam, 2),
}
_INDICES_IN_ALL = 1 << 20  # batches take turns, so that a step does not find its rows in the cache


@dataclass
class Lookups:
    rows: int
    width: int
    batches: list[Array]  # each holds the indices of every table
    values: Array  # tables x indices x width

    def table(self) -> Array:
        return fill(np.empty(self.rows * self.width, np.float32), 0).reshape(self.rows, -1)


def sparse_row(
    rule: str, spread: str, *targets: Target, width: int = 64, count: int = 65536, tables: int = 1
) -> Row:
    """`count` indices into each table; the tables have two million rows between them."""

    def measure(setup: Setup) -> Outcome:
        rows, listed = (4000, min(count, 256)) if setup.quick else (2_000_000 // tables, count)
        rng = np.random.default_rng(0)
        turns = 2 if setup.quick else min(max(_INDICES_IN_ALL // (listed * tables), 2), 512)
        batches = list(_indices(spread, rng, rows, (turns, tables, listed)))
        values = fill(np.empty(tables * listed * width, np.float32), 1).reshape(tables, listed, -1)
        lookups = Lookups(rows, width, batches, values)
        ours, theirs, states = _RULES[rule]
        contenders = {SYMOPT: partial(_symopt_step, ours(), lookups, setup)}
        if theirs is not None:
            contenders[TORCH_SPARSE] = partial(_torch_step, theirs, lookups, setup)
        if rule != "Adam" and not setup.on_gpu:
            contenders[FBGEMM] = partial(_fbgemm_step, not states, lookups)
        touched = sum(len(np.unique(indices)) for indices in batches[0]) / (tables * listed)
        passes = ((4, 4 * (1 + states) * touched),)
        least = 1 if setup.quick else 1 << 25
        contenders[LIMIT] = partial(limit_step, passes, values.size, setup, least)
        return race(contenders, setup)

    where = f"{tables} tables" if tables > 1 else "one table"
    return Row(f"{rule}, {count:,} {spread} indices, width {width}, {where}", measure, targets)


def _indices(spread: str, rng: np.random.Generator, rows: int, shape: tuple[int, ...]) -> Array:
    indices = rng.integers(rows, size=shape)
    if spread == "Zipf":
        return rng.permutation(rows)[rng.zipf(1.1, shape) % rows]
    if spread == "half-equal":
        indices[rng.random(shape) < 0.5] = rows // 3
    return indices


def _symopt_step(optimizer: so.Optimizer, lookups: Lookups, setup: Setup) -> Step:
    graph, shape = so.Graph(), (lookups.rows, lookups.width)
    tables = [graph.zeros(shape) for _ in lookups.values]
    grads = [graph.sparse_input(shape) for _ in lookups.values]
    updates = optimizer.make_multiple(tables, grads, graph)
    runtime = so.Runtime(graph, setup.device, threads=setup.threads)
    executable = runtime.compile(updates)
    for table in tables:
        runtime.write(table, lookups.table())
    for variable in graph.variables.values():  # touches every page, as the peers' zeros do
        if variable.ndim and variable.tensor.owner is not None:
            runtime.write(variable, np.zeros(variable.shape, np.float32))
    values = [resident(runtime.device, each) for each in lookups.values]
    feeds = itertools.cycle(
        [
            {
                grad: so.SparseRows(resident(runtime.device, indices), each)
                for grad, indices, each in zip(grads, batch, values, strict=True)
            }
            for batch in lookups.batches
        ]
    )
    return finished(lambda: executable.execute(next(feeds)), runtime, setup)


def _torch_step(make: Any, lookups: Lookups, setup: Setup) -> Step:
    device = torch_device(setup)
    tables = [torch.from_numpy(lookups.table()).to(device).requires_grad_() for _ in lookups.values]
    optimizer = make(tables)
    values = torch.from_numpy(lookups.values).to(device)
    batches = itertools.cycle([torch.from_numpy(batch).to(device) for batch in lookups.batches])
    update = synchronized(optimizer.step, values)

    def step() -> dict[str, float]:
        for table, indices, each in zip(tables, next(batches), values, strict=True):
            table.grad = torch.sparse_coo_tensor(
                indices[None], each, table.shape, check_invariants=False
            )
        return {"step": seconds(update)}

    return step


def _fbgemm_step(row_wise: bool, lookups: Lookups) -> Step:
    """Its update is part of the backward call. Each bag holds one index."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    tables, count, width = lookups.values.shape
    spec = (lookups.rows, width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    kind = fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD if row_wise else fbgemm.OptimType.EXACT_ADAGRAD
    bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec] * tables, optimizer=kind)
    offsets = torch.arange(tables * count + 1)
    grad = torch.from_numpy(lookups.values).transpose(0, 1).reshape(count, -1).contiguous()
    batches = itertools.cycle([torch.from_numpy(batch).flatten() for batch in lookups.batches])

    def step() -> dict[str, float]:
        looked_up = bags(next(batches), offsets)
        return {"step": seconds(lambda: looked_up.backward(grad))}

    return step
