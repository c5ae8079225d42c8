"""Rows for Muon, SOAP and Shampoo, on the matrices of one layer. Every layer costs the same."""

import importlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import symopt as so
import symopt.torch
from benchmarks.pages import ROOT
from benchmarks.row import SYMOPT, AtMost, Faster, Outcome, Row, Setup
from benchmarks.timing import Step, race, seconds

Shapes = list[tuple[int, int]]
Make = Callable[[list[Tensor]], Any]

LAYERS: dict[str, Shapes] = {
    "GPT-2": [(2304, 768), (768, 768), (3072, 768), (768, 3072)],
    "Llama": [
        (512, 512),
        (128, 512),
        (128, 512),
        (512, 512),
        (1792, 512),
        (1792, 512),
        (512, 1792),
    ],
    "half of GPT-2's width": [(1152, 384), (384, 384), (1536, 384), (384, 1536)],
}
PERIOD = 10  # steps from one refresh to the next
_WHOLE = 10_000  # no contender leaves an axis out or cuts it into blocks
FLOAT32 = "torch, float32 products"


class Float32Muon(torch.optim.Optimizer):
    """torch's Muon with its iteration in float32, for processors that lack bfloat16 products."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__(params, {})
        self._buffers = {param: torch.zeros_like(param) for param in params}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for param, buffer in self._buffers.items():
            assert param.grad is not None
            x, is_tall = (
                param.grad.lerp(buffer.lerp_(param.grad, 0.05), 0.95),
                len(param) > len(param.T),
            )
            x = (x.T if is_tall else x).div_(x.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            param.mul_(1 - 1e-4).add_(x.T if is_tall else x, alpha=-1e-3)


def _from(module: str, name: str, **options: Any) -> Make:
    return lambda params: getattr(importlib.import_module(module), name)(params, **options)


def _ours(rule: Callable[[], so.Optimizer]) -> Make:
    return lambda params: symopt.torch.Optimizer(params, rule())


_EMERGING = "emerging_optimizers.orthogonalized_optimizers.muon"
CONTENDERS: dict[str, dict[str, Make]] = {
    "Muon": {
        SYMOPT: _ours(so.Muon),
        "torch": torch.optim.Muon,
        FLOAT32: Float32Muon,
        "HeavyBall": _from("heavyball", "Muon"),
        "emerging-optimizers": _from(_EMERGING, "Muon", fp32_matmul_prec="highest"),
    },
    "SOAP": {
        SYMOPT: _ours(so.SOAP),
        "HeavyBall": _from(
            "heavyball",
            "SOAP",
            precondition_frequency=PERIOD,
            max_precond_dim=_WHOLE,
            merge_dims=False,
        ),
        "pytorch-optimizer": _from("pytorch_optimizer", "SOAP", precondition_frequency=PERIOD),
        "emerging-optimizers, which refreshes at every step": _from(
            "emerging_optimizers.soap.soap", "SOAP", lr=1e-3
        ),
    },
    "Shampoo": {
        SYMOPT: _ours(so.Shampoo),
        "pytorch-optimizer": _from(
            "pytorch_optimizer",
            "ScalableShampoo",
            start_preconditioning_step=1,
            preconditioning_compute_steps=PERIOD,
            block_size=_WHOLE,
            shape_interpretation=False,
            graft_type=3,
            use_svd=True,
        ),
    },
}


def _shapes(layer: str, setup: Setup) -> Shapes:
    return [(m // 16, n // 16) if setup.quick else (m, n) for m, n in LAYERS[layer]]


def _stepping(make: Make, shapes: Shapes, steps: int) -> Step:
    """Gradients change from step to step, so that the factors reach full rank."""
    torch.manual_seed(0)
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grads = itertools.cycle([[0.02 * torch.randn(shape) for shape in shapes] for _ in range(5)])
    optimizer = make(params)

    def step() -> float:
        for param, grad in zip(params, next(grads), strict=True):
            param.grad = grad.clone()  # some peers write to it
        return seconds(optimizer.step)

    return lambda: {"step": sum(step() for _ in range(steps)) / steps}


def _race(rule: str, layer: str, setup: Setup) -> Outcome:
    shapes, steps = _shapes(layer, setup), 1 if rule == "Muon" else PERIOD
    makers = dict(CONTENDERS[rule])
    skipped = [name for name in ("torch", "HeavyBall") if rule == "Muon" and _bfloat16_is_slow()]
    contenders = {
        n: partial(_stepping, m, shapes, steps) for n, m in makers.items() if n not in skipped
    }
    outcome = race(contenders, setup)
    outcome.missing |= dict.fromkeys(skipped, "this processor emulates bfloat16 products")
    return outcome


def _bfloat16_is_slow() -> bool:
    wide, narrow = (torch.ones(256, 256, dtype=each) for each in (torch.float32, torch.bfloat16))
    times = [min(seconds(partial(torch.mm, x, x)) for _ in range(3)) for x in (wide, narrow)]
    return times[1] > 10 * times[0]


_FIRST_STEP = """
import json, sys, time
import numpy as np
import symopt as so
arrays = [np.ones(shape, np.float32) for shape in json.loads(sys.argv[2])]
grads = [np.random.default_rng(0).standard_normal(each.shape, np.float32) for each in arrays]
start = time.perf_counter()
so.bind(getattr(so, sys.argv[1])(), arrays).step(grads)
print(time.perf_counter() - start)
"""


def _first_step(rule: str, layer: str, setup: Setup) -> Outcome:
    """In a new process with empty caches, on two layers."""
    command = [sys.executable, "-c", _FIRST_STEP, rule, json.dumps(2 * _shapes(layer, setup))]
    with tempfile.TemporaryDirectory() as empty:
        variables = os.environ | dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR"), empty)
        taken = float(subprocess.check_output(command, cwd=ROOT, env=variables))
    return Outcome({"step": {SYMOPT: taken}})


def _scratch(rule: str, setup: Setup) -> Outcome:
    """Of all twelve layers. The largest tensor may be state, such as a factor."""
    graph, shapes = so.Graph(), 12 * LAYERS["GPT-2"]
    weights, grads = list(map(graph.zeros, shapes)), list(map(graph.input, shapes))
    cost = so.lower(graph, getattr(so, rule)().make_multiple(weights, grads, graph)).cost
    largest = 4 * max(variable.size for variable in graph.variables.values())
    return Outcome({"largest tensors": {SYMOPT: cost.scratch_bytes / largest}})


def muon_rows() -> Iterator[Row]:
    for layer in ("GPT-2", "Llama"):
        in_float32 = Faster(2, (FLOAT32, "emerging-optimizers"))
        yield Row(f"Muon, a {layer} layer", partial(_race, "Muon", layer), (Faster(2), in_float32))
    for rule in CONTENDERS:
        cold = partial(_first_step, rule, "GPT-2" if rule == "Muon" else "half of GPT-2's width")
        yield Row(f"{rule}, first step, cold cache", cold, (AtMost(3),))
        yield Row(
            f"{rule}, scratch, GPT-2", partial(_scratch, rule), (AtMost(4, "largest tensors"),)
        )


def factor_rows(rule: str) -> Iterator[Row]:
    measure = partial(_race, rule, "half of GPT-2's width")
    yield Row(f"{rule}, a GPT-2 layer at half width, mean of a period", measure, (Faster(1.5),))
    measure = partial(_race, rule, "Llama")
    yield Row(f"{rule}, a Llama layer, mean of a period", measure, (Faster(1.5),))
