"""The arguments that describe a step, which `explain` and `export` share."""

import argparse
import fnmatch
import re
import sys
from os.path import isfile
from typing import Any

from symopt.cli.config import read_optimizer
from symopt.cli.imports import import_module
from symopt.cli.tensors import DTYPES, Weight, model_weights, parse_shape
from symopt.cli.values import construct, parse_settings, plain_name
from symopt.errors import InputError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.shapes import MODELS


def add_command(commands: Any, name: str, summary: str, description: str, examples: str) -> Any:
    parser = commands.add_parser(
        name,
        help=summary,
        description=description,
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "optimizer",
        help="a name from `symopt list`, a .toml or .json config, a call such as "
        "'chain(ClipByGlobalNorm(1.0), AdamW())', or your own rule as module:Class",
    )
    parser.add_argument(
        "settings",
        nargs="*",
        default=[],
        metavar="NAME=VALUE",
        help="such as lr=1e-3, betas=0.9,0.95, state_dtype=8bit or 'lr=CosineDecay(1e-3, 1000)'",
    )
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="run this module or .py file first, so that calls and configs can name its classes",
    )
    parser.add_argument(
        "--group",
        action="append",
        nargs="+",
        default=[],
        metavar=("WEIGHTS", "NAME=VALUE"),
        help="settings for the weights that match, such as '*.weight' optimizer=Muon lr=0.02",
    )
    weights = parser.add_argument_group("weights")
    weights.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]SHAPE",
        help="one weight, such as 768x3072; repeat it for more",
    )
    weights.add_argument(
        "--model",
        action="extend",
        nargs="+",
        default=[],
        help=f"safetensors files, of which only the header is read, or {' or '.join(MODELS)}",
    )
    weights.add_argument(
        "--dtype",
        type=str.lower,
        choices=DTYPES,
        help="of weights and gradients (default: a file's own, or float32)",
    )
    weights.add_argument(
        "--sparse",
        action="append",
        default=[],
        metavar="NAME",
        help="this weight's gradient lists rows; * matches any text; may be repeated",
    )
    parser.add_argument(
        "--target",
        type=str.lower,
        choices=("cpu", "gpu", "host"),
        help="OpenCL for a cpu or a gpu, or plain C for the host (default: cpu)",
    )
    return parser


def build_step(options: argparse.Namespace, default_shape: str | None) -> tuple[Graph, list[Node]]:
    # --model takes every word after it, settings included.
    late = [word for word in options.model if re.match(r"[\w-]+=", word) and not isfile(word)]
    options.model = [word for word in options.model if word not in late]
    for word in options.settings if options.shape else ():
        if re.fullmatch(r"[^=]+=\d+(x\d+)+", word):
            raise InputError(f"{word!r:.80} looks like a shape: write --shape before each tensor.")
    for module in options.modules:
        import_module(module)
    try:
        optimizer = read_optimizer(options.optimizer, parse_settings(options.settings + late))
    except OverflowError:
        raise InputError("A setting is too large for a float.") from None
    weights = _weights(options, default_shape)
    names = [weight.name for weight in weights]
    sparse = _matching("--sparse", options.sparse, names)
    for pattern, *settings in options.group:
        values = {plain_name(name): value for name, value in parse_settings(settings).items()}
        if isinstance(values.get("optimizer"), str):
            values["optimizer"] = construct(values["optimizer"])
        optimizer.configure(sorted(_matching("--group", [pattern], names)), **values)
    graph, variables, grads = Graph(), [], []
    if optimizer.step_variable is not None:
        graph.variable(0, optimizer.step_variable)
    for name, shape, own_dtype in weights:
        dtype = str(options.dtype or own_dtype)
        variables.append(graph.zeros(shape, dtype, name))
        make_input = graph.sparse_input if name in sparse else graph.input
        grads.append(make_input(shape, dtype, f"{name}.grad"))
    return graph, optimizer.make_multiple(variables, grads, graph)


def _weights(options: argparse.Namespace, default_shape: str | None) -> list[Weight]:
    shapes = options.shape or ([] if options.model or default_shape is None else [default_shape])
    found = [weight for spec in options.model for weight in model_weights(spec)]
    found += [parse_shape(s, f"w{k}" if len(shapes) > 1 else "w") for k, s in enumerate(shapes)]
    weights = [weight for weight in found if weight.dtype]
    if not weights:
        raise InputError("There are no weights: give --shape, or a --model that holds floats.")
    if others := [weight.name for weight in found if not weight.dtype]:
        more = f" and {len(others) - 1} more" * (len(others) > 1)
        print(f"symopt: left out what holds no floats: {others[0]!r:.80}{more}", file=sys.stderr)
    return weights


def _matching(option: str, patterns: list[str], names: list[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not found:
            raise InputError(
                f"{option} {pattern!r} names no weight. {near_matches(pattern, names)}"
            )
        matched.update(found)
    return matched
