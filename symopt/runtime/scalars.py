"""Runs a program's host arithmetic. A value that all members share is computed once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symopt.codegen.passes.hoisting import HOST_LEAVES, HostBatch, HostInstruction
from symopt.graph.node import Node, Tensor, constant_value
from symopt.graph.operations import OPERATIONS
from symopt.graph.tensor import Array
from symopt.runtime.store import Store

Compute = Callable[[], Any]


class Sources(NamedTuple):
    """Where the leaves of host expressions get their values."""

    store: Store
    present: Array  # one boolean for each input
    positions: Mapping[Tensor, int]  # there, by the input's `Tensor`
    batch_size: Array
    readback: Callable[[Node], Any]


class BatchRunner:
    """Settled values follow settings and which inputs are given; moving ones change each step."""

    def __init__(self, batch: HostBatch, sources: Sources) -> None:
        self.batch = batch
        self.values: list[Any] = [None] * len(batch.instructions)
        self.moves: list[bool] = []
        # Straight-line Python takes half as long as a loop over the instructions.
        names: dict[str, Any] = {"v": self.values}
        lines = {False: ["def settle():", " pass"], True: ["def move():", " pass"]}
        leaves = zip(*batch.leaves, strict=True)
        for index, each in enumerate(batch.instructions):
            is_leaf = each.op in HOST_LEAVES
            names[f"f{index}"] = _leaf(each, next(leaves), sources) if is_leaf else _function(each)
            moves = each.op in ("variable", "readback", "call")
            self.moves.append(moves or any(self.moves[arg] for arg in each.args))
            arguments = ", ".join(f"v[{arg}]" for arg in each.args)
            lines[self.moves[index]].append(f" v[{index}] = f{index}({arguments})")
        exec("\n".join(lines[False] + lines[True]), names)
        self.settle: Callable[[], None] = names["settle"]
        self.move: Callable[[], None] = names["move"]


def selection(positions: Sequence[int]) -> slice | Array:
    """An index for these positions; a slice is faster where one will do."""
    span = range(positions[0], positions[0] + len(positions))
    return slice(span.start, span.stop) if list(positions) == list(span) else np.array(positions)


def _collapsed(values: Array) -> Any:
    """One scalar if all are equal, or else a copy."""
    raw = values.tobytes()
    return values[0] if raw == raw[: values.itemsize] * len(values) else values.copy()


def _leaf(each: HostInstruction, nodes: Sequence[Node], sources: Sources) -> Compute:
    dtype = each.dtype
    if each.op == "const":
        constants = _collapsed(np.array([constant_value(node) for node in nodes], dtype))
        return lambda: constants
    if each.op == "batch":
        return lambda: sources.batch_size[()]
    if each.op == "present":
        given = selection([sources.positions[node.tensor] for node in nodes])
        return lambda: _collapsed(sources.present[given])
    if each.op == "variable":
        scalars, slots = sources.store.scalars, selection([sources.store.slots[n] for n in nodes])
        if len(nodes) == 1:
            slot = sources.store.slots[nodes[0]]
            return lambda: scalars[dtype][slot]
        return lambda: _collapsed(scalars[dtype][slots])
    distinct = {node: k for k, node in enumerate(dict.fromkeys(nodes))}
    spread = np.array([distinct[node] for node in nodes])
    read: Callable[[], list[Any]]
    if each.op == "hyper":
        cells = [node.cell for node in distinct]
        read = lambda: [s.value if k is None else s.value[k] for s, k in cells]  # noqa: E731
    else:
        read = lambda: list(map(sources.readback, distinct))  # noqa: E731
    if len(distinct) == 1:
        return lambda: dtype.type(read()[0])
    return lambda: _collapsed(np.array(read(), dtype)[spread])


def _function(each: HostInstruction) -> Callable[..., Any]:
    if each.op == "cast":
        return each.dtype.type
    if each.op in ("call", "check"):
        return _python_call(each.attr, keep=each.op == "check")  # type: ignore[arg-type]
    return OPERATIONS[each.op].python or OPERATIONS[each.op].numpy


def _python_call(function: Callable[[Any], Any], keep: bool) -> Callable[[Any], Any]:
    def call(argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            distinct, spread = np.unique(argument, return_inverse=True)
            return np.array([call(value) for value in distinct])[spread]
        result = function(argument.item())
        return argument if keep else np.float64(result)

    return call
