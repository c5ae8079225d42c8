"""Values that users change between steps, and what a graph assumed about them."""

import itertools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

_revisions = itertools.count(1)


def now() -> int:
    """A number that is greater at each call."""
    return next(_revisions)


class Setting:
    """A mutable cell that `hyper` nodes read."""

    # Move when any setting is assigned, so an unchanged step need look at none of them.
    revision: ClassVar[int] = 0
    # Moves only when an assignment may have broken an `Assumption`.
    structure_revision: ClassVar[int] = 0

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        self.views: dict[Callable[[Any], object], None] = {}  # what graphs were built on
        self._reads: dict[int, int] = {}  # when each thread last called `read`

    def read(self) -> Any:
        """The value, for code that may build it into a graph as a constant."""
        self._reads[threading.get_ident()] = now()
        return self.value

    def was_read_since(self, moment: int) -> bool:
        """By this thread: one that only logs the value builds nothing."""
        return self._reads.get(threading.get_ident(), 0) > moment

    def assign(self, value: Any) -> None:
        previous = self.value
        if value == previous:
            return
        self.value = value
        for view in self.views:
            if view(previous) != view(value):
                Setting.structure_revision = now()
        Setting.revision = now()

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "value": self.value}  # no graph was built on a copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, views={}, _reads={})


class Cell(NamedTuple):
    """What a `hyper` node reads: a setting, or one position in it."""

    setting: Setting
    position: int | None = None


def whole(value: object) -> object:
    """The view of a graph that depends on the value itself."""
    return value


class Assumption(NamedTuple):
    """A graph is valid while `view(setting.value)` stays what it was when the graph was built."""

    setting: Setting
    view: Callable[[Any], object]
    built_with: Any

    def holds(self) -> bool:
        return self.view(self.setting.value) == self.view(self.built_with)
