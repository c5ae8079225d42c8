"""What a rule exposed in the last step. That of a GPU is read only when it is asked for."""

from collections.abc import Callable
from typing import Any, TypeAlias

Report: TypeAlias = dict[str, Any] | Callable[[], dict[str, Any]]


def read(report: Report) -> dict[str, Any]:
    return report() if callable(report) else report


def joined(reports: list[Report]) -> Report:
    """Of steps on different parameters."""

    def together() -> dict[str, Any]:
        whole: dict[str, Any] = {}
        for name, value in (item for report in reports for item in read(report).items()):
            if isinstance(value, dict):  # by weight
                whole.setdefault(name, {}).update(value)
            elif whole.get(name) is None:
                whole[name] = value
        return whole

    return together
