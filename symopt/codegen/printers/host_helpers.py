"""The functions on vectors that host kernels call. A program holds only those that it uses.

$V is a vector of $L lanes of $T, $W the type that it is computed in, $M that of its masks, and
$BYTES the size of $W. On x86, clang finds the best instruction for plain code, and gcc is told.
"""

_LOAD = """\
INLINE $W $NAME(const $T *p) {
%s  $V x;
  __builtin_memcpy(&x, p, sizeof x);
  return __builtin_convertvector(x, $W);
%s}"""

_LOAD_UINT8 = """\
#if GCC && $BYTES == 64
  VECTOR(char, 16) x;
  __builtin_memcpy(&x, p, 16);
  return ($W)__builtin_ia32_pmovzxbd512_mask(x, ($M){0}, -1);
#elif GCC && $BYTES == 32
  long long x;
  __builtin_memcpy(&x, p, 8);
  return ($W)__builtin_ia32_pmovzxbd256((VECTOR(char, 16))(VECTOR(long long, 16)){x});
#else
"""

_LOAD_UINT16 = """\
#if GCC && $BYTES >= 32
  VECTOR(short, $L * 2) x;
  __builtin_memcpy(&x, p, sizeof x);
#endif
#if GCC && $BYTES == 64
  return ($W)__builtin_ia32_pmovzxwd512_mask(x, ($M){0}, -1);
#elif GCC && $BYTES == 32
  return ($W)__builtin_ia32_pmovzxwd256(x);
#else
"""

_STORE = """\
INLINE void $NAME($T *p, $W x) {
%s  const $V y = __builtin_convertvector(x, $V);
%s  __builtin_memcpy(p, &y, sizeof($V));
}"""

_HALVES = "__builtin_ia32_vextractf128_si256(($M)x, 0), __builtin_ia32_vextractf128_si256(($M)x, 1)"

_STORE_UINT8 = f"""\
#if GCC && $BYTES == 64
  const VECTOR(char, 16) y = __builtin_ia32_pmovdb512_mask(($M)x, (VECTOR(char, 16)){{0}}, -1);
#elif GCC && $BYTES == 32
  const VECTOR(short, 16) words = __builtin_ia32_packusdw128(
      {_HALVES});
  const VECTOR(char, 16) y = __builtin_ia32_packuswb128(words, words);
#else
"""

_STORE_UINT16 = f"""\
#if GCC && $BYTES == 64
  const VECTOR(short, 32) y = __builtin_ia32_pmovdw512_mask(($M)x, (VECTOR(short, 32)){{0}}, -1);
#elif GCC && $BYTES == 32
  const VECTOR(short, 16) y = __builtin_ia32_packusdw128(
      {_HALVES});
#else
"""

# `volatile` keeps the loops from becoming calls, around which every register would be saved.
_LOAD_PART = """\
INLINE $W $NAME(const $T *p, int n) {
%s  $T x[$L] = {0};
  for (int k = 0; k < n; ++k) x[k] = ((const volatile $T *)p)[k];
  return @load(x);
%s}"""

_MASKED_LOAD = """\
#if $BYTES == 64
  return __builtin_ia32_loadups512_mask(p, ($V){0}, (1 << n) - 1);
#elif $BYTES == 32
  return __builtin_ia32_maskloadps256((const $V *)p, ($M){0, 1, 2, 3, 4, 5, 6, 7} < n);
#else
"""

_STORE_PART = """\
INLINE void $NAME($T *p, int n, $W x) {
%s  $T y[$L];
  @store(y, x);
  for (int k = 0; k < n; ++k) ((volatile $T *)p)[k] = y[k];
%s}"""

_MASKED_STORE = """\
#if $BYTES == 64
  __builtin_ia32_storeups512_mask(p, x, (1 << n) - 1);
#elif $BYTES == 32
  __builtin_ia32_maskstoreps256(($V *)p, ($M){0, 1, 2, 3, 4, 5, 6, 7} < n, x);
#else
"""

_EXTREME = """\
INLINE $V $NAME($V a, $V b) {
#if GCC && $BYTES == 64
  return ($V)__builtin_ia32_p$OP${SIGNED}d512_mask(($M)a, ($M)b, ($M)a, -1);
#elif GCC && $BYTES == 32
  return ($V)__builtin_ia32_p$OP${SIGNED}d256(($M)a, ($M)b);
#else
  return @select(a %s b, a, b);
#endif
}"""

_EVERY_OTHER = """\
INLINE $V $NAME($V a, $V b) {
  $M at = {0};
  EACH($L) at[k] = 2 * k + %d;
#if GCC
  return __builtin_shuffle(a, b, at);
#else
  $V x = a;
  EACH($L) x[k] = (at[k] < $L ? a : b)[at[k] & ($L - 1)];
  return x;
#endif
}"""

_SQRT = """\
INLINE $V $NAME($V a) {
#if GCC && $BYTES == 64
  return __builtin_ia32_sqrtp${PRECISION}512_mask(a, a, -1, 4);
#elif GCC && $BYTES == 32
  return __builtin_ia32_sqrtp${PRECISION}256(a);
#else
  EACH($L) a[k] = __builtin_sqrt$F(a[k]);
  return a;
#endif
}"""

_FMA = """\
INLINE $V $NAME($V a, $V b, $V c) {
#if !GCC
#pragma clang fp contract(fast)
#elif $BYTES == 64
  return __builtin_ia32_vfmaddp${PRECISION}512_mask(a, b, c, -1, 4);
#elif $BYTES == 32 && defined(__FMA__)
  return __builtin_ia32_vfmaddp${PRECISION}256(a, b, c);
#elif defined(__FP_FAST_FMA)
  EACH($L) c[k] = __builtin_fma$F(a[k], b[k], c[k]);
  return c;
#endif
  return a * b + c;
}"""

# Or gcc would keep constants of the outer loops in registers, and a product's sums in memory.
_FREE_REGISTERS = """\
INLINE void $NAME(void) {
#if GCC && VECTOR_BYTES == 32
  __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
                   "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#endif
}"""

_BY_LANE = """\
INLINE $V $NAME({parameters}) {{
{before}  EACH($L) a[k] = __builtin_$OP$F({lanes});
  return a;
{after}}}"""

_FROM_GLIBC = """\
#if HAS_VECTOR_MATHS && $BYTES == 64
  $V _ZGVeN${{IN64}}{kinds}_$OP$F({parameters});
  return _ZGVeN${{IN64}}{kinds}_$OP$F({arguments});
#elif HAS_VECTOR_MATHS && $BYTES == 32
  $V _ZGVdN${{IN32}}{kinds}_$OP$F({parameters});
  return _ZGVdN${{IN32}}{kinds}_$OP$F({arguments});
#else
"""

_END = "#endif\n"


def _library(names: str, has_vector_form: bool) -> str:
    parameters, arguments, lanes = (
        ", ".join(map(x.format, names)) for x in ("$V {}", "{}", "{}[k]")
    )
    vector = _FROM_GLIBC.format(parameters=parameters, arguments=arguments, kinds="v" * len(names))
    before, after = (vector, _END) if has_vector_form else ("", "")
    return _BY_LANE.format(parameters=parameters, lanes=lanes, before=before, after=after)


HELPERS = {
    "spread": "INLINE $V $NAME($T x) { return x - ($V){0}; }",
    "lane": "INLINE $V $NAME(void) { $V x = {0}; EACH($L) x[k] = k; return x; }",
    "bitcast_scalar": "#define $NAME(x) ((union { __typeof__(x) from; $T to; }){x}).to",
    "select": "INLINE $V $NAME($M m, $V a, $V b) { return ($V)((m & ($M)a) | (~m & ($M)b)); }",
    "abs": "INLINE $V $NAME($V x) { return ($V)(($M)x & $MAGNITUDE); }",
    "gather": """\
INLINE $W $NAME(const $T *p, int64$SUFFIX at) {
  $W x = {0};
  EACH($L) x[k] = p[at[k]];
  return x;
}""",
    "load": _LOAD % ("", ""),
    "load_uint8": _LOAD % (_LOAD_UINT8, _END),
    "load_uint16": _LOAD % (_LOAD_UINT16, _END),
    "store": _STORE % ("", ""),
    "store_uint8": _STORE % (_STORE_UINT8, _END),
    "store_uint16": _STORE % (_STORE_UINT16, _END),
    "load_part": _LOAD_PART % ("", ""),
    "load_part_float32": _LOAD_PART % (_MASKED_LOAD, _END),
    "store_part": _STORE_PART % ("", ""),
    "store_part_float32": _STORE_PART % (_MASKED_STORE, _END),
    "min": _EXTREME % "<",
    "max": _EXTREME % ">",
    "evens": _EVERY_OTHER % 0,
    "odds": _EVERY_OTHER % 1,
    "sqrt": _SQRT,
    "fma": _FMA,
    "free_registers_scalar": _FREE_REGISTERS,
    "floor": _library("a", False),
    "ceil": _library("a", False),
    "fmod": _library("ab", False),
    "unary": _library("a", True),
    "binary": _library("ab", True),
}
