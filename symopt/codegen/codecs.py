"""Narrow storage in OpenCL C, as `graph/coding.py` defines it.

It is all integer arithmetic, which every driver vectorises and none flushes to zero.
"""

from string import Template

from symopt.codegen.prelude import Prelude, vector_type
from symopt.graph import coding
from symopt.graph.node import INT32, DType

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

_STORE_BLOCK = """
INLINE void store_${KIND}_block(
    __global uchar *codes, __global uchar *scale, int n, float16 x, uint16 noise) {
  const int16 size = as_int16(x) & (((int16)($LANES) < n) & INT_MAX);
  const int16 bits = MIN(size, (int16)$INFINITY);
  const int exponent = (maximum_of_int16(bits) + 0x7FFFFF) >> 23;
  const int16 below = (exponent << 23) - bits, far = ((below - $KNEE) >> $COARSER) + $KNEE;
  const int16 dither = as_int16(($NOISE) >> (32 - $SHIFT));
  const int16 code = $LARGEST - ((MIN(below, far) + dither) >> $SHIFT);
  store_uchar16(codes, n, CONVERT($ENCODED, uchar16));
  *scale = exponent;
}"""

_DECODED = {
    "signed": "(MAX(bits, (int16)0) & (size != 0)) | (code >> 7 << 31)",
    "square": "MAX(bits, (int16)0)",
}
_LEANING = {
    "signed": "noise",
    "square": f"below > {coding.KNEE:#x} ? noise - (MIN(noise, ~noise) >> {coding.LEAN_SHIFT}) : noise",
}
_ENCODED = {
    "signed": "MAX(code, (int16)0) | (as_int16(x) >> 24 & 0x80)",
    "square": "MAX(code, (int16)0)",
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


def block_access(prelude: Prelude, verb: str, kind: str) -> str:
    """`verb` is "load" or "store"."""
    prelude.access(verb, "uchar", coding.BLOCK)
    if verb == "store":
        prelude.across_lanes("maximum", INT32, coding.BLOCK)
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
