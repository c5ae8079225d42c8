"""Narrow storage in NumPy: the definition that `codegen/codecs.py` follows bit for bit.

An 8-bit variable is one array of bytes: a code for each element, then a scale for each block of 16
elements within a row. A scale is the exponent of the least power of two that bounds its block.
A code counts steps below that bound in the bits of a float32, which are close to a logarithm.
Steps are fine for the first five binades and coarser after, to keep both precision and range.
"""

import math
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from symopt.graph.node import DType, Node, Shape
from symopt.graph.tensor import Array

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
EIGHT_BIT: DType = np.dtype(np.uint8)
NARROW = (BFLOAT16, FLOAT16, EIGHT_BIT)

EIGHT_BIT_VERSION = 1
BLOCK = 16
KNEE = 5 << 23
LEAN_SHIFT = 4  # 1/16 is three eighths of a coarse step's relative size
INFINITY_BITS = 0x7F800000
# Multipliers of the noise: the golden ratio, and those of the "lowbias32" integer hash.
NOISE_STEP, NOISE_FIRST, NOISE_SECOND = 0x9E3779B1, 0x7FEB352D, 0x846CA68B
NOISE_ERA_BITS = 5


class Taper(NamedTuple):
    largest: int  # code
    shift: int  # a fine step is 2**shift, where a binade is 2**23
    coarser: int  # past the knee, steps are 2**coarser times as long


# Signed values span 8 decades and then become zero. Squares span 14, and never round to zero
# beside a larger one, so that dividing by their root cannot blow up.
TAPERS = {"signed": Taper(127, 20, 1), "square": Taper(255, 19, 2)}


def block_rows(shape: Shape) -> tuple[int, int]:
    """The rows that blocks stay within, and their width."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def is_blocked(node: Node) -> bool:
    return node.op == "variable" and bool(node.tensor.storage == EIGHT_BIT)


def stored_shape(variable: Node) -> Shape:
    if not is_blocked(variable):
        return variable.shape
    rows, width = block_rows(variable.shape)
    return (variable.size + rows * -(-width // BLOCK),)


def stored_bytes(tensor: Node) -> int:
    return int(math.prod(stored_shape(tensor)) * tensor.tensor.storage.itemsize)


def stream_of(variable: Node) -> int:
    """0 for a weight; for state, an odd factor that gives it noise of its own."""
    return 0 if variable.tensor.owner is None else zlib.crc32(variable.tensor.role.encode()) | 1


def noise(salt: int, step: int, stream: int, shape: Shape) -> Array:
    """32 random bits for each element, the best ones on top.

    A weight's are independent from step to step. Those of state advance by the golden ratio for
    some steps, so that errors in a running mean cancel sooner: it halves their effect.
    """
    now, era = (np.array([n], np.int64).astype(np.uint32) for n in (step, step >> NOISE_ERA_BITS))
    elements = np.arange(math.prod(shape), dtype=np.int64).astype(np.uint32)
    bits = _mix(elements * np.uint32(NOISE_STEP) + _mix(_mix(era) ^ np.uint32(salt)))
    bits = (
        bits * np.uint32(stream) + now * np.uint32(NOISE_STEP) if stream else bits * (_mix(now) | 1)
    )
    return bits.reshape(shape)


def decode(variable: Node, stored: Array) -> Array:
    if not is_blocked(variable):
        return stored.astype(variable.dtype, copy=False)
    taper, (rows, width) = TAPERS[variable.tensor.kind], block_rows(variable.shape)
    codes = stored[: variable.size].astype(np.int32).reshape(rows, width)
    scales = stored[variable.size :].astype(np.int32).reshape(rows, -1)
    magnitudes = codes & taper.largest
    steps = (taper.largest - magnitudes) << taper.shift
    below = np.maximum(steps, ((steps - KNEE) << taper.coarser) + KNEE)
    bits = np.maximum(scales.repeat(BLOCK, axis=1)[:, :width] * (1 << 23) - below, 0)
    if variable.tensor.kind == "signed":
        bits = np.where(magnitudes == 0, 0, bits) | (codes >> 7 << 31)
    return np.asarray(bits.astype(np.int32).view(np.float32).reshape(variable.shape))


def encode(variable: Node, values: Array, random: Array | None = None) -> Array:
    """The stored form. It rounds to nearest, or with `random` bits so that errors average out."""
    storage = variable.tensor.storage
    if storage == EIGHT_BIT:
        return _encode_blocks(variable, values.astype(np.float32), random)
    with np.errstate(all="ignore"):
        if random is None:
            return values.astype(storage, copy=False)
        # Lifting float16's subnormals into its lowest binade gives them its spacing.
        lift = np.float32(2**-14) * ((storage == FLOAT16) & (np.abs(values) < 2**-14))
        dropped = 13 if storage == FLOAT16 else 16
        bits = np.asarray(np.abs(values) + lift).view(np.uint32) + (random >> (32 - dropped))
        rounded = np.asarray(bits >> dropped << dropped).view(np.float32) - lift
        return np.where(np.isnan(values), values, np.copysign(rounded, values)).astype(storage)


def _encode_blocks(variable: Node, values: Array, random: Array | None) -> Array:
    taper, (rows, width) = TAPERS[variable.tensor.kind], block_rows(variable.shape)
    signed_bits = np.ascontiguousarray(values).view(np.int32).reshape(rows, width)
    bits = np.minimum(signed_bits & 0x7FFFFFFF, INFINITY_BITS)
    scales = (np.maximum.reduceat(bits, np.arange(0, width, BLOCK), axis=1) + 0x7FFFFF) >> 23
    below = (scales.repeat(BLOCK, axis=1)[:, :width] << 23) - bits
    steps = np.minimum(below, ((below - KNEE) >> taper.coarser) + KNEE)
    if random is None:
        steps += 1 << (taper.shift - 1)
    else:
        random = random.reshape(rows, width)
        if variable.tensor.kind == "square":
            # Rules divide by the root, which coarse noise would raise on average: lean upward.
            random = random - (below > KNEE) * (np.minimum(random, ~random) >> LEAN_SHIFT)
        steps += (random >> (32 - taper.shift)).astype(np.int32)
    codes = np.maximum(taper.largest - (steps >> taper.shift), 0)
    if variable.tensor.kind == "signed":
        codes |= (signed_bits >> 24) & 0x80
    return np.concatenate([codes.ravel(), scales.ravel()]).astype(np.uint8)


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(NOISE_FIRST)
    return np.asarray((x ^ (x >> 15)) * np.uint32(NOISE_SECOND))
