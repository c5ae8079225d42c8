"""`symopt demo`: AdamW on a real model's shapes, checked against the evaluator and timed."""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import symopt as so
from symopt.graph.tensor import Array
from symopt.runtime.bandwidth import ELEMENTS_TO_MEASURE, Traffic
from symopt.runtime.profile import resident
from symopt.shapes import MODELS, Shapes

_CHECKED_STEPS = 2
_TIMED_STEPS = 11
_PIECE = 1 << 18  # elements that the evaluator takes at once, which bounds its temporaries
_TOLERANCE = 1e-7  # a ten-thousandth of one step of a weight


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="step AdamW on GPT-2's shapes, check the result and time it",
        description="Compile AdamW for a model's parameter shapes, check every weight against the "
        "NumPy evaluator, and time a step. GPT-2 needs 3 GB of memory, ResNet-50 1.2 GB.",
    )
    parser.add_argument(
        "--model", type=str.lower, choices=MODELS, default="gpt2", help="default: %(default)s"
    )
    parser.add_argument(
        "--device", help="host, cpu, gpu or part of a name that `symopt doctor` lists"
    )
    parser.add_argument("--threads", type=int, help="cores for a CPU device (default: all)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    shapes = MODELS[options.model]()
    elements = sum(map(math.prod, shapes.values()))
    _say("model", f"{options.model}: AdamW on {len(shapes)} tensors, {elements:,} parameters")
    step = _compile(shapes, device=options.device, threads=options.threads)
    runtime, cost = step.runtime, step.program.cost
    if not runtime.device.runs_kernels:
        raise so.InputError(
            "The demo times kernels, and the NumPy evaluator has none: use host, cpu or gpu."
        )
    _say("device", runtime.device.name)

    feeds = {}
    for (name, weight, grad), node in zip(_random_tensors(shapes), step.step.inputs, strict=True):
        runtime.write(name, weight)
        feeds[node] = resident(runtime.device, grad)
    for _ in range(_CHECKED_STEPS):
        step.execute(feeds)
    error = np.max([*_errors(runtime, shapes)])
    agrees = error <= _TOLERANCE
    verdict = "every weight agrees with" if agrees else "FAILED: the weights differ from"
    _say("check", f"{verdict} the NumPy evaluator (largest difference {error:.1e})")
    if not agrees:
        return 1

    # In turns, since the bandwidth of a shared machine changes from one second to the next.
    traffic = Traffic(runtime.device, min(elements, ELEMENTS_TO_MEASURE), read_only=1, read_write=3)
    turns = [(_seconds(step, feeds), traffic.run()) for _ in range(_TIMED_STEPS)]
    seconds, streaming = map(statistics.median, zip(*turns, strict=True))
    _say("step", f"{seconds * 1e3:.2f} ms (median of {_TIMED_STEPS}), launches: {cost.launches}")
    rate, limit = cost.bytes_moved / seconds, traffic.bytes / streaming
    share = f"{rate / limit:.0%} of the measured bandwidth ({limit / 1e9:.1f} GB/s)"
    _say("traffic", f"{rate / 1e9:.1f} GB/s, {share}")
    path = Path(tempfile.mkdtemp(prefix="symopt-demo-"), "adamw.c")
    path = path if runtime.target.kind == "host" else path.with_suffix(".cl")
    path.write_text(step.program.source)
    _say("kernel", str(path))
    return 0


def _say(subject: str, text: str) -> None:
    print(f"{subject:<8} {text}", flush=True)


def _compile(shapes: Shapes, **device: Any) -> so.Executable:
    graph = so.Graph()
    weights = [graph.zeros(shape, name=name) for name, shape in shapes.items()]
    grads = [graph.input(shape, name=f"{name}.grad") for name, shape in shapes.items()]
    updates = so.AdamW(lr=1e-3).make_multiple(weights, grads, graph)
    return so.Runtime(graph, **device).compile(updates)


def _random_tensors(shapes: Shapes) -> Iterator[tuple[str, Array, Array]]:
    """Each name with a weight and a gradient, the same at every call."""
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight, grad = (rng.random(shape, np.float32) for _ in range(2))
        for array in (weight, grad):
            array -= 0.5
            array *= 0.1
        yield name, weight, grad


def _errors(runtime: so.Runtime, shapes: Shapes) -> Iterator[float]:
    for name, weight, grad in _random_tensors(shapes):
        pieces = -(-weight.size // _PIECE)
        split = (np.array_split(a.reshape(-1), pieces) for a in (weight, grad, runtime.read(name)))
        for initial, fed, actual in zip(*split, strict=True):
            reference = _compile({"w": initial.shape}, device="numpy")
            reference.runtime.write("w", initial)
            for _ in range(_CHECKED_STEPS):
                reference.execute({"w.grad": fed})
            yield np.abs(actual - reference.runtime.read("w")).max()


def _seconds(step: so.Executable, feeds: dict[so.Node, Any]) -> float:
    start = time.perf_counter()
    step.execute(feeds)
    step.runtime.wait()
    return time.perf_counter() - start
