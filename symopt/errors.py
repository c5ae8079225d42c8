"""Every error that symopt raises on purpose."""

import difflib
from collections.abc import Iterable


class SymoptError(Exception):
    """Base class: the call was refused and changed nothing."""


class GraphError(SymoptError, ValueError):
    """A graph is being built or compiled wrongly."""


class SettingError(SymoptError, ValueError, AttributeError):
    """A hyperparameter or option is unknown or out of range."""


class StructureError(SymoptError, RuntimeError):
    """A setting changed in a way that the compiled step cannot follow."""


class InputError(SymoptError, ValueError):
    """An array does not fit the tensor it was given for."""


class CheckpointError(InputError):
    """A file is no checkpoint, is damaged, or does not fit what it is being loaded into."""


class WorkerError(SymoptError, RuntimeError):
    """A step was not taken, because another worker failed or did not arrive."""


class DeviceError(SymoptError, RuntimeError):
    """No usable device, or the device cannot do what was asked."""


class ExportError(SymoptError, ValueError):
    """The step cannot run without Python, or the folder holds files that are not an export's."""


class CompilerBug(RuntimeError):
    """symopt broke one of its own invariants. Please report it."""


def near_matches(word: object, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name" in a message."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=3)
    if close:
        return f"Did you mean {' or '.join(repr(by_lower[name]) for name in close)}?"
    names = list(by_lower.values())
    return f"Known: {', '.join(names[:40]) or 'none'}{', ...' if len(names) > 40 else '.'}"
