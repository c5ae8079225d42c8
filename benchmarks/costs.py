"""What is measured besides a steady step: starting, memory, slow numbers, checkpoints."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import symopt as so
import symopt.torch
from benchmarks import fronts
from benchmarks.pages import ROOT
from benchmarks.peers import FUSED, torch_step
from benchmarks.recipes import RECIPES
from benchmarks.row import SYMOPT, AtMost, Faster, Outcome, Row, Setup
from benchmarks.tensors import Tensors
from benchmarks.timing import Step, race, seconds
from symopt.graph.coding import stored_bytes

EARLY = "symopt early"
_ADAMW = RECIPES["AdamW"]
_ZERO_STEPS = 2000


def after_zero_gradients(setup: Setup) -> Outcome:
    """By then the moments are subnormal, unless they are flushed."""

    def aged(contender: str) -> Step:
        tensors = Tensors("MLP 235k", setup)
        if contender == SYMOPT:
            step, grads = fronts.execute_step(_ADAMW, tensors), list[Any](tensors.grads)
        else:
            step = torch_step(contender, _ADAMW, tensors.params)
            grads = [param.grad for param in tensors.params]
        step()
        for grad in grads:
            grad[...] = 0
        for _ in range(_ZERO_STEPS):
            step()
        return step

    early = partial(fronts.execute_step, _ADAMW, Tensors("MLP 235k", setup))
    return race({SYMOPT: partial(aged, SYMOPT), EARLY: early, FUSED: partial(aged, FUSED)}, setup)


def _python(*arguments: object, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, text=True, cwd=ROOT, env=os.environ | environment)


def _start(setup: Setup, *arguments: object, cold: bool = False) -> dict[str, float]:
    """Runs a program of startup.py."""
    with tempfile.TemporaryDirectory() as empty:
        variables = dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR") if cold else (), empty)
        variables |= {"SYMOPT_DEVICE": setup.device, "OMP_NUM_THREADS": str(setup.threads)}
        return dict(json.loads(_python("-m", "benchmarks.startup", *arguments, **variables)))


def first_step(count: int, cold: bool, setup: Setup) -> Outcome:
    """In a new process, from an empty graph. It includes finding the compiler or the driver."""
    scale = 0.01 if setup.quick else 1
    if not cold:
        _start(setup, "graph", int(1000 * scale), 1000)
    taken = {
        n: _start(setup, "graph", int(n * scale), 1000, cold=cold)["seconds"] for n in {1000, count}
    }
    growth = taken[count] / taken[1000]
    return Outcome({"step": {SYMOPT: taken[count]}, "times as long": {SYMOPT: growth}})


@cache
def _under_torch(program: str, count: int, setup: Setup) -> dict[str, dict[str, float]]:
    """By contender, with a warm cache. One run serves the rows of all its measures."""
    count = count // 20 if setup.quick else count
    params = [torch.zeros(100, requires_grad=True) for _ in range(10 if program == "one" else 1)]
    for param in params:
        param.grad = torch.ones(100)
    symopt.torch.AdamW(params, device=setup.device).step()
    return {name: _start(setup, program, name, count, 100) for name in (SYMOPT, "torch")}


def torch_start(program: str, count: int, measure: str, setup: Setup) -> Outcome:
    """Beside torch's default AdamW, which has nothing to build."""
    taken = {name: each[measure] for name, each in _under_torch(program, count, setup).items()}
    return Outcome({"bytes" if measure == "bytes" else "step": taken})


def separate_updates(setup: Setup) -> Outcome:
    """One step of 200 tensors, with each update of the graph compiled and executed by itself."""

    def contender(apart: bool) -> Step:
        graph, grads = so.Graph(), np.full((200, 1000), 0.5, np.float32)
        feeds = {graph.input(1000): grad for grad in grads}
        updates = so.AdamW().make_multiple([graph.zeros(1000) for _ in grads], [*feeds], graph)
        runtime = so.Runtime(graph, setup.device, threads=setup.threads)
        parts = [(new, dict([feed])) for new, feed in zip(updates, feeds.items(), strict=True)]
        steps = [
            (runtime.compile(new), fed) for new, fed in (parts if apart else [(updates, feeds)])
        ]
        return lambda: [step.execute(fed) for step, fed in steps]

    contenders = {SYMOPT: partial(contender, True), "symopt together": partial(contender, False)}
    return race(contenders, setup)


def start_rows() -> Iterator[Row]:
    for cold in (True, False):
        for count, target in ((1000, AtMost(0.7)), (10_000, AtMost(12, "times as long"))):
            name = f"build and first step, {count:,} tensors, {'cold' if cold else 'warm'} cache"
            yield Row(name, partial(first_step, count, cold), (target,))
    many = partial(torch_start, "one", 10_000)
    yield Row("symopt.torch, 10,000 tensors: first step", partial(many, "seconds"), (AtMost(2),))
    yield Row("symopt.torch, 10,000 tensors: load_state_dict", partial(many, "load"), (AtMost(2),))
    yield Row("symopt.torch, 10,000 tensors: memory", partial(many, "bytes"))
    each = partial(torch_start, "each", 120, "seconds")
    yield Row("symopt.torch, 120 optimizers of one tensor: first pass", each, (Faster(1),))
    yield Row("200 updates compiled apart", separate_updates)
    yield Row("import symopt", import_time, (AtMost(0.2),))


def memory_overhead(setup: Setup) -> Outcome:
    """Peak memory beyond weights, gradients and moments, less that of a model with no size."""
    count, size = 150, 8000 if setup.quick else 800_000
    needed = 16 * count * size
    # Only the second runs count, as the first may hold the peak of the driver's compiler.
    peaks = [_start(setup, "graph", *model)["bytes"] for model in 2 * [(count, size), (1, 1)]]
    grown = peaks[2] - peaks[3]
    return Outcome({"share": {SYMOPT: grown / needed - 1}})


def state_size(rule: str, setup: Setup) -> Outcome:
    tensors = Tensors("GPT-2", setup)
    graph, _, _ = fronts.update_graph(RECIPES[rule], tensors)
    state = [node for node in graph.variables.values() if node.tensor.owner is not None]
    size = sum(map(stored_bytes, state)) / tensors.elements
    return Outcome({"bytes a parameter": {SYMOPT: size}})


def import_time(setup: Setup) -> Outcome:
    program = "import time; t = time.perf_counter(); import symopt; print(time.perf_counter() - t)"
    times = [float(_python("-c", program)) for _ in range(1 if setup.quick else 5)]
    return Outcome({"step": {SYMOPT: statistics.median(times)}})


def checkpoint(action: str, setup: Setup) -> Outcome:
    """Weights and moments. Both files reach the disk, and are loaded from the page cache."""
    tensors = Tensors("ResNet-50", setup)

    def ours(path: Path) -> Step:
        stepper = so.bind(so.AdamW(), tensors.weights(), threads=setup.threads)
        stepper.step(tensors.grads)
        stepper.save(path)
        return partial(getattr(stepper, action), path)

    def theirs(path: Path) -> Step:
        model = torch.nn.ParameterList(map(torch.nn.Parameter, tensors.params))
        for param in model:
            param.grad = torch.ones_like(param)
        optimizer = torch.optim.AdamW(model, fused=True)
        optimizer.step()

        def save() -> None:
            with path.open("wb") as file:
                torch.save([model.state_dict(), optimizer.state_dict()], file)
                file.flush()
                os.fsync(file.fileno())

        def load() -> None:
            weights, state = torch.load(path)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)

        save()
        return save if action == "save" else load

    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "symopt.safetensors"), Path(folder, "torch.pt")
        return race({SYMOPT: partial(ours, paths[0]), "torch": partial(theirs, paths[1])}, setup)


def export_time(setup: Setup) -> Outcome:
    """Lowering and writing, with the steps that `make check` compares against."""
    graph, _, updates = fronts.update_graph(RECIPES["clip + AdamW"], Tensors("MobileNetV2", setup))
    with tempfile.TemporaryDirectory() as folder:
        return Outcome({"step": {SYMOPT: seconds(lambda: so.lower(graph, updates).export(folder))}})
