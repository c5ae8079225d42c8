"""The sympy symbols with which users write rules and penalties: their roles, and checks."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from symopt.errors import SettingError
from symopt.graph.state import Kind, Per
from symopt.optimizers.declarations import NON_NEGATIVE, POSITIVE, Hyper
from symopt.optimizers.schedules import is_sympy


@dataclass(frozen=True)
class State:
    """State of a `Rule`. `initial` is a number or an expression; see `Graph.state` for the rest.

    With no `kind`, a running mean is "signed" or "square", and anything else "exact". State
    that starts from an expression is always "exact".
    """

    initial: Any = 0.0
    per: Per = "element"
    kind: Kind | None = None

    def __post_init__(self) -> None:
        for name, choices in (("per", get_args(Per)), ("kind", (*get_args(Kind), None))):
            if getattr(self, name) not in choices:
                raise SettingError(f"{name} is one of {choices}, not {getattr(self, name)!r}.")


def require_symbol(label: str, symbol: Any) -> None:
    if not (is_sympy(symbol) and symbol.is_Symbol):
        raise SettingError(f"{label} must be a sympy symbol, but is {symbol!r}.")


def require_plain_symbol(label: str, symbol: Any) -> None:
    require_symbol(label, symbol)
    if (symbol.is_positive, symbol.is_negative, symbol.is_zero, symbol.is_integer) != (None,) * 4:
        raise SettingError(
            f"{label}, {symbol}, must assume nothing beyond real=True: sympy deletes Abs, sign "
            "and guards against zero that an assumption makes needless."
        )


def declare_symbols(hyper: Mapping[Any, Any], taken: Container[str]) -> dict[str, Hyper]:
    """A declaration for each symbol, whose range is what sympy was told to assume."""
    declared: dict[str, Hyper] = {}
    for symbol in hyper:
        require_symbol("Each key of `hyper`", symbol)
        if symbol.name in declared or symbol.name in taken:
            raise SettingError(f"The name {symbol.name!r} is already that of another setting.")
        within = POSITIVE if symbol.is_positive else NON_NEGATIVE if symbol.is_nonnegative else None
        declared[symbol.name] = Hyper(within=within)
    return declared
