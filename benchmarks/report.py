"""Results as text: a line for the terminal, and the Markdown page of the docs."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.iteration import PEAK
from benchmarks.pages import fill_markers, table
from benchmarks.results import Results
from benchmarks.row import LIMIT, SYMOPT, AtMost, Outcome, Row, Target
from benchmarks.suites import SUITES

PAGE = "benchmarks.md"
_COLUMNS = ("Row", "symopt", "Fastest peer", "Speed-up", "Of limit", "Others", "Targets")
_SUMMARY = ("Device", "Rows with a peer", "Geometric mean", "Worst row", "Below 1x", "Targets met")
_INTRODUCTION = Path(__file__).with_name("introduction.md")


def quantity(value: float, metric: str = "step") -> str:
    if metric in ("bytes a parameter", "times as long"):
        return f"{value:.2f} {metric}"
    if metric == "share":
        return f"{value:.2%}"
    unit, scale = ("s", 1) if value >= 0.9995 else ("ms", 1e3) if value >= 9.995e-4 else ("µs", 1e6)
    return f"{value * scale:.3g} {unit}"


def is_met(target: Target, outcome: Outcome) -> bool | None:
    reached = target.reached(outcome)
    return None if reached is None else target.is_met(reached)


def _verdict(target: Target, outcome: Outcome) -> str:
    reached = target.reached(outcome)
    if isinstance(target, AtMost):
        wanted = f"at most {quantity(target.bound, target.metric)}"
        got = quantity(reached or 0, target.metric)
    elif target.against == (LIMIT,):
        wanted, got = f"{target.ratio:.0%} of limit", f"{reached or 0:.1%}"
    else:
        what = {"step": "", "first": "first step "}.get(target.metric, f"{target.metric} ")
        wanted = f"{what}{target.ratio:.3g}x {' and '.join(target.against) or 'every peer'}"
        got = f"{reached or 0:.2f}x"
    if reached is None:
        return f"{wanted}: not measured"
    return f"{wanted}: {'met' if target.is_met(reached) else '**missed**'} ({got})"


def _cells(row: Row, outcome: Outcome) -> list[str]:
    metric = "step" if "step" in outcome.values else next(iter(outcome.values), "step")
    shown = {name: quantity(v, metric) for name, v in outcome.values.get(metric, {}).items()}
    for name, peak in outcome.values.get(PEAK, {}).items() if metric == "step" else ():
        shown[name] += f" ({peak:.1f} {PEAK})"
    shown |= {name: f"missing ({why})" for name, why in outcome.missing.items()}
    peers = outcome.peers(metric)
    fastest = min(peers, key=peers.__getitem__, default=None)
    speedup, share = outcome.speedup((), metric), outcome.speedup((LIMIT,), metric)
    others = [name for name in shown if name not in (SYMOPT, LIMIT, fastest)]
    return [
        row.name,
        shown.get(SYMOPT, ""),
        f"{fastest} {shown[fastest]}" if fastest else "",
        f"{speedup:.2f}x" if speedup else "",
        f"{share:.0%}" if share else shown.get(LIMIT, ""),
        "; ".join(f"{name} {shown[name]}" for name in others),
        "; ".join(_verdict(target, outcome) for target in row.targets),
    ]


def line(row: Row, outcome: Outcome) -> str:
    name, ours, peer, speedup, share, others, targets = _cells(row, outcome)
    parts = (ours, peer and f"{speedup} {peer}", share and f"{share} of limit", others)
    verdicts = targets and "\n      " + targets.replace("**missed**", "MISSED")
    return f"{name}: {' | '.join(filter(None, parts))}{verdicts}"


def measured(results: Results, suite: str) -> list[tuple[Row, Outcome]]:
    rows = ((row, results.rows.get(f"{suite}/{row.name}")) for row in SUITES[suite].rows)
    return [(row, outcome) for row, outcome in rows if outcome is not None]


def speedups(results: Results) -> dict[str, float]:
    """Over the fastest peer, for the rows of the matrix that have one."""
    suite = "gpu" if results.machine["kind"] == "gpu" else "matrix"
    found = measured(results, suite)
    return {row.name: ratio for row, outcome in found if (ratio := outcome.speedup())}


def summary(everything: list[Results]) -> str:
    rows = []
    for results in everything:
        verdicts = [
            is_met(target, outcome)
            for suite in SUITES
            for row, outcome in measured(results, suite)
            for target in row.targets
        ]
        ratios = list(speedups(results).values())
        if ratios:  # a device with only a few spot checks has no mean to show
            mean, behind = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
            cells = [str(len(ratios)), f"{mean:.2f}x", f"{min(ratios):.2f}x", str(behind)]
            rows.append([results.title, *cells, f"{verdicts.count(True)} of {len(verdicts)}"])
    return table(_SUMMARY, rows)


def _page(everything: list[Results]) -> Iterator[str]:
    yield _INTRODUCTION.read_text().replace("{summary}", summary(everything)).strip()
    for results in everything:
        versions = ", ".join(map(" ".join, results.machine["versions"].items()))
        yield from (f"## {results.title}", f"With {versions}.")
        for name, suite in SUITES.items():
            if rows := [_cells(*each) for each in measured(results, name)]:
                yield from (f"### {suite.title} (`{name}`)", table(_COLUMNS, rows))


def write_pages(everything: list[Results], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PAGE).write_text("\n\n".join(_page(everything)) + "\n", "utf-8")
    for page in folder.glob("*.md"):
        fill_markers(page, "benchmarks", summary(everything))
