"""The table and the figure of docs/precision.md, from the saved runs of the quality study."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.pages import DOCS, fill_markers, save_figure, table

Runs = dict[str, Any]  # by "task/mode/seed"

SEEDS = (0, 1, 2)
_TASKS = {"distilgpt2": "distilgpt2", "from_scratch": "From scratch", "six_decades": "Six decades"}
_MODES = {
    "float32": "float32 (torch)",
    "8bit": "8-bit state",
    "bfloat16": "bf16 state",
    "stochastic": "bf16 weights, stochastic",
    "kahan": "bf16 weights, Kahan",
    "master": "bf16 weights, master",
    "nearest": "bf16 weights, nearest",
    "bitsandbytes": "8-bit state (bitsandbytes)",
}
_TOLERANCE = 0.01


def _of(runs: Runs, task: str, mode: str, what: str = "final") -> list[Any]:
    """One for each seed, or none while some are still to run."""
    keys = [f"{task}/{mode}/{seed}" for seed in SEEDS]
    return [runs[key][what] for key in keys] if set(keys) <= set(runs) else []


def _cell(runs: Runs, task: str, mode: str) -> str:
    finals, reference = _of(runs, task, mode), _of(runs, task, "float32")
    if not finals or not reference:
        return ""
    mean, expected = statistics.fmean(finals), statistics.fmean(reference)
    spread = (max(reference) - min(reference)) / expected
    if mode == "float32":
        return f"{mean:#.4g}, spread {spread:.1%}"
    excess = mean / expected - 1
    text = f"{mean:#.4g} ({excess:+.2%})" if excess < 1 else f"{mean:#.4g} ({1 + excess:.0f} times)"
    return text if excess <= max(_TOLERANCE, spread) else f"**{text}**"


def _draw(runs: Runs, path: Path) -> None:
    figure = Figure((11, 6), layout="constrained")
    above, below = figure.subplots(2, len(_TASKS), height_ratios=(3, 2))
    for (task, title), curves, finals in zip(_TASKS.items(), above, below, strict=True):
        reference = _of(runs, task, "float32")
        for number, (mode, label) in enumerate(_MODES.items()):
            if reference and (losses := _of(runs, task, mode)):
                colour = f"C{number - 1}" if number else "black"
                curve = np.mean(_of(runs, task, mode, "curve"), axis=0)
                done = np.linspace(0, 100, len(curve) + 1)[1:]
                curves.plot(done, curve, color=colour, linewidth=1, label=label)
                excess = 100 * (np.array(losses) / np.mean(reference) - 1)
                finals.plot(excess, [number] * len(excess), "o", color=colour, markersize=4)
        curves.set(title=title, xlabel="% of steps")
        finals.axvspan(-100 * _TOLERANCE, 100 * _TOLERANCE, color="0.92")
        finals.set_xscale("symlog", linthresh=2, linscale=2)
        low, high = finals.get_xlim()
        ticks = [tick for tick in (-1, 0, 1, 3, 10, 100, 10_000) if low <= tick <= high]
        finals.set_xticks(ticks, list(map(str, ticks)))
        finals.set(xlabel="Final loss, % above float32", ylim=(len(_MODES) - 0.5, -0.5))
        finals.set_yticks(range(len(_MODES)), list(_MODES.values()))
        finals.tick_params(labelleft=finals is below[0])
    above[0].set_ylabel("Training loss, mean of seeds")
    save_figure(figure, path)


def write(runs: Runs) -> None:
    rows = [
        [label, *(_cell(runs, task, mode) for task in _TASKS)] for mode, label in _MODES.items()
    ]
    fill_markers(DOCS / "precision.md", "quality", table(["AdamW with", *_TASKS.values()], rows))
    _draw(runs, DOCS / "precision.svg")
