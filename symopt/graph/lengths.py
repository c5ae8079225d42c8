"""Shapes, in which the batch size may stand for a number that each step chooses."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True, repr=False)
class Batched:
    """`factor * batch**power`. It stands where an int does, but can only be multiplied."""

    factor: int
    power: int

    def __mul__(self, other: object) -> Any:
        if not isinstance(other, Batched | numbers.Integral):
            return NotImplemented
        factor, power = monomial(other)
        return _length(self.factor * factor, self.power + power)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + ["batch"] * self.power)


def _length(factor: int, power: int) -> Any:
    return Batched(factor, power) if factor and power else factor


BATCH: int = _length(1, 1)


def monomial(length: Any) -> tuple[int, int]:
    return (length.factor, length.power) if isinstance(length, Batched) else (int(length), 0)


def is_batched(*lengths: object) -> bool:
    return Batched in map(type, lengths)


def length_at(length: int, batch: int) -> int:
    factor, power = monomial(length)
    return int(factor * batch**power)


def shape_at(shape: Shape, batch: int) -> Shape:
    return tuple([length_at(length, batch) for length in shape]) if is_batched(*shape) else shape


def quotient(length: int, divisor: int) -> int | None:
    """`length / divisor`, if that is a whole number at every batch size."""
    (factor, power), (below, lower) = monomial(length), monomial(divisor)
    if not below or factor % below or (factor and power < lower):
        return None
    exact: int = _length(factor // below, power - lower)
    return exact


def broadcast_shapes(one: Shape, other: Shape) -> Shape | None:
    pairs = list(zip_longest(reversed(one), reversed(other), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in reversed(pairs))
