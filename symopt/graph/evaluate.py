"""The NumPy evaluator: the meaning of a graph, and the reference for every kernel."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from symopt.graph.codecs import uniform
from symopt.graph.coding import decode, encode, noise, stream_of
from symopt.graph.lengths import length_at, shape_at
from symopt.graph.library import run_routine
from symopt.graph.node import TRANSPARENT, Node, Tensor, constant_value
from symopt.graph.operations import IDENTITIES, OPERATIONS
from symopt.graph.outer import Outer, evaluate_gram, formed
from symopt.graph.ranks import exchange
from symopt.graph.sparse import SparseRows, densified, row_mask, without_repeats
from symopt.graph.step import Step
from symopt.graph.tensor import Array


def evaluate(
    step: Step, read: Callable[[Node], Array], feeds: Mapping[Node, Any]
) -> tuple[dict[Node, Array], list[Array | None]]:
    """The stored form of each updated variable, and the outputs. Nothing is written."""
    rounds = {
        node: without_repeats(rows)
        for node, rows in feeds.items()
        if rows is not None and node.tensor.duplicates == "sequential"
    }
    feeds = {**feeds, **{node: each[0] for node, each in rounds.items()}}
    updated, outputs = _evaluate_once(step, read, feeds)
    for node, each in rounds.items():
        mask = node.conditions[1]
        repeated = [
            var for var, new in step.assignments.items() if mask in new.assignment.conditions
        ]
        for rows in each[1:]:
            again, _ = _evaluate_once(
                step,
                lambda var, repeated=repeated: updated[var] if var in repeated else read(var),  # type: ignore[misc]
                {**feeds, node: rows},
            )
            updated.update({variable: again[variable] for variable in repeated})
    return updated, outputs


def _evaluate_once(
    step: Step, read: Callable[[Node], Array], feeds: Mapping[Node, Any]
) -> tuple[dict[Node, Array], list[Array | None]]:
    given = {node.tensor: fed for node, fed in feeds.items() if fed is not None}
    wanted = {*step.assignments.values(), *step.outputs}
    values: dict[Node, Any] = {}
    batch = step.batch_size([feeds.get(node) for node in step.inputs])
    with np.errstate(all="ignore"):
        for node, finished in _with_last_uses(step.nodes):
            if node.op == "variable":
                value: Any = decode(node, read(node))
            elif node.op in ("input", "indexed_rows"):
                value = given.get(node.tensor, 0)
                if node.op == "indexed_rows" and node.tensor in given:
                    value = row_mask(getattr(value, "indices", value), node)
                elif isinstance(value, SparseRows):
                    value = densified(value, node)
                elif isinstance(value, Outer):
                    value = formed(value)
            elif node.op == "gram":
                value = _gram(node, given, values)
            elif node.op == "batch":
                value = batch
            elif node.op == "present":
                value = node.tensor in given
            else:
                value = _compute(node, [values[arg] for arg in node.args], batch)
            shape = shape_at(node.shape, batch)
            values[node] = np.broadcast_to(np.asarray(value, node.dtype), shape)
            for arg in finished - wanted:
                del values[arg]
    updated = {v: _stored(v, new, values[new], read) for v, new in step.assignments.items()}
    outputs = [
        values[node].copy() if needed_inputs(node) <= given.keys() else None
        for node in step.outputs
    ]
    return updated, outputs


def _gram(node: Node, given: Mapping[Tensor, Any], values: Mapping[Node, Array]) -> Any:
    if node.args[1:]:
        return evaluate_gram(node, *(values[factor] for factor in node.args[1:]))
    outer = given.get(node.args[0].tensor)
    return 0 if outer is None else evaluate_gram(node, outer.left, outer.right)


def _stored(variable: Node, assign: Node, value: Array, read: Callable[[Node], Array]) -> Array:
    random = None
    if assign.args[1].op == "keyed":
        _, salt, draws = assign.args[1].args
        key = (int(constant_value(salt)), int(read(draws)), stream_of(variable))
        random = noise(*key, variable.shape)
    return np.array(encode(variable, value, random))


def needed_inputs(node: Node) -> set[Tensor]:
    """The `Tensor` of each input without which `node` has no value."""
    return {condition.tensor for condition in node.conditions if condition.op == "present"}


def setting_value(node: Node) -> float:
    setting, position = node.cell
    return float(setting.value if position is None else setting.value[position])


def _with_last_uses(nodes: list[Node]) -> Iterator[tuple[Node, set[Node]]]:
    last_user = {arg: node for node in nodes for arg in node.args}
    for node in nodes:
        yield node, {arg for arg in node.args if last_user[arg] is node}


def _compute(node: Node, args: list[Any], batch: int) -> Any:
    match node.op:
        case "const" | "size":
            return constant_value(node)
        case "hyper":
            return setting_value(node)
        case op if op == "cast" or op in TRANSPARENT:
            return args[0]
        case "narrowed":
            return args[0].astype(node.rounded_to)
        case "reshape":
            return args[0].reshape(shape_at(node.shape, batch))
        case "transpose":
            return args[0].transpose(node.axes)
        case "window":
            return _window(node, args[0], batch)
        case "library":
            return run_routine(node.routine, args)[node.routine.result]
        case "random":
            shape = shape_at(node.shape, batch)
            return uniform(args[0], args[1], np.arange(math.prod(shape))).reshape(shape)
        case "product":
            return _product(node, args, batch)
        case "lookup":
            return args[0][args[1]]
        case "scatter":
            return densified(SparseRows(args[1], args[0]), node)
        case "one_hot":
            return args[0][..., None] == np.arange(node.shape[-1])
        case "exchange":
            return exchange([node], args)[0]
        case "call":
            return node.function(args[0].item())
        case "check":
            node.function(args[0].item())
            return args[0]
        case "assign":
            return np.where(*args)
        case "total":
            return _reduce(node.reduction.op, np.array(args))
        case "reduce":
            op = node.reduction.op
            return _reduce(op, np.where(args[1], args[0], IDENTITIES[op]))
        case "row_reduce":
            op, first = node.reduction.op, node.reduction.first_axis
            return _reduce(op, args[0], axis=tuple(range(first, node.ndim)), keepdims=True)
    return OPERATIONS[node.op].numpy(*args)


def _window(node: Node, x: Array, batch: int) -> Array:
    axis, start = node.window
    positions = np.arange(start, start + node.shape[axis])
    inside = (positions >= 0) & (positions < x.shape[axis])
    result = np.full(shape_at(node.shape, batch), -0.0, node.dtype)
    result[(slice(None),) * axis + (inside,)] = x.take(positions[inside], axis)
    return result


def _product(node: Node, factors: list[Array], batch: int) -> Array:
    how, shape = node.contraction, shape_at(node.shape, batch)
    (rows, columns), depth = how.rows_and_columns(shape), length_at(how.depth, batch)
    left = factors[0] if len(factors) == 2 else np.ones(depth, node.dtype)
    left = left.reshape(depth, rows).T if how.left_transposed else left.reshape(rows, depth)
    right = factors[-1] * factors[-1] if how.squared else factors[-1]
    right = (
        right.reshape(columns, depth).T if how.right_transposed else right.reshape(depth, columns)
    )
    return np.reshape(left @ right, shape)


def _reduce(op: str, values: Array, axis: Any = None, keepdims: bool = False) -> Any:
    ufunc: Any = OPERATIONS[op].numpy
    return ufunc.reduce(values, axis=axis, keepdims=keepdims, initial=IDENTITIES[op])
