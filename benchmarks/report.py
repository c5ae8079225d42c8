"""Results as text: a line for the terminal, and the Markdown page of the docs."""

import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.iteration import PEAK
from benchmarks.pages import table
from benchmarks.results import Results
from benchmarks.row import LIMIT, SYMOPT, AtMost, Outcome, Row, Target
from benchmarks.suites import SUITES

PAGE = "benchmarks.md"
HEADLINE = {
    "The step": ("matrix",),
    "The whole iteration": ("iteration",),
    "Matrix and adaptive rules": ("muon", "soap", "shampoo", "adaptive"),
    "GPU steps": ("gpu",),
    "torch's GPU tensors": ("triton",),
}
_COLUMNS = ("Row", "symopt", "Fastest peer", "Speed-up", "Of limit", "Others")
_SUMMARY = ("Device", "Table", "Rows", "Geometric mean", "Worst row", "Below 1x")
_TEMPLATE = Path(__file__).with_name("page.md")


def quantity(value: float, metric: str = "step") -> str:
    if metric in ("bytes a parameter", "times as long", "largest tensors"):
        return f"{value:.2f} {metric}"
    if metric == "bytes":
        return f"{value / 1e6:.0f} MB"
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
    return f"{wanted}: {'met' if target.is_met(reached) else 'MISSED'} ({got})"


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
    verdicts = targets and f"\n      {targets}"
    return f"{name}: {' | '.join(filter(None, parts))}{verdicts}"


def measured(results: Results, suite: str) -> list[tuple[Row, Outcome]]:
    rows = ((row, results.rows.get(f"{suite}/{row.name}")) for row in SUITES[suite].rows)
    return [(row, outcome) for row, outcome in rows if outcome is not None]


def speedups(results: Results, *suites: str) -> dict[str, float]:
    """Over the fastest peer, for the rows that have one. By default those of the headline."""
    chosen = suites or itertools.chain(*HEADLINE.values())
    found = (each for suite in chosen for each in measured(results, suite))
    return {row.name: ratio for row, outcome in found if (ratio := outcome.speedup())}


def summary(everything: list[Results]) -> str:
    rows = []
    for results in everything:
        tables = {title: speedups(results, *suites) for title, suites in HEADLINE.items()}
        if sum(map(bool, tables.values())) > 1:
            tables["All of these"] = speedups(results)
        for title, found in tables.items():
            ratios = list(found.values())
            if ratios:
                mean, behind = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
                cells = [str(len(ratios)), f"{mean:.2f}x", f"{min(ratios):.2f}x", str(behind)]
                rows.append([results.title, title, *cells])
    return table(_SUMMARY, rows)


def _all_rows(results: Results) -> Iterator[tuple[str, Row, Outcome]]:
    for suite in SUITES:
        yield from ((f"{suite}/{r.name}", r, outcome) for r, outcome in measured(results, suite))


def every_row(everything: list[Results]) -> Iterator[str]:
    for results in everything:
        yield results.title
        yield from (f"{key.partition('/')[0]}/{line(*rest)}" for key, *rest in _all_rows(results))


def _short_table(results: Results, pattern: str) -> str:
    chosen = (
        _cells(row, outcome) for key, row, outcome in _all_rows(results) if re.match(pattern, key)
    )
    return table(
        _COLUMNS, [[*cells[:5], cells[5] * pattern.startswith("iteration")] for cells in chosen]
    )


def _behind(everything: list[Results]) -> str:
    rows = [
        [results.title, *_cells(row, outcome)[:4]]
        for results in everything
        for _, row, outcome in _all_rows(results)
        if (outcome.speedup() or 1) < 1
    ]
    return (
        table(("Device", *_COLUMNS[:4]), rows)
        if rows
        else "No row is slower than its fastest peer."
    )


def _machine(results: Results) -> str:
    verdicts = [is_met(t, outcome) for _, row, outcome in _all_rows(results) for t in row.targets]
    versions = ", ".join(map(" ".join, results.machine["versions"].items()))
    met = f"{len(results.rows)} rows, which meet {verdicts.count(True)} of {len(verdicts)} targets"
    return f"- {results.title}: {met}. With {versions}."


def write_pages(everything: list[Results], folder: Path) -> None:
    """The short tables come from the fullest results."""
    parts = {
        "summary": summary(everything),
        "behind": _behind(everything),
        "machines": "\n".join(map(_machine, everything)),
    }
    page = re.sub(
        r"(?m)^\{(rows )?(.*)\}$",
        lambda found: _short_table(everything[0], found[2]) if found[1] else parts[found[2]],
        _TEMPLATE.read_text("utf-8"),
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PAGE).write_text(page, "utf-8")
