"""The chart of the docs: each row's speed-up over its fastest peer."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.pages import save_figure
from benchmarks.report import speedups
from benchmarks.results import Results


def draw(results: Results, path: Path) -> None:
    ratios = dict(sorted(speedups(results).items(), key=lambda item: item[1]))
    if not ratios:
        return
    figure = Figure((9, 1.2 + 0.17 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if ratio >= 1 else "#c8442f" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=2, fontsize=7)
    mean = statistics.geometric_mean(ratios.values())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(mean, color="grey", linestyle="--", zorder=0, label=f"geometric mean {mean:.2f}x")
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(1, *ratios.values()) / 1.3, max(1, *ratios.values()) * 1.3)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="Speed over the fastest peer", title=results.title, ymargin=0.01)
    axes.tick_params("y", labelsize=7.5, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    save_figure(figure, path)
