"""A test that thousands of objects are still the same ones, cheap enough for every step."""

from collections.abc import Iterable
from operator import is_
from typing import Any

from symopt.runtime.addresses import ArrayLayouts


class Identities:
    def __init__(self, objects: Iterable[object]) -> None:
        self._objects = tuple(objects)

    def are(self, objects: Iterable[object]) -> bool:
        given = tuple(objects)
        return len(given) == len(self._objects) and all(map(is_, given, self._objects))


class WriteableArrays(Identities):
    def __init__(self, arrays: Iterable[Any]) -> None:
        super().__init__(arrays)
        self._layouts = ArrayLayouts(self._objects)

    def are(self, objects: Iterable[object]) -> bool:
        given, layouts = list(objects), self._layouts
        return super().are(given) and layouts.addresses(given) == layouts.first_addresses
