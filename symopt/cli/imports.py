"""The user's own rules, which only the command line can name: a config never imports anything."""

import importlib
import os
import runpy
import sys
from typing import Any

from symopt.errors import SettingError, near_matches

_loaded: list[object] = []  # configs find a class by name only while something holds it


def import_module(name: str) -> dict[str, Any]:
    """The globals of a .py file, or of a module, which may be in the working folder."""
    is_file = name.lower().endswith(".py")
    folder = os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd()
    sys.path.insert(0, folder)
    try:
        _loaded.append(
            found := runpy.run_path(name) if is_file else vars(importlib.import_module(name))
        )
    except Exception as error:  # the user's code may raise anything
        raise SettingError(
            f"Cannot import {name!r:.200}: {type(error).__name__}: {error}"
        ) from None
    finally:
        sys.path.remove(folder)
    return found


def imported(module: str, name: str) -> Any:
    found = import_module(module)
    if name not in found:
        raise SettingError(f"{module!r:.200} has no {name!r:.80}. {near_matches(name, found)}")
    return found[name]
