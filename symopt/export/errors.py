"""Why a step was not exported."""

from symopt.errors import SymoptError


class ExportError(SymoptError, ValueError):
    """The step cannot run without Python, or the folder holds files that are not an export's."""
