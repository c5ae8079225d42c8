"""Each narrow storage format, written once as operations on the bits of floats.

The functions take NumPy arrays with `xp=numpy`, and the values of a kernel with the module
`codegen.ir.values`. So the evaluator and every printer give the same bits. Codes are uint32.

8-bit state has a scale for each group of 16 elements: the exponent of the least power of two that
bounds the group. A code counts steps below that bound in the bits of a float32, which are close to
a logarithm. Steps are fine for the first five binades and coarser after, to keep precision and
range. An element that is not finite is left out of the scale, so that it spoils no neighbour.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Block: TypeAlias = Any  # a NumPy array, or a value of the kernel IR

F32, I32, U32 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.uint32)

GROUP = 16
_BINADE = 1 << 23
_KNEE = 5 * _BINADE
_MAGNITUDE, _SIGN, _INFINITY = 0x7FFFFFFF, 0x80000000, 0x7F800000
_LEAN_SHIFT = 4  # 1/16 is three eighths of a coarse step's relative size
_INFINITE_SQUARE = 255
_GOLDEN_RATIO = 0x9E3779B1
_ERA_BITS = 5


class Taper(NamedTuple):
    largest: int  # the code of the bound itself
    shift: int  # a fine step is 2**shift, where a binade is 2**23
    coarser: int  # past the knee, steps are 2**coarser times as long


# Signed values span 8 decades and then become zero. Squares span 14, and never round to zero
# beside a larger one, so that dividing by their root cannot blow up.
TAPERS = {"signed": Taper(127, 20, 1), "square": Taper(254, 19, 2)}


def noise_key(salt: Block, step: Block, stream: int) -> tuple[Block, Block]:
    """What the noise of one tensor's step depends on. `salt` and `step` are int64."""
    now = step.astype(U32)
    key = _mix(_mix((step >> _ERA_BITS).astype(U32)) ^ salt.astype(U32))
    if not stream:
        return _mix(now) | 1, key
    factor = _mix(key + stream) | 1
    return factor, _mix(factor ^ key) + now * _GOLDEN_RATIO


def noise(key: tuple[Block, Block], stream: int, first: Block, offsets: Block) -> Block:
    """32 random bits, the best ones on top, for each element at `first + offsets`.

    A weight's (stream 0) are a hash, independent from step to step. Those of state cost one
    addition: they are independent between any two elements, and advance by the golden ratio for
    some steps, so that errors in a running mean cancel sooner.
    """
    factor, term = key
    if stream:
        return offsets * factor + (first * factor + term)
    return _mix(offsets * _GOLDEN_RATIO + (first * _GOLDEN_RATIO + term)) * factor


def uniform(salt: Block, count: Block, position: Block) -> Block:
    """A float32 in [0, 1) for each position, independent of all others. The arguments are int64."""
    key = _mix(_mix(_mix(count.astype(U32)) ^ salt.astype(U32)) + (count >> 32).astype(U32))
    place = position.astype(U32) * _GOLDEN_RATIO + (position >> 32).astype(U32)
    bits = _mix(_mix(place + key) ^ _mix(key + salt.astype(U32)))
    return (bits >> 9 | 127 * _BINADE).view(F32) - 1.0


def _mix(x: Block) -> Block:
    """The "lowbias32" integer hash, without its last shift."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


def decode_bfloat16(xp: Any, code: Block) -> Block:
    return (code << 16).view(F32)


def encode_bfloat16(xp: Any, x: Block, random: Block | None) -> Block:
    """To nearest, or with `random` bits so that errors average out, but never to infinity."""
    bits = x.view(U32)
    if random is None:
        return xp.where(xp.not_equal(x, x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    below_largest = (bits & _MAGNITUDE).view(I32) < 0x7F7F0000
    return xp.where(below_largest, bits + (random >> 16), bits) >> 16


def decode_float16(xp: Any, code: Block) -> Block:
    size = (code & 0x7FFF).view(I32)
    normal = (size << 13) + 112 * _BINADE
    subnormal = ((normal + _BINADE).view(F32) - 2.0**-14).view(I32)
    large = xp.where(size < 0x7C00, normal, normal + 112 * _BINADE)
    return (xp.where(size < 0x400, subnormal, large).view(U32) | (code & 0x8000) << 16).view(F32)


def encode_float16(xp: Any, x: Block, random: Block | None) -> Block:
    """Like `encode_bfloat16`. Only what nearest rounding makes infinite becomes so."""
    bits = x.view(U32)
    size = bits & _MAGNITUDE
    is_subnormal = size.view(I32) < 113 * _BINADE
    if random is None:
        normal = ((size + 0xFFF + (size >> 13 & 1)) >> 13) - (112 << 10)
        code = xp.where(is_subnormal, (size.view(F32) + 0.5).view(U32) - 126 * _BINADE, normal)
    else:
        # Lifting subnormals into the lowest binade gives them its spacing.
        lifted = xp.where(is_subnormal, (size.view(F32) + 2.0**-14).view(U32) - _BINADE, size)
        code = xp.minimum(((lifted + (random >> 19)) >> 13) - (112 << 10), 0x7BFF)
    code = xp.where(size.view(F32) < 65520.0, code, 0x7C00)
    return xp.where(xp.not_equal(x, x), 0x7E00, code) | (bits >> 16 & 0x8000)


SIXTEEN_BIT = {
    "bfloat16": (decode_bfloat16, encode_bfloat16),
    "float16": (decode_float16, encode_float16),
}


def decode_8bit(xp: Any, kind: str, code: Block, scale: Block) -> Block:
    largest, shift, coarser = TAPERS[kind]
    above = (code << shift if kind == "square" else (code & largest) << shift).view(I32)
    knee = (largest << shift) - _KNEE
    lift = (knee << coarser) - knee
    # Both are the lesser of two lines, and the first takes one operation less.
    tapered = (
        above + xp.minimum(above, knee)
        if coarser == 1
        else xp.minimum(above + lift, above << coarser)
    )
    bits = xp.maximum(tapered + ((scale.view(I32) << 23) - ((largest << shift) + lift)), 0).view(
        U32
    )
    if kind == "square":
        return xp.where(xp.equal(code, _INFINITE_SQUARE), _INFINITY, bits).view(F32)
    return (xp.where(above > 0, bits, 0) | (code << 24 & _SIGN)).view(F32)


def size_of(x: Block) -> Block:
    """An int32 that orders magnitudes. Adding a binade makes infinity and NaN negative."""
    return ((x.view(U32) & _MAGNITUDE) + _BINADE).view(I32)


def scale_of(xp: Any, largest_size: Block) -> Block:
    return (xp.maximum(largest_size, _BINADE).view(U32) - 1) >> 23


def encode_8bit(
    xp: Any, kind: str, x: Block, size: Block, scale: Block, random: Block | None
) -> Block:
    """What is not finite becomes infinity in a square, and zero in a signed value."""
    largest, shift, coarser = TAPERS[kind]
    below = ((scale + 1) << 23) - size.view(U32)
    far = (below >> coarser) + (_KNEE - (_KNEE >> coarser))
    if random is None:
        dither = 1 << (shift - 1)
    elif kind == "square":
        # Rules divide by the root, which coarse noise would raise on average: lean upward.
        lean = xp.minimum(random, ~random) >> _LEAN_SHIFT
        dither = (random - xp.where(below.view(I32) > _KNEE, lean, 0)) >> (32 - shift)
    else:
        dither = random >> (32 - shift)
    steps = xp.minimum((xp.minimum(below, far) + dither) >> shift, largest)
    if kind == "square":
        return (largest - steps) | ((size >> 31).view(U32) & _INFINITE_SQUARE)
    return (steps ^ largest) | (x.view(U32) >> 24 & 0x80)
