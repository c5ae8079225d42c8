"""`symopt explain`: what the compiler makes of a rule, and what a step costs."""

import argparse
import dataclasses
import json
from typing import Any

import numpy as np

import symopt as so
from symopt.cli.step import add_command, build_step
from symopt.runtime.profile import Profile, resident

_EXAMPLES = """\
  symopt explain AdamW
  symopt explain AdamW state_dtype=8bit --model model.safetensors
  symopt explain RowWiseAdagrad lr=0.1 --shape table=1000000x64 --sparse table --rows 4096
  symopt explain recipe.toml --model gpt2 --draw step.svg --profile"""


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "explain",
        "show a rule's equations, kernels and costs",
        "Show the equations, the kernels and the cost of one step. Only --profile needs a driver.\n"
        "With no weights given, there is one of shape 1024x1024.",
        _EXAMPLES,
    )
    parser.add_argument(
        "--rows", type=int, help="different rows that each sparse gradient lists (default: all)"
    )
    parser.add_argument("--draw", metavar="FILE", help="draw the graph: .svg, .png, .pdf or .dot")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--source", action="store_true", help="print only the kernels' source")
    shown.add_argument("--json", action="store_true", help="print only the costs, as JSON")
    shown.add_argument("--profile", action="store_true", help="also time steps on random gradients")
    parser.add_argument("--device", help="for --profile: host, cpu, gpu or part of a device's name")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.rows is not None and not options.sparse:
        raise so.InputError("--rows counts the rows of a sparse gradient: name one with --sparse.")
    if options.device is not None and not options.profile:
        raise so.InputError("--device chooses where --profile runs; --target chooses a schedule.")
    graph, updates = build_step(options, default_shape="1024x1024")
    if options.profile:
        step = so.Runtime(graph, options.device, target=options.target).compile(updates)
        program = step.program
    else:
        program = so.lower(graph, updates, target=options.target or "cpu")
    explanation = program.explain(options.rows, show=False)
    if options.draw is not None:
        explanation.draw(options.draw)
    if options.source:
        print(program.source)
    elif options.json:
        kernels = {k: dataclasses.asdict(v) for k, v in program.kernel_costs(options.rows).items()}
        total = dataclasses.asdict(program.cost_for(options.rows))
        print(json.dumps({"total": total, "kernels": kernels}, indent=2))
    else:
        print(explanation, flush=True)
    if options.profile:
        print(f"\n{_profile(step, options.rows)}")
    return 0


def _profile(step: so.Executable, rows: int | None) -> Profile:
    rng, feeds = np.random.default_rng(0), {}
    for node in step.step.inputs:
        shape, sparse = node.shape, node.tensor.duplicates
        if sparse and rows is not None:
            shape = (min(rows, shape[0]), *shape[1:])
        values = np.asarray(rng.standard_normal(shape, np.float32), node.tensor.storage)
        feeds[node] = resident(step.runtime.device, values)
        if sparse:
            indices = rng.choice(node.shape[0], shape[0], replace=False)
            feeds[node] = so.SparseRows(indices, feeds[node])
    step.execute(feeds)  # drivers finish building at the first launch
    return step.profile(feeds)
