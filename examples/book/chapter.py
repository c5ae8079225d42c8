"""What the chapters share: the loop over passes, the plot and the command line."""

import argparse
import importlib.util
import math
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

Array = np.ndarray
Weights = dict[str, Array]


class Data(NamedTuple):
    x: Array
    y: Array
    held_x: Array
    held_y: Array


class Model(NamedTuple):
    step: Callable[[Array, Array], float]  # trains on one batch, and returns its mean loss
    predict: Callable[[Array], Array]
    weights: Callable[[], Weights]
    set_rate: Callable[[float], None] | None = None


class Run(NamedTuple):
    losses: list[float]  # for each pass
    scores: list[float]  # on held-out data, after each pass
    weights: Weights


Build = Callable[[Data, int], Model]  # from the data and the number of passes


def dense_layers(*widths: int) -> Weights:
    """First values of w0, b0, w1, b1 and so on; the same at every call."""
    rng, weights = np.random.default_rng(0), {}
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        weights[f"w{layer}"] = rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5
        weights[f"b{layer}"] = np.zeros(outputs, np.float32)
    return weights


def accuracy(logits: Array, labels: Array) -> float:
    return float(np.mean(logits.argmax(-1) == labels))


def steps_in_a_pass(data: Data, batch: int) -> int:
    return math.ceil(len(data.x) / batch)


def fit(
    model: Model, data: Data, passes: int, batch: int, score: Callable[..., float] = accuracy
) -> Run:
    """Every call shuffles alike, so that two models see the same batches."""
    rng, losses, scores = np.random.default_rng(0), [], []
    progress = trange(passes, unit="pass", disable=None)
    for _ in progress:
        batches = np.split(rng.permutation(len(data.x)), range(batch, len(data.x), batch))
        losses.append(float(np.mean([model.step(data.x[b], data.y[b]) for b in batches])))
        scores.append(score(model.predict(data.held_x), data.held_y))
        progress.set_postfix(loss=losses[-1], held_out=scores[-1], refresh=False)
    return Run(losses, scores, model.weights())


def plot(runs: dict[str, Run], title: str, metric: str, path: Path, scale: str) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=False):
        passes = range(1, len(run.losses) + 1)
        left.plot(passes, run.losses, style, label=name)
        right.plot(passes, run.scores, style)
    left.set(xlabel="pass", xscale=scale, ylabel="training loss", yscale="log")
    right.set(xlabel="pass", xscale=scale, ylabel=f"held-out {metric}")
    left.legend()
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(
    chapter: str,
    load: Callable[[], Data],
    train: Callable[[Build, Data, int], Run],
    with_symopt: Build,
    with_torch: Build,
    *,
    passes: int,
    metric: str = "accuracy",
    scale: str = "linear",
) -> tuple[Data, Run]:
    """Runs the command line. Returns the data and symopt's run, for a chapter to say more."""
    parser = argparse.ArgumentParser(description=chapter.splitlines()[0])
    name = Path(parser.prog).stem
    parser.add_argument("--passes", type=int, default=passes, help="default: %(default)s")
    parser.add_argument("--compare", action="store_true", help="also train under torch.optim")
    parser.add_argument(
        "--plot", type=Path, default=f"symopt-demo/{name}.png", help="default: %(default)s"
    )
    options = parser.parse_args()
    if options.passes < 1:
        parser.error(f"--passes must be at least 1, but is {options.passes}")
    if options.compare and not importlib.util.find_spec("torch"):
        parser.error("--compare needs torch: pip install -e '.[book]'")

    print(parser.description)
    data, runs = load(), {}
    builds = {"symopt": with_symopt} | ({"torch.optim": with_torch} if options.compare else {})
    for label, build in builds.items():
        run = runs[label] = train(build, data, options.passes)
        print(f"{label:12}loss {run.losses[-1]:.5f}, held-out {metric} {run.scores[-1]:.4f}")
    plot(runs, parser.description, metric, options.plot, scale)
    print(f"The curves are in {options.plot}")
    return data, runs["symopt"]
