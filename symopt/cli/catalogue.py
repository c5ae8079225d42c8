"""`symopt list`: the optimizers, transforms and schedules that there are."""

import argparse
import dataclasses
import inspect
from typing import Any

from symopt import optimizers
from symopt.errors import SettingError, near_matches
from symopt.optimizers.component import Component
from symopt.optimizers.config import bare_name, subclasses
from symopt.optimizers.declarations import REQUIRED, Hyper, Option
from symopt.optimizers.schedules import Schedule

_SECTIONS: dict[str, type] = {
    "Optimizers": optimizers.Optimizer,
    "Gradient transforms, before the optimizer in a chain": optimizers.Transform,
    "Averages, after it": optimizers.WeightTransform,
    "Schedules, for any hyperparameter": Schedule,
}
# These are bases, or are made from Python objects.
_UNLISTED = (
    "Chain",
    "Constraint",
    "Optimizer",
    "Penalty",
    "Regularizer",
    "Rule",
    "Transform",
    "WeightTransform",
    "Wrapper",
)
_COMMON = [name for name in optimizers.Optimizer.declared if name != "lr"]


def catalogue() -> dict[str, type]:
    named = {name: getattr(optimizers, name) for name in sorted(optimizers.__all__, key=str.lower)}
    return {
        name: cls
        for name, cls in named.items()
        if isinstance(cls, type)
        and issubclass(cls, tuple(_SECTIONS.values()))
        and name not in _UNLISTED
    }


def find(name: str) -> type:
    known = catalogue() | {"Chain": optimizers.Chain}
    own = (cls for cls in subclasses(Component) if not cls.__module__.startswith("symopt."))
    for each, cls in [*known.items(), *reversed([(cls.__name__, cls) for cls in own])]:
        if bare_name(each) == bare_name(name):
            return cls
    raise SettingError(f"Nothing is named {name!r:.80}. {near_matches(name[:80], known)}")


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "list",
        help="list the optimizers, transforms and schedules",
        description="List everything that `explain` and `export` take by name, with its defaults.",
    )
    parser.add_argument("name", nargs="?", help="describe this one, with each setting's range")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.name is not None:
        cls = find(options.name)
        print(f"{cls.__name__}\n\n{inspect.cleandoc(cls.__doc__ or '')}\n")
        for name, default in _defaults(cls).items():
            shown = "required" if default is REQUIRED else f"default {default!r}"
            print(f"  {name}: {shown}{_allowed(getattr(cls, name, None))}")
        return 0
    for title, base in _SECTIONS.items():
        print(title)
        for name, cls in catalogue().items():
            if issubclass(cls, base):
                own = {key: value for key, value in _defaults(cls).items() if key not in _COMMON}
                print(f"  {name}({_listed(own)})")
        if base is optimizers.Optimizer:
            common = {name: value for name, value in _defaults(base).items() if name in _COMMON}
            print(f"  Each also takes {_listed(common)}.")
        print()
    print("`symopt list NAME` describes one, and `symopt explain NAME` shows its equations.")
    return 0


def _allowed(declaration: object) -> str:
    if isinstance(declaration, Hyper):
        return f", in {' and '.join(each.text for each in declaration.intervals)}"
    if isinstance(declaration, Option) and declaration.choices:
        return f", one of {', '.join(map(repr, declaration.choices))}"
    return ""


def _defaults(cls: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(cls):
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        return {k: REQUIRED if v is dataclasses.MISSING else v for k, v in defaults.items()}
    return {name: declaration.default for name, declaration in cls.declared.items()}


def _listed(defaults: dict[str, Any]) -> str:
    return ", ".join(k if v is REQUIRED else f"{k}={v!r}" for k, v in defaults.items())
