"""A value as it was stored, on its way to a variable that may be stored differently."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symopt.errors import InputError
from symopt.graph.codecs import TAPERS
from symopt.graph.coding import (
    EIGHT_BIT,
    EIGHT_BIT_VERSION,
    decode,
    encode,
    from_version_1,
    is_blocked,
    stored_shape,
)
from symopt.graph.node import FLOAT32, Node
from symopt.graph.tensor import Array

_KINDS = {f"8bit/{version}/{kind}": kind for version in (1, 2) for kind in TAPERS}


class Stored(NamedTuple):
    array: Array
    coding: str | None = None  # for 8-bit state: the version and kind of its codes

    def check(self, variable: Node) -> None:
        """Raise unless this can be the value of `variable`."""
        if self.coding is not None and self.coding not in _KINDS:
            raise InputError(
                f"{variable.name!r} has the coding {self.coding!r}, but this version of symopt "
                f"reads only {', '.join(_KINDS)}."
            )
        if (self.array.dtype == EIGHT_BIT) != (self.coding is not None):
            raise InputError(
                f"{variable.name!r} has dtype {self.array.dtype} and the coding {self.coding!r}; "
                "8-bit state is uint8 and names its coding."
            )
        shape = variable.shape if self.coding is None else stored_shape(self._as_saved(variable))
        if self.array.shape != shape:
            raise InputError(f"{variable.name!r} needs shape {shape}, but has {self.array.shape}.")

    def fits(self, variable: Node) -> bool:
        return self.array.dtype == variable.tensor.storage and self.coding == coding_of(variable)

    def converted(self, variable: Node) -> Array:
        """The stored form that `variable` has."""
        self.check(variable)
        if not variable.size:
            return np.zeros(stored_shape(variable), variable.tensor.storage)
        current = self._current(variable)
        return current.array if current.fits(variable) else encode(variable, self.decoded(variable))

    def decoded(self, variable: Node) -> Array:
        if not variable.size:
            return np.zeros(variable.shape, variable.dtype)
        return np.asarray(decode(self._as_saved(variable), self._current(variable).array))

    def _current(self, variable: Node) -> "Stored":
        if self.coding == current_coding(self.coding):
            return self
        upgraded = from_version_1(self._as_saved(variable), self.array)
        return Stored(upgraded, current_coding(self.coding))

    def _as_saved(self, variable: Node) -> Node:
        if self.coding is None:
            return replace(variable, attr=replace(variable.tensor, storage=FLOAT32))
        tensor = replace(variable.tensor, storage=EIGHT_BIT, kind=_KINDS[self.coding])
        return replace(variable, attr=tensor)


def current_coding(coding: str | None) -> str | None:
    """What a coding that this or an earlier version wrote is converted to."""
    return f"8bit/{EIGHT_BIT_VERSION}/{_KINDS[coding]}" if coding in _KINDS else coding


def coding_of(variable: Node) -> str | None:
    return f"8bit/{EIGHT_BIT_VERSION}/{variable.tensor.kind}" if is_blocked(variable) else None
