"""Narrow storage in OpenCL C, as `graph/coding.py` defines it.

It is all integer arithmetic, which every driver vectorises and none flushes to zero.
"""

from string import Template

from symopt.codegen.prelude import Prelude, vector_type
from symopt.graph import coding
from symopt.graph.node import DType

_MIX = """
INLINE $U mix_$U($U x) {
  x = (x ^ (x >> 16)) * ${FIRST}u;
  return (x ^ (x >> 15)) * ${SECOND}u;
}"""

_NOISE = """
/* Random bits that depend on nothing but the tensor, the step and the element. */
INLINE $U noise_$U(long salt, long step, long i) {
  const uint key = mix_uint(mix_uint((uint)(step >> $ERA_BITS)) ^ (uint)salt);
  return mix_$U(($U)($LANES) * ${STEP}u + ((uint)i * ${STEP}u + key));
}"""

_SIXTEEN = {
    ("decode", "bfloat16"): """
INLINE $F decode_bfloat16_$L($U code) { return as_$F(code << 16); }""",
    ("dither", "bfloat16"): """
INLINE $U dither_bfloat16_$L($F x, $U noise) {
  return x != x ? ($U)0x7FC0 : (as_$U(x) + (noise >> 16)) >> 16;
}""",
    ("nearest", "bfloat16"): """
INLINE $U nearest_bfloat16_$L($F x) {
  return x != x ? ($U)0x7FC0 : (as_$U(x) + 0x7FFFu + (as_$U(x) >> 16 & 1u)) >> 16;
}""",
    ("decode", "float16"): """
INLINE $F decode_float16_$L($U code) {
  const $U size = code & 0x7FFFu, normal = (size << 13) + (112u << 23);
  const $U subnormal = as_$U(as_$F(normal + (1u << 23)) - 0x1p-14f);
  const $U bits = size < 0x400u ? subnormal : size < 0x7C00u ? normal : normal + (112u << 23);
  return as_$F(bits | (code & 0x8000u) << 16);
}""",
    ("dither", "float16"): """
INLINE $U dither_float16_$L($F x, $U noise) {
  const $U size = as_$U(x) & 0x7FFFFFFFu;
  const $U lifted = size < (113u << 23) ? as_$U(as_$F(size) + 0x1p-14f) - (1u << 23) : size;
  const $U code = ((lifted + (noise >> 19)) >> 13) - (112u << 10);
  return (x != x ? ($U)0x7E00 : MIN(code, ($U)0x7C00)) | (as_$U(x) >> 16 & 0x8000u);
}""",
    ("nearest", "float16"): """
INLINE $U nearest_float16_$L($F x) {
  const $U size = as_$U(x) & 0x7FFFFFFFu;
  const $U normal = ((size + 0xFFFu + (size >> 13 & 1u)) >> 13) - (112u << 10);
  const $U code = size < (113u << 23) ? as_$U(as_$F(size) + 0.5f) - (126u << 23) : normal;
  return (x != x ? ($U)0x7E00 : MIN(code, ($U)0x7C00)) | (as_$U(x) >> 16 & 0x8000u);
}""",
}

_LOAD_BLOCK = """
INLINE float16 load_${KIND}_block(__global const uchar *codes, __global const uchar *scale, int n) {
  const int16 code = CONVERT(load_uchar16(codes, n), int16), size = code & $LARGEST;
  const int16 steps = ($LARGEST - size) << $SHIFT, far = ((steps - $KNEE) << $COARSER) + $KNEE;
  const int16 bits = ((int)*scale << 23) - MAX(steps, far);
  return as_float16($DECODED);
}"""

_SIZES = """
INLINE int16 block_sizes(float16 x, int n) {
  const int16 size = as_int16(x) & (((int16)($LANES) < n) & INT_MAX);
  return MIN(size, (int16)$INFINITY);
}"""

_LARGEST_OF_EACH = """
#define FOLD(a, b) MAX((int16)((a).even, (b).even), (int16)((a).odd, (b).odd))
INLINE int16 largest_of_each(const int16 *x) {
  int16 y[8];
  UNROLL for (int k = 0; k < 8; ++k) y[k] = FOLD(x[2 * k], x[2 * k + 1]);
  UNROLL for (int k = 0; k < 4; ++k) y[k] = FOLD(y[2 * k], y[2 * k + 1]);
  UNROLL for (int k = 0; k < 2; ++k) y[k] = FOLD(y[2 * k], y[2 * k + 1]);
  return FOLD(y[0], y[1]);
}"""

_STORE_BLOCK = """
INLINE void store_${KIND}_block(__global uchar *codes, __global uchar *scale, int n,
    float16 x, int16 sizes, int largest, uint16 noise) {
  const int exponent = (largest + 0x7FFFFF) >> 23;
  const uint16 below = as_uint16((exponent << 23) - sizes);
  const uint16 far = (below + ($KNEE << $COARSER) - $KNEE) >> $COARSER;
  const uint16 dither = ($NOISE) >> (32 - $SHIFT);
  const uint16 steps = (MIN(below, far) + dither) >> $SHIFT;
  store_uchar16(codes, n, CONVERT($ENCODED, uchar16) ^ (uchar16)$LARGEST);
  *scale = exponent;
}"""

_DECODED = {
    "signed": "(MAX(bits, (int16)0) & (size != 0)) | (code >> 7 << 31)",
    "square": "MAX(bits, (int16)0)",
}
_LEANING = {
    "signed": "noise",
    "square": f"far < below ? noise - (MIN(noise, ~noise) >> {coding.LEAN_SHIFT}) : noise",
}
_ENCODED = {
    "signed": "MIN(steps, (uint16)127) | (as_uint16(x) >> 24 & 0x80u)",
    "square": "MIN(steps, (uint16)255)",
}


def noise(prelude: Prelude, lanes: int, salt: str, step: str, position: str, stream: int) -> str:
    """An expression for random bits."""
    for width in (1, lanes):
        prelude.define(f"mix_{width}", _fill(_MIX, width))
    name = prelude.define(f"noise_{vector_type('uint', lanes)}", _fill(_NOISE, lanes))
    bits = f"{name}({salt}, {step}, {position})"
    if stream:
        return f"{bits} * {stream:#x}u + (uint){step} * {coding.NOISE_STEP:#x}u"
    return f"{bits} * (mix_uint((uint){step}) | 1u)"


def sixteen_bit(prelude: Prelude, verb: str, storage: DType, lanes: int) -> str:
    """`verb` is "decode", "nearest" or "dither". Codes are held in 32-bit lanes."""
    text = _fill(_SIXTEEN[verb, storage.name], lanes)
    return prelude.define(f"{verb}_{storage.name}_{lanes}", text)


def block_sizes(prelude: Prelude) -> str:
    """The bits of each magnitude, with NaN as infinity."""
    return prelude.define("block_sizes", _fill(_SIZES, coding.BLOCK))


def largest_of_each(prelude: Prelude) -> str:
    """Of 16 vectors, as the lanes of one."""
    return prelude.define("largest_of_each", _LARGEST_OF_EACH)


def block_access(prelude: Prelude, verb: str, kind: str) -> str:
    """`verb` is "load" or "store"."""
    prelude.access(verb, "uchar", coding.BLOCK)
    largest, shift, coarser = coding.TAPERS[kind]
    text = _fill(
        _LOAD_BLOCK if verb == "load" else _STORE_BLOCK,
        coding.BLOCK,
        KIND=kind,
        LARGEST=largest,
        SHIFT=shift,
        COARSER=coarser,
        DECODED=_DECODED[kind],
        NOISE=_LEANING[kind],
        ENCODED=_ENCODED[kind],
    )
    return prelude.define(f"{verb}_{kind}_block", text)


def _fill(template: str, lanes: int, **values: object) -> str:
    return Template(template).substitute(
        values,
        L=lanes,
        F=vector_type("float", lanes),
        U=vector_type("uint", lanes),
        LANES=", ".join(map(str, range(lanes))),
        STEP=hex(coding.NOISE_STEP),
        FIRST=hex(coding.NOISE_FIRST),
        SECOND=hex(coding.NOISE_SECOND),
        ERA_BITS=coding.NOISE_ERA_BITS,
        KNEE=hex(coding.KNEE),
        INFINITY=hex(coding.INFINITY_BITS),
    )
