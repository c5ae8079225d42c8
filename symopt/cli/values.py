"""Settings as people type them: 1e-3, true, 0.9,0.99, 8bit or CosineDecay(1e-3, 1000)."""

import ast
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from symopt.cli.catalogue import find
from symopt.errors import SettingError

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_LONGEST = 10_000


def plain_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def parse_settings(arguments: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or not name.strip() or name.startswith("-"):
            raise SettingError(
                f"{argument!r:.80} is not an option of this command, nor a setting such as lr=1e-3."
            )
        if plain_name(name) in map(plain_name, settings):
            raise SettingError(f"{name!r} is given twice.")
        settings[name.strip()] = parse_value(text)
    return settings


def parse_value(text: str, own: Mapping[str, type] | None = None) -> Any:
    """Nothing is evaluated: a call can only name a schedule, a transform or an optimizer.

    Other text stays text, for the setting that gets it to accept or to refuse. `own` has the
    user's classes by name, for the outermost call.
    """
    text = text.strip()
    if len(text) > _LONGEST:
        raise SettingError(f"A value has {len(text):,} characters; the limit is {_LONGEST:,}.")
    if "\0" in text:  # Python 3.11 raises no SyntaxError for it
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(text, mode="eval").body, own or {})
    except (SyntaxError, UnicodeError, RecursionError, MemoryError):
        return text


def _value(node: ast.expr, own: Mapping[str, type] = MappingProxyType({})) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if type(number := _value(operand)) in (int, float):
                return -number if isinstance(sign, ast.USub) else number
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_value, items))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name("so" | "symopt"), name)):
            keywords = {plain_name(each.arg or "**"): _value(each.value) for each in node.keywords}
            if len(keywords) < len(node.keywords):
                raise SettingError(f"{name} is given one setting twice.")
            return construct(own.get(name, name), *map(_value, node.args), **keywords)
    raise SyntaxError


def construct(name: str | type, /, *args: Any, **keywords: Any) -> Any:
    cls = find(name) if isinstance(name, str) else name
    try:
        return cls(*args, **keywords)
    except (TypeError, OverflowError) as error:
        raise SettingError(f"Cannot make {cls.__name__}: {error}") from None
