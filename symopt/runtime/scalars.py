"""Runs a plan's calculations in Python. A value that all members share is computed once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from symopt.codegen.passes.hoisting import HOST_LEAVES, HostInstruction
from symopt.codegen.plan import Calculation
from symopt.graph.node import DType
from symopt.graph.operations import OPERATIONS
from symopt.graph.tensor import Array


class Calculator:
    """Three functions on an image. What only settings and presence decide is left to `settle`."""

    def __init__(self, calculations: Sequence[Calculation], image: Array) -> None:
        self._image = image
        # Straight-line Python takes half as long as a loop over the instructions.
        self._globals: dict[str, Any] = {"collapsed": _collapsed}
        self._names: dict[Hashable, str] = {}
        self._lines: dict[str, list[str]] = {"settle": [], "early": [], "late": []}
        for calculation in calculations:
            self._add(calculation)
        self.changes_every_step = bool(self._lines["early"])
        self.settle, self.early, self.late = map(self._define, self._lines.values())

    def _add(self, calculation: Calculation) -> None:
        batch, leaves = calculation.batch, iter(calculation.leaves_at.T)
        phases: list[str] = []
        values: list[str] = []
        for each in batch.instructions:
            varies = each.op in ("variable", "readback", "call")
            varies = varies or any(phases[arg] != "settle" for arg in each.args)
            phases.append("settle" if not varies else "late" if batch.late else "early")
            if each.op not in HOST_LEAVES:
                function = self._constant((each.op, each.dtype, id(each.attr)), _function(each))
                expression = f"{function}({', '.join(values[arg] for arg in each.args)})"
            elif (at := next(leaves)).min() == at.max():
                expression = self._elements(at[:1], each.dtype)
            else:
                expression = f"collapsed({self._elements(at, each.dtype)})"
            values.append(self._value(phases[-1], expression))
        results = (batch.results, calculation.results_at.T, calculation.result_dtypes)
        for index, at, dtype in zip(*results, strict=True):
            self._lines[phases[index]].append(f"{self._elements(at, dtype)} = {values[index]}")

    def _value(self, phase: str, expression: str) -> str:
        if (phase, expression) not in self._names:
            name = self._names[phase, expression] = f"v{len(self._names)}"
            self._lines[phase] += [f"global {name}"] * (phase == "settle")
            self._lines[phase].append(f"{name} = {expression}")
        return self._names[phase, expression]

    def _elements(self, at: Array, dtype: DType) -> str:
        index = selection((at // dtype.itemsize).tolist())
        array = self._constant(dtype.str, self._image.view(dtype))
        return f"{array}[{self._constant((dtype.itemsize, at.tobytes()), index)}]"

    def _constant(self, key: Hashable, value: object) -> str:
        name = self._names.setdefault(key, f"c{len(self._names)}")
        self._globals.setdefault(name, value)
        return name

    def _define(self, lines: list[str]) -> Callable[[], None]:
        if not lines:
            return lambda: None
        # Kept out of its own globals, a function is freed without the cycle collector.
        defined: dict[str, Callable[[], None]] = {}
        exec("\n ".join(["def phase():", *lines]), self._globals, defined)
        return np.errstate(all="ignore")(defined["phase"])


def selection(positions: Sequence[int]) -> int | slice | Array:
    """The fastest index for these positions."""
    if len(positions) == 1:
        return positions[0]
    span = range(positions[0], positions[-1] + 1, max(positions[1] - positions[0], 1))
    is_even = len(span) == len(positions) and list(span) == list(positions)
    return slice(span.start, span.stop, span.step) if is_even else np.array(positions)


def _collapsed(values: Array) -> Any:
    """One scalar if all are equal, or else a copy."""
    raw = values.tobytes()
    return values[0] if raw == raw[: values.itemsize] * len(values) else values.copy()


def _function(each: HostInstruction) -> Callable[..., Any]:
    if each.op == "cast":
        return each.dtype.type
    if each.op in ("call", "check"):
        assert callable(each.attr)
        return _python_call(each.attr, keep=each.op == "check")
    return OPERATIONS[each.op].python or OPERATIONS[each.op].numpy


def _python_call(function: Callable[[Any], Any], keep: bool) -> Callable[[Any], Any]:
    def one(argument: Any) -> Any:
        result = function(argument.item())
        return argument if keep else np.float64(result)

    def call(argument: Any) -> Any:
        if not isinstance(argument, np.ndarray):
            return one(argument)
        distinct, spread = np.unique(argument, return_inverse=True)
        return np.array(list(map(one, distinct)))[spread]

    return call
