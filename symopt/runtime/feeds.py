"""Checks on the arrays that users hand over. They all run before a step writes anything."""

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from symopt.errors import InputError, near_matches
from symopt.graph.coding import is_blocked
from symopt.graph.lengths import shape_at
from symopt.graph.node import INT64, Node, Shape
from symopt.graph.outer import Outer
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.runtime.device_array import AddressedArray


def is_device_array(value: object) -> bool:
    return _is_device_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_device_type(kind: type) -> bool:
    module = sys.modules.get("pyopencl.array")
    return issubclass(kind, AddressedArray) or (
        module is not None and issubclass(kind, module.Array)
    )


def is_packed(array: Any) -> bool:
    """Whether it is C-contiguous. A new pyopencl array takes microseconds to work out its flags."""
    usual = _packed_strides(array.shape, array.dtype.itemsize)
    return array.strides == usual or bool(array.flags.c_contiguous)


@functools.lru_cache(maxsize=4096)
def _packed_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def on_host(array: Any) -> Array:
    """A NumPy array as it is, or the values of a device's array."""
    if isinstance(array, np.ndarray):
        return array
    if not array.size:
        return np.empty(array.shape, array.dtype)
    if isinstance(array, AddressedArray):
        return array.get()
    import pyopencl as cl

    queue = array.queue or cl.CommandQueue(array.context)
    return np.asarray(array.map_to_host(queue, cl.map_flags.READ))


def float_arrays(feed: Any) -> tuple[Any, ...]:
    """What kernels read of a checked feed, indices apart."""
    if isinstance(feed, Outer):
        return feed.left, feed.right
    return () if feed is None else (feed.values if isinstance(feed, SparseRows) else feed,)


def feed_on_host(node: Node, value: Any) -> Any:
    if isinstance(value, Outer):
        return Outer(on_host(value.left), on_host(value.right))
    if isinstance(value, SparseRows):
        return SparseRows(indices_on_host(node, value.indices), on_host(value.values))
    return None if value is None else on_host(value)


def indices_on_host(node: Node, indices: Any) -> Array:
    """Indices on a device are checked only here, or by the sort there."""
    if is_device_array(indices):
        indices = on_host(indices)
        check_indices(indices, *_rows_of(node))
    return indices  # type: ignore[no-any-return]


def in_order(step: Step, feeds: Mapping[Any, Any]) -> list[Any]:
    """One value for each input of the step, from a mapping by node or by name."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"execute takes a dict from inputs to arrays, not {type(feeds).__name__}.")
    inputs, by_node = step.graph.inputs, {}
    for key, value in feeds.items():
        node = inputs.get(key.name if isinstance(key, Node) else key)
        if node is None or (isinstance(key, Node) and key is not node):
            hint = "" if isinstance(key, Node) else f" {near_matches(key, inputs)}"
            raise InputError(f"{key!r} is not an input of this graph.{hint}")
        if node in by_node:
            raise InputError(f"{node!r} is fed twice, by node and by name.")
        by_node[node] = value
    for node in step.inputs:
        if node not in by_node:
            raise InputError(f"The input {node!r} was not fed. Feed None to skip it.")
    return [by_node[node] for node in step.inputs]


def checked_feed(node: Node, value: Any, batch: int = 0) -> Any:
    """`value` as None, a NumPy or pyopencl array, or a flattened `SparseRows` or `Outer`."""
    if value is None:
        return None
    if node.tensor.is_outer or isinstance(value, Outer):
        return _checked_outer(node, value)
    if isinstance(value, SparseRows) != (node.tensor.duplicates is not None):
        raise InputError(
            f"{node!r} is a dense input: make it with graph.sparse_input to feed SparseRows."
            if node.tensor.duplicates is None
            else f"{node!r} is a sparse input: feed SparseRows, not {type(value).__name__}."
        )
    if isinstance(value, SparseRows):
        return _checked_rows(node, value)
    if node.dtype == INT64:
        value = on_host(_as_indices(node, value)).astype(INT64, copy=False)
    return checked_array(node, value, shape_at(node.shape, batch))


def checked_array(node: Node, value: Any, shape: tuple[int, ...], convert: bool = False) -> Any:
    """Plain numbers and lists take the tensor's dtype; so do arrays, if `convert` is set."""
    storage = node.dtype if is_blocked(node) else node.tensor.storage
    if is_device_array(value):
        array = value
        if not is_packed(array):
            array = _device_array_in_order(node, array)
    else:
        array = _as_numpy(node, value)
        loose = convert or not hasattr(value, "dtype") or not shape
        if array.dtype != storage and (
            array.dtype.newbyteorder("=") == storage
            or (loose and np.can_cast(array.dtype, node.dtype, "same_kind"))
        ):
            array = array.astype(storage)
    if array.dtype != storage:
        raise InputError(f"{node.name!r} needs dtype {storage}, but was given {array.dtype}.")
    if array.shape != shape:
        raise InputError(f"{node.name!r} needs shape {shape}, but was given {array.shape}.")
    return array


def _as_numpy(node: Node, value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"{node!r} was given a masked array; say what is meant with .filled().")
    try:
        if hasattr(value, "tocoo"):
            raise TypeError("SciPy's sparse arrays are not taken")
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        is_sparse = isinstance(value, tuple) or hasattr(value, "tocoo")
        hint = " A sparse gradient is so.SparseRows(indices, values)." * is_sparse
        cause = str(error).removesuffix(".")
        raise InputError(f"{node!r} was given a {type(value).__name__}: {cause}.{hint}") from None


def _device_array_in_order(node: Node, array: Any) -> Array:
    if not array.flags.forc:
        raise InputError(f"{node!r} was given a pyopencl array with gaps; it must be contiguous.")
    return np.asarray(array.get())


def _as_indices(node: Node, indices: Any) -> Any:
    if not is_device_array(indices):
        indices = _as_numpy(node, indices)
        if not indices.size:
            indices = indices.astype(np.int64)
    elif not indices.flags.c_contiguous:
        indices = _device_array_in_order(node, indices)
    if indices.dtype.kind not in "iu":
        raise InputError(f"The indices for {node!r} must be integers, but are {indices.dtype}.")
    return indices


def _checked_rows(node: Node, rows: SparseRows) -> SparseRows:
    indices, values = _as_indices(node, rows.indices), rows.values
    if not indices.size and not np.prod(np.shape(values)):
        values = np.zeros(indices.shape + node.shape[1:], node.tensor.storage)
    values = checked_array(node, values, indices.shape + node.shape[1:])
    if isinstance(indices, np.ndarray):
        check_indices(indices, *_rows_of(node))
    count = indices.size
    return SparseRows(indices.reshape(count), values.reshape(count, *node.shape[1:]))


def _checked_outer(node: Node, outer: Any) -> Outer:
    if not isinstance(outer, Outer):
        raise InputError(f"{node!r} is an outer input: feed Outer, not {type(outer).__name__}.")
    if not node.tensor.is_outer:
        raise InputError(f"{node!r} cannot be fed an Outer: make it with graph.outer_input.")
    if outer.rows is not None:
        raise InputError(f"{node!r} takes no rows: add a graph.sparse_input to it, or use so.bind.")
    factors = [x if is_device_array(x) else _as_numpy(node, x) for x in (outer.left, outer.right)]
    tokens = factors[0].shape[:-1]
    if [x.shape for x in factors] != [(*tokens, width) for width in node.shape]:
        raise InputError(
            f"{node.name!r} needs factors of shapes (tokens, {node.shape[0]}) and (tokens, "
            f"{node.shape[1]}), but was given {factors[0].shape} and {factors[1].shape}."
        )
    left, right = (
        checked_array(node, given, (*tokens, width)).reshape(math.prod(tokens), width)
        for given, width in zip((outer.left, outer.right), node.shape, strict=True)
    )
    return Outer(left, right)


def _rows_of(node: Node) -> tuple[int, str]:
    return node.shape[0], f"rows of {node.name!r}"


def indices_fit(indices: Array, limit: int) -> bool:
    # Seen as unsigned, a negative index is a huge one, so one pass finds both faults.
    unsigned = indices.astype(INT64, copy=False).view(np.uint64)
    return not indices.size or unsigned.item(unsigned.argmax()) < limit


def check_indices(indices: Array, limit: int, counted: str) -> None:
    if not indices_fit(indices, limit):
        position = tuple(np.argwhere((indices < 0) | (indices >= limit))[0].tolist())
        place = position[0] if indices.ndim == 1 else position
        raise InputError(
            f"Index {indices[position]} at position {place} is outside the {limit} {counted}."
        )
