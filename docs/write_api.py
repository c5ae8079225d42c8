"""`python -m docs.write_api` writes the middle of api.md from the signatures and docstrings."""

import functools
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import symopt
import symopt.torch

PAGE = Path(__file__).with_name("api.md")
START, END = "<!-- reference -->", "<!-- /reference -->"

# In the page's order: a title, the modules whose names it takes, and an introduction.
# A name goes to the section with the longest match.
SECTIONS = [
    ("Your own arrays", ["binding"], "See [NumPy](numpy.md) and [many workers](distributed.md)."),
    (
        "PyTorch",
        ["torch"],
        "These are in `symopt.torch`; see [PyTorch](torch.md). The classes have every method of "
        "`torch.optim.Optimizer`. The drop-in classes also share `step`, `load_state_dict` and "
        "`report` with `symopt.torch.Optimizer`.",
    ),
    (
        "Optimizers",
        ["optimizers"],
        "Every rule and chain is an `Optimizer`. Its hyperparameters are attributes, which you may "
        "assign between steps. [Recipes](recipes.md) covers chains, groups and configs.",
    ),
    (
        "Rules",
        ["optimizers.rules"],
        "[Optimizers](optimizers.md) has their equations. `...` stands for the keywords that "
        "every `Optimizer` takes.",
    ),
    (
        "Transforms and averages",
        ["optimizers.transforms"],
        "These are stages for `chain`; see [recipes](recipes.md).",
    ),
    (
        "Schedules",
        ["optimizers.schedules"],
        "Pass one as the value of a hyperparameter. Call it with a step to see its value there.",
    ),
    (
        "Writing a rule",
        [f"optimizers.{name}" for name in ("declarations", "rule", "stages", "symbols", "wrapper")],
        "[Custom rules](custom-rules.md) has worked examples.",
    ),
    (
        "Graphs",
        ["graph.graph", "graph.node", "graph.outer", "graph.sparse"],
        "Tensors are float32, float64, bfloat16, float16 or bool. An integer scalar variable is a "
        "counter, and an integer input holds indices. See the [tutorial](tutorial.md).",
    ),
    (
        "Operations",
        ["graph", "symbolic"],
        "These take nodes and return nodes. They follow NumPy in broadcasting and in the treatment "
        "of NaN. See [training](training.md) and [matrix rules](matrix-rules.md).",
    ),
    (
        "Compiling and running",
        ["codegen", "program", "runtime", "symbolic.equations"],
        "See [devices](devices.md), [costs](cost.md) and [export](export.md).",
    ),
    ("Errors", ["errors"], "Each is a `SymoptError`, and means that the call changed nothing."),
]

# Classes whose instances come from other calls.
RETURNED = {"Equations", "Executable", "Group", "Node", "Program", "Stepper"}

# Members without an underscore that are there for symopt's other modules, by defining class.
INTERNAL = {
    "Averaging": "offer_average",
    "Component": "declaration get own_values parsed",
    "Declaration": "parse",
    "Executable": "run run_at runner",
    "Graph": "assume check_assumptions distribute hyper undo update_implied",
    "Group": "declared parsed values",
    "Grouped": "rules",
    "LoweredStep": "functions",
    "Node": "assignment axes cell contraction function reduction rounded_to routine tensor window",
    "Optimizer": "prepare_config restore substitute",
    "Runtime": "restore substitute",
    "Schedule": "at",
    "States": "store_as",
    "Stepper": "restore substitute",
    "Target": "chunk dynamic_chunks lanes on_cpu tile_rows",
    "Variables": "write_initial",
}


def public() -> dict[str, Any]:
    names = [name for name in vars(symopt) if not name.startswith("_")]
    found = {name: getattr(symopt, name) for name in names}
    found |= {f"symopt.torch.{name}": getattr(symopt.torch, name) for name in symopt.torch.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def members(cls: type) -> dict[str, Any]:
    """Its methods and properties, without those that the page describes under another class."""
    described = [base for base in cls.__mro__[1:] if base in public().values()]
    if issubclass(cls, torch.optim.Optimizer) and cls is not symopt.torch.Optimizer:
        described.append(symopt.torch.Optimizer)
    hidden = {name for base in cls.__mro__ for name in INTERNAL.get(base.__name__, "").split()}
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("symopt."):
            continue
        for name, member in vars(base).items():
            if name[0] == "_" or name in hidden or any(hasattr(each, name) for each in described):
                continue
            if not (inspect.isfunction(member) or _is_property(member)):
                continue
            if name not in found or not found[name].__doc__:  # an override may have none
                found[name] = member
    inherited = vars(torch.optim.Optimizer) if issubclass(cls, torch.optim.Optimizer) else {}
    return {name: each for name, each in found.items() if each.__doc__ or name not in inherited}


def undocumented() -> list[str]:
    everything = public()
    for name, value in public().items():
        if inspect.isclass(value):
            everything |= {f"{name}.{key}": member for key, member in members(value).items()}
    return [name for name, value in everything.items() if not value.__doc__]


def page() -> str:
    """api.md as it should be."""
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    blocks = []
    for section in SECTIONS:
        title, _, introduction = section
        blocks += [f"## {title}", textwrap.fill(introduction, 100, break_on_hyphens=False)]
        entries = [each for each in public().items() if _section_of(each[1]) is section]
        entries.sort(key=lambda each: (not inspect.isclass(each[1]), each[0].lower()))
        blocks += [block for name, value in entries for block in _entry(name, value)]
    return "\n\n".join([before + START, *blocks, END + rest.split(END)[1]])


def _section_of(value: Any) -> tuple[str, list[str], str]:
    matches = {
        prefix: section
        for section in SECTIONS
        for prefix in section[1]
        if f"{value.__module__}.".startswith(f"symopt.{prefix}.")
    }
    return matches[max(matches, key=len)]


def _entry(name: str, value: Any) -> Iterator[str]:
    is_class = inspect.isclass(value)
    is_called = not (name in RETURNED or (is_class and issubclass(value, Exception)))
    yield _item(name + (_parameters(value) if is_called else ""), value)
    for key, member in members(value).items() if is_class else ():
        parameters = "" if _is_property(member) else _parameters(member)
        yield textwrap.indent(_item(f".{key}{parameters}", member), "  ")


def _item(signature: str, value: Any) -> str:
    return f"- **`{signature}`**\n\n" + textwrap.indent(inspect.cleandoc(value.__doc__ or ""), "  ")


def _parameters(function: Any) -> str:
    """Names and defaults, with `...` for the keywords that a rule has from `Optimizer`."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    own = parameters
    if inspect.isclass(function) and symopt.Optimizer in function.__mro__[1:]:
        common = list(inspect.signature(symopt.Optimizer).parameters.values())[1:]
        own = [each for each in parameters if each not in common]
    text = str(inspect.Signature(own))
    return text if own == parameters else f"{text[:-1]}, ...)"


def _is_property(member: Any) -> bool:
    return isinstance(member, property | functools.cached_property)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    for missing in undocumented():
        print(f"{missing} needs a docstring, or an entry in INTERNAL if users should not call it.")
