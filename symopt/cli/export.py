"""`symopt export`: kernels and a C library that run without Python."""

import argparse
import shlex
from typing import Any

import symopt as so
from symopt.cli.step import add_command, build_step

_EXAMPLES = """\
  symopt export AdamW lr=3e-4 --shape w=768x768 --shape b=768 --output adamw
  symopt export recipe.toml --model model.safetensors --target gpu --output step
  symopt export Lion --shape w=4096 --target host --output plain_c
  make -C step check"""


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "export",
        "write a step's kernels with a C library that runs them",
        "Write the kernels, a JSON manifest and a C99 library with an example and a Makefile.\n"
        "It needs no driver, and replaces only files that are as an earlier export left them.",
        _EXAMPLES,
    )
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="where to write")
    parser.add_argument(
        "--check-steps",
        type=int,
        default=3,
        metavar="N",
        help="steps that the NumPy evaluator records for `make check` (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    graph, updates = build_step(options, default_shape=None)
    program = so.lower(graph, updates, target=options.target or "cpu")
    folder = shlex.quote(str(program.export(options.output, check_steps=options.check_steps)))
    print(f"Exported to {folder}, with the {program.target.kind.upper()} schedule.")
    print("The weights start as zeros: give them values with symopt_write or symopt_attach.")
    print(f"Next: make -C {folder}{' check' * bool(options.check_steps)}")
    return 0
