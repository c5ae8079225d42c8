"""Narrow storage in NumPy arrays: where codes and scales lie, around the formulas of `codecs`.

An 8-bit variable is one array of bytes: a code for each element, then a scale for each group of 16
elements within a row.
"""

import math
import zlib

import ml_dtypes
import numpy as np

from symopt.graph import codecs
from symopt.graph.codecs import GROUP
from symopt.graph.node import DType, Node, Shape
from symopt.graph.tensor import Array

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
EIGHT_BIT: DType = np.dtype(np.uint8)
NARROW = (BFLOAT16, FLOAT16, EIGHT_BIT)

EIGHT_BIT_VERSION = 2


def block_rows(shape: Shape) -> tuple[int, int]:
    """The rows that blocks stay within, and their width."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def is_blocked(node: Node) -> bool:
    return node.op == "variable" and bool(node.tensor.storage == EIGHT_BIT)


def stored_shape(variable: Node) -> Shape:
    if not is_blocked(variable):
        return variable.shape
    rows, width = block_rows(variable.shape)
    return (variable.size + rows * -(-width // GROUP),)


def stored_bytes(tensor: Node) -> int:
    return int(math.prod(stored_shape(tensor)) * tensor.tensor.storage.itemsize)


def stream_of(variable: Node) -> int:
    """0 for a weight; for state, an odd factor that gives it noise of its own."""
    return 0 if variable.tensor.owner is None else zlib.crc32(variable.tensor.role.encode()) | 1


def noise(salt: int, step: int, stream: int, shape: Shape) -> Array:
    """The random bits that round one step of a tensor."""
    key = codecs.noise_key(np.array([salt], np.int64), np.array([step], np.int64), stream)
    elements = np.arange(math.prod(shape), dtype=np.int64).astype(np.uint32)
    return np.reshape(codecs.noise(key, stream, np.zeros(1, np.uint32), elements), shape)


def decode(variable: Node, stored: Array) -> Array:
    if not is_blocked(variable):
        return stored.astype(variable.dtype, copy=False)
    rows, width = block_rows(variable.shape)
    codes = stored[: variable.size].astype(np.uint32).reshape(rows, width)
    scales = _for_each_element(stored[variable.size :].astype(np.uint32).reshape(rows, -1), width)
    return np.reshape(codecs.decode_8bit(np, variable.tensor.kind, codes, scales), variable.shape)


@np.errstate(all="ignore")
def encode(variable: Node, values: Array, random: Array | None = None) -> Array:
    """The stored form. It rounds to nearest, or with `random` bits so that errors average out."""
    storage = variable.tensor.storage
    if random is None and storage != EIGHT_BIT:
        return values.astype(storage, copy=False)
    rows, width = block_rows(variable.shape)
    x = np.ascontiguousarray(values, np.float32).reshape(rows, width)
    random = None if random is None else random.reshape(rows, width)
    if storage != EIGHT_BIT:
        codes = codecs.SIXTEEN_BIT[storage.name][1](np, x, random)
        return np.reshape(codes.astype(np.uint16).view(storage), variable.shape)
    sizes = codecs.size_of(x)
    scales = codecs.scale_of(np, np.maximum.reduceat(sizes, np.arange(0, width, GROUP), axis=1))
    kind = variable.tensor.kind
    codes = codecs.encode_8bit(np, kind, x, sizes, _for_each_element(scales, width), random)
    return np.concatenate([codes.ravel(), scales.ravel()]).astype(np.uint8)


def from_version_1(variable: Node, stored: Array) -> Array:
    """Version 1 had no code for an infinite square, so its other codes were one higher."""
    upgraded = stored.copy()
    if variable.tensor.kind == "square":
        upgraded[: variable.size] = np.maximum(stored[: variable.size], 1) - 1
    return upgraded


def _for_each_element(scales: Array, width: int) -> Array:
    return scales.repeat(GROUP, axis=1)[:, :width]
