"""A test that thousands of objects are still the same ones, cheap enough for every step."""

import ctypes
from collections.abc import Iterable

_WORD = ctypes.sizeof(ctypes.c_void_p)


class Identities:
    """It keeps the objects alive, so that no other can come to have the address of one."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._objects = tuple(objects)
        self._addresses = _addresses(self._objects)

    def are(self, objects: Iterable[object]) -> bool:
        return _addresses(tuple(objects)) == self._addresses


def _addresses(objects: tuple[object, ...]) -> bytes:
    # `==` on lists would compare the elements of arrays, and `is` in a loop is ten times slower.
    return ctypes.string_at(id(objects) + tuple.__basicsize__, _WORD * len(objects))
