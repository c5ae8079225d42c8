"""A sparse gradient's keys in memory: a count, a shift, then (row << shift | position) in order."""

from typing import NamedTuple

from symopt.codegen.ir.values import TRUE, Buffer, Value, load, minimum, variable, where
from symopt.graph.node import INT64

HEADER = 2
SEARCH = "first_key_from"


class Keys(NamedTuple):
    buffer: Buffer
    length: Value
    shift: Value

    @staticmethod
    def of(buffer: Buffer) -> "Keys":
        return Keys(buffer, variable(f"{buffer.name}_count"), variable(f"{buffer.name}_shift"))

    def row(self, key: Value, predicate: Value = TRUE) -> Value:
        return load(self.buffer, key + HEADER, predicate) >> self.shift

    def packed(self, key: Value) -> Value:
        return load(self.buffer, key + HEADER)

    def is_read(self, value: Value) -> bool:
        """Whether `value` is a load of one of these keys."""
        return value.op == "load" and value.access.buffer == self.buffer

    def position(self, key: Value) -> Value:
        packed = self.packed(key)
        return packed - (packed >> self.shift << self.shift)

    def first_from(self, low: Value, row: Value) -> Value:
        """The first key, from `low` on, whose row is not below `row`."""
        arguments = (self.length, self.shift, low, row)
        return Value("call", arguments, INT64, low.axes | row.axes, (SEARCH, self.buffer))

    def start_of_run(self, key: Value) -> Value:
        """The first key, from this one on, that names another row than the key before it."""
        key = minimum(key, self.length)
        follows = key > 0
        return self.first_from(key, where(follows, self.row(key - 1, follows) + 1, 0))
