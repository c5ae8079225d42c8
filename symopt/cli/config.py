"""An optimizer from the command line, or from a TOML or JSON file."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from symopt.cli.imports import imported
from symopt.cli.values import construct, parse_value, plain_name
from symopt.errors import SettingError
from symopt.optimizers import Optimizer, create

_MOST_BYTES = 16 << 20
_OWN = re.compile(r"([^()]+):(\w+)(\(.*\))?", re.DOTALL)  # module:Class, perhaps with arguments
# What these hold is kept as it is written: names, and equations.
_VERBATIM = ("type", "schedule", "weights", "step_variable", "counter", "sympy", "python")


def read_optimizer(spec: str, settings: dict[str, Any]) -> Optimizer:
    """`settings` take precedence over a file's or a call's."""
    if Path(spec).suffix.lower() in (".toml", ".json"):
        made = _from_file(Path(spec), settings)
    elif own := _OWN.fullmatch(spec.strip()):
        made = _from_module(own[1], own[2], own[3], settings)
    elif "(" in spec:
        made = parse_value(spec)
        if isinstance(made, Optimizer):
            made.set(**_plain_keys(settings))
    elif Path(spec).suffix or "/" in spec:
        raise SettingError(
            f"{spec!r:.200} is no optimizer's name: a config ends in .toml or .json."
        )
    else:
        made = construct(spec, **_plain_keys(settings))
    if not isinstance(made, Optimizer):
        raise SettingError(
            f"{spec!r:.200} is not an optimizer. Write one like AdamW, 'AdamW(lr=1e-3)' or "
            "'chain(ClipByGlobalNorm(1.0), AdamW())'."
        )
    return made


def _from_module(module: str, name: str, call: str | None, settings: dict[str, Any]) -> Any:
    found = imported(module, name)
    if isinstance(found, type) and issubclass(found, Optimizer):
        if call is None:
            return construct(found, **_spelled_as(found, settings))
        found = parse_value(name + call, {name: found})
    elif call is not None:
        return None
    if isinstance(found, Optimizer):
        found.set(**_spelled_as(found, settings))
    return found


def _spelled_as(rule: Optimizer | type[Optimizer], settings: dict[str, Any]) -> dict[str, Any]:
    return {k if k in rule.declared else plain_name(k): v for k, v in settings.items()}


def _from_file(path: Path, settings: dict[str, Any]) -> Any:
    try:
        config = _load(path)
        if not _defines_equations(config):  # whose symbols are as their author spelled them
            config, settings = _normalized(config), _plain_keys(settings)
        if isinstance(config, dict) and isinstance(config.get("optimizer"), dict):
            for key in config.keys() - {"optimizer"}:
                raise SettingError(f"{key!r} stands beside 'optimizer', where it has no effect.")
            config = config["optimizer"]
        if isinstance(config, dict) and "stages" in config:
            config.setdefault("type", "Chain")
        if not isinstance(config, dict) or "type" not in config:
            raise SettingError('A config is a table with a type, such as type = "AdamW".')
        return create(config, **settings)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SettingError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8.") from None
    except RecursionError:
        raise SettingError(f"{path} is nested too deeply.") from None
    except (ValueError, OverflowError) as error:
        raise SettingError(f"{path}: {error}") from None


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise SettingError(f"A config has at most {_MOST_BYTES:,} bytes.")
    try:
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_without_repeats)
        return tomllib.loads(text := data.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise _invalid(
            "JSON (which has no comments or trailing commas)", error, error.doc
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise _invalid("TOML", error, text) from None


def _invalid(language: str, error: ValueError, text: str) -> SettingError:
    numbers = re.findall(r"line (\d+)", str(error))
    line = text.split("\n")[int(numbers[-1]) - 1 if numbers else -1].strip(" \r")
    return SettingError(f"This is not valid {language}. {error}: {line!r:.80}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SettingError(f"{key!r:.80} is given twice.")
    return dict(pairs)


def _normalized(data: Any) -> Any:
    """Keys in any letter case, and values in quotes, mean what they would without."""
    if isinstance(data, list):
        return list(map(_normalized, data))
    if not isinstance(data, dict):
        return parse_value(data) if isinstance(data, str) else data
    return {k: v if k in _VERBATIM else _normalized(v) for k, v in _plain_keys(data).items()}


def _plain_keys(data: dict[str, Any]) -> dict[str, Any]:
    return _without_repeats([(plain_name(key), value) for key, value in data.items()])


def _defines_equations(data: Any) -> bool:
    if isinstance(data, dict):
        return "definition" in data or _defines_equations(list(data.values()))
    return isinstance(data, list) and any(map(_defines_equations, data))
