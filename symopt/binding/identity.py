"""A test that thousands of objects are still the same ones, cheap enough for every step."""

from collections.abc import Iterable

from symopt.runtime.addresses import identities


class Identities:
    """It keeps the objects alive, so that no other can come to have the address of one."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._objects = tuple(objects)
        self._addresses = identities(self._objects)

    def are(self, objects: Iterable[object]) -> bool:
        # `==` on lists would compare the elements of arrays, and `is` in a loop is much slower.
        return identities(tuple(objects)) == self._addresses
