"""Print registers, scratch, occupancy and instructions of each rule's OpenCL kernels for GPUs."""

import argparse
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import symopt as so
from benchmarks.offline.compilers import COMPILERS, Counts, worst_counts
from benchmarks.recipes import RECIPES

PLAIN = "plain AdamW"
_WITHOUT_A_RECIPE = ("Adafactor", "Prodigy", "Muon", "SOAP", "Shampoo")
_MOST_INSTRUCTIONS, _MOST_8BIT_REGISTERS = 1.5, 96


def _step(make: Callable[[], so.Optimizer], dtype: str = "float32", kind: str = "input") -> str:
    graph, shape = so.Graph(), (1024, 768)
    grad = getattr(graph, kind)(shape, dtype)
    return so.lower(graph, make().make(graph.zeros(shape, dtype), grad, graph), target="gpu").source


def _product() -> str:
    graph = so.Graph()
    return so.lower(
        graph, [], graph.input((512, 256)) @ graph.input((256, 768)), target="gpu"
    ).source


SOURCES: dict[str, Callable[[], str]] = {
    PLAIN: Path(__file__).with_name("plain_adamw.cl").read_text,
    **{name: partial(_step, each.symopt, each.dtype) for name, each in RECIPES.items()},
    **{name: partial(_step, getattr(so, name)) for name in _WITHOUT_A_RECIPE},
    "sparse Adam": partial(_step, so.Adam, kind="sparse_input"),
    "sparse RowWiseAdagrad": partial(_step, so.RowWiseAdagrad, kind="sparse_input"),
    "sparse 8-bit Adam": partial(_step, partial(so.Adam, state_dtype="8bit"), kind="sparse_input"),
    "AdamW on an Outer": partial(_step, so.AdamW, kind="outer_input"),
    "matrix product": _product,
}


def missed_targets(rows: dict[str, dict[str, Counts]]) -> list[str]:
    missed = [
        f"{name} uses scratch on {vendor}"
        for name, row in rows.items()
        for vendor, counts in row.items()
        if counts.scratch
    ]
    if {"AdamW", PLAIN} <= rows.keys():
        ours, plain = rows["AdamW"]["AMD"], rows[PLAIN]["AMD"]
        if ours.instructions > _MOST_INSTRUCTIONS * plain.instructions:
            missed.append(
                f"AdamW has {ours.instructions / plain.instructions:.2f}x the instructions"
            )
        if ours.occupancy < plain.occupancy:
            missed.append("AdamW has a lower occupancy than the plain kernel")
    for vendor, counts in rows.get("8-bit AdamW", {}).items():
        if (counts.registers or 0) > _MOST_8BIT_REGISTERS:
            missed.append(f"8-bit AdamW takes {counts.registers} registers on {vendor}")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("-k", default="", metavar="PATTERN", help="only rows that match")
    pattern = parser.parse_args().k
    print(
        "| Step | AMD registers | AMD occupancy | AMD instructions | NVIDIA registers | Scratch |"
    )
    print("|---|--:|--:|--:|--:|---|")
    rows: dict[str, dict[str, Counts]] = {}
    for name in (name for name in SOURCES if re.search(pattern, name, re.IGNORECASE)):
        source = SOURCES[name]()
        row = rows[name] = {vendor: worst_counts(vendor, source) for vendor in COMPILERS}
        amd, scratch = row["AMD"], [f"{v} {c.scratch} bytes" for v, c in row.items() if c.scratch]
        cells = (name, amd.registers, amd.occupancy, amd.instructions, row["NVIDIA"].registers)
        print("|", " | ".join([*map(str, cells), ", ".join(scratch) or "none"]), "|", flush=True)
    missed = missed_targets(rows)
    print(*(f"Missed: {each}." for each in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
