"""The macros and helper functions that kernels call. A program holds only those it uses."""

from collections.abc import Iterable
from string import Template

from symopt.codegen.target import SLOT_SHIFT, Target
from symopt.graph.coding import BFLOAT16, EIGHT_BIT, FLOAT16
from symopt.graph.node import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from symopt.graph.operations import OPERATIONS

C_TYPES = {FLOAT32: "float", FLOAT64: "double", BOOL: "int", INT32: "int", INT64: "long"}
STORAGE_TYPES = {FLOAT32: "float", FLOAT64: "double", BOOL: "uchar", INT64: "long"}
STORAGE_TYPES |= {BFLOAT16: "ushort", FLOAT16: "ushort", EIGHT_BIT: "uchar"}
_SIZES = {name: dtype.itemsize for dtype, name in STORAGE_TYPES.items()}

_HEADER = """\
#pragma OPENCL FP_CONTRACT OFF

/* Some CPU drivers call their built-ins out of line, and pass 64-byte vectors to them wrongly. */
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define NATIVE
#define CONVERT(x, type) __builtin_convertvector(x, type)
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address))
#else
#define CONVERT(x, type) convert_##type(x)
#define PREFETCH(address) prefetch((__global const char *)(size_t)(address), 1)
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Visits elements [begin, end) as vectors at i, each holding n of them: first WHOLE vectors, then
   the rest lane by lane. The outer loop unrolls, so n is a constant where it matters. */
#define WHOLE 32
#define SWEEP(begin, end, lanes, step, aligned) \\
  UNROLL \\
  for (long rest = 0, i = (begin); rest < 2; ++rest) \\
    for (int n; n = rest ? MIN((end) - i, lanes) : WHOLE, \\
                rest ? i < (end) : (aligned) && i + (lanes) <= (end); i += (step))
"""

# $T is a scalar type, $V its vector of $L = 2 * $H lanes, and $M the integers of that size.
_TEMPLATES = {
    "load": """
INLINE $V load_$V(__global const $T *p, int n) {
  if (n == WHOLE) return LOAD_$V(p);$MASKED_LOAD
  $V x = 0;
  UNROLL for (int k = 0; k < $L; ++k) if (k < n) (($T *)&x)[k] = p[k];
  return x;
}""",
    "store": """
INLINE void store_$V(__global $T *p, int n, $V x) {$MASKED_STORE
  if (n == WHOLE) STORE_$V(p, x);
  else UNROLL for (int k = 0; k < $L; ++k) if (k < n) p[k] = (($T *)&x)[k];
}""",
    "unaligned": """
#ifdef NATIVE
typedef $V __attribute__((aligned(1))) unaligned_$V;
#define LOAD_$V(p) (*(__global const unaligned_$V *)(p))
#define STORE_$V(p, x) (*(__global unaligned_$V *)(p) = (x))
#else
#define LOAD_$V(p) vload$L(0, p)
#define STORE_$V(p, x) vstore$L(x, 0, p)
#endif""",
    "aligned": """
#define LOAD_$V(p) (*(__global const $V *)(p))
#define STORE_$V(p, x) (*(__global $V *)(p) = (x))""",
    "halves": """
#define LOAD_$V(p) ($V)(LOAD_$T$H(p), LOAD_$T$H((p) + $H))
#define STORE_$V(p, x) (STORE_$T$H(p, (x).lo), STORE_$T$H((p) + $H, (x).hi))""",
    "sqrt": """
INLINE $V sqrt_$V($V x) {
#ifdef NATIVE
  UNROLL for (int k = 0; k < $L; ++k) (($T *)&x)[k] = __builtin_sqrt$F((($T *)&x)[k]);
  return x;
#else
  return sqrt(x);
#endif
}""",
    "fabs": """
INLINE $V fabs_$V($V x) { return as_$V(as_$M(x) & ${MAX}); }""",
    "mod": """
INLINE $V mod_$V($V a, $V b) {
  const $V r = fmod_$V(a, b);
  return (r != 0) & ((r < 0) != (b < 0)) ? r + b : r;
}""",
    "power": """
INLINE $V power_$V($V x, $T p) {
  if (p == ($T)0.5f) return sqrt_$V(x);
  if (p == ($T)-0.5f) return ($T)1 / sqrt_$V(x);
  return p == 1 ? x : p == 2 ? x * x : pow_$V(x, ($V)p);
}""",
}
# Rows of most widths end in a part of a vector, which AVX-512 moves in one instruction.
_MASKED = """
#if defined(NATIVE) && defined(__AVX512F__)
  if (n != WHOLE) return __builtin_ia32_{}ups512_mask((float *)(size_t)p, {}, (1 << MAX(n, 0)) - 1);
#endif"""
_NEEDS = {"mod": ("fmod",), "power": ("sqrt", "pow")}
# In PoCL 3, an infinity in one lane spoils the small arguments in the others.
_LANE_BY_LANE = ("sin", "cos")
_BINARY = ("pow", "fmod", "atan2")

_KEYS = """
/* A sparse gradient's keys: their count, a shift, then (row << shift | position), ascending. */
#define KEY_COUNT(keys) ((long)(keys)[0])
#define KEY_ROW(keys, k) ((long)((keys)[2 + (k)] >> (keys)[1]))
#define KEY_POSITION(keys, k) ((long)((keys)[2 + (k)] & ((1ul << (keys)[1]) - 1)))

INLINE long first_key_from(__global const ulong *keys, long low, long row) {
  const long count = KEY_COUNT(keys);
  long step = 1;
  for (; low + step <= count && KEY_ROW(keys, low + step - 1) < row; step *= 2) low += step;
  for (step /= 2; step; step /= 2)
    if (low + step <= count && KEY_ROW(keys, low + step - 1) < row) low += step;
  return low;
}

INLINE long end_of_run(__global const ulong *keys, long k) {
  const long row = KEY_ROW(keys, k++);
  return k < KEY_COUNT(keys) && KEY_ROW(keys, k) == row ? first_key_from(keys, k + 1, row + 1) : k;
}

INLINE long start_of_run(__global const ulong *keys, long k) {
  if (k >= KEY_COUNT(keys)) return KEY_COUNT(keys);
  return k ? end_of_run(keys, k - 1) : 0;
}

#define KEYS_AHEAD (width <= 32 ? 32 : width <= 64 ? 16 : 8)
#define PREFETCH_ROW(row, width) prefetch_bytes((size_t)(row), (width) * sizeof *(row))
INLINE void prefetch_bytes(size_t start, size_t count) {
  for (size_t line = start & -64; line < start + MIN(count, 512); line += 64) PREFETCH(line);
}"""


def block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), "}"]


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}{lanes}"


class Prelude:
    """Each method returns the name of a helper, and makes sure that it is defined."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._definitions: dict[str, str] = {}

    def text(self) -> str:
        parts = [_HEADER, _addressing(self.target), *self._definitions.values()]
        return "\n".join(parts) + "\n"

    def define(self, name: str, text: str) -> str:
        self._definitions.setdefault(name, text)
        return name

    def access(self, verb: str, scalar: str, lanes: int) -> str:
        """`verb` is "load" or "store"."""
        self._whole_vectors(scalar, lanes)
        return self._instantiate(verb, scalar, lanes)

    def _whole_vectors(self, scalar: str, lanes: int) -> None:
        """A GPU moves 16 bytes at once, and only if it knows them to be aligned."""
        if self.target.kind == "cpu":
            self._instantiate("unaligned", scalar, lanes)
        elif lanes * _SIZES[scalar] <= 16:
            self._instantiate("aligned", scalar, lanes)
        else:
            self._whole_vectors(scalar, lanes // 2)
            self._instantiate("halves", scalar, lanes)

    def function(self, name: str, dtype: DType, lanes: int) -> str:
        scalar = C_TYPES[dtype]
        for needed in _NEEDS.get(name, ()):
            self.function(needed, dtype, lanes)
        if name in _TEMPLATES:
            return self._instantiate(name, scalar, lanes)
        vector = vector_type(scalar, lanes)
        names = ("a", "b") if name in _BINARY else ("a",)
        if lanes == 1 or (lanes * dtype.itemsize <= 32 and name not in _LANE_BY_LANE):
            value = f"{name}({', '.join(names)})"
        else:
            half = self.function(name, dtype, lanes // 2)
            halves = (f"{half}({', '.join(f'{x}.{part}' for x in names)})" for part in ("lo", "hi"))
            value = f"({vector})({', '.join(halves)})"
        parameters = ", ".join(f"{vector} {x}" for x in names)
        return self._one_line(f"{name}_{vector}", vector, parameters, value)

    def combine(self, op: str, dtype: DType, lanes: int) -> str:
        """A reduction's operation on two values."""
        vector = vector_type(C_TYPES[dtype], lanes)
        value = "MAX(a, b)" if dtype == INT32 else OPERATIONS[op].c.format("a", "b")
        return self._one_line(f"{op}_{vector}", vector, f"{vector} a, {vector} b", value)

    def across_lanes(self, op: str, dtype: DType, lanes: int) -> str:
        scalar = C_TYPES[dtype]
        value = f"{self.combine(op, dtype, lanes // 2)}(x.lo, x.hi)"
        if lanes > 2:
            value = f"{self.across_lanes(op, dtype, lanes // 2)}({value})"
        return self._one_line(f"{op}_of_{scalar}{lanes}", scalar, f"{scalar}{lanes} x", value)

    def across_team(self, op: str, dtype: DType) -> str:
        """Every work-item of the group calls it, and gets the result for its team."""
        scalar, combine = C_TYPES[dtype], self.combine(op, dtype, 1)
        name = f"{op}_of_team_{scalar}"
        return self.define(
            name,
            f"""
INLINE {scalar} {name}(__local ulong *memory, int team, {scalar} x) {{
  __local {scalar} *shared = (__local {scalar} *)memory;
  const int item = get_local_id(0), member = item & (team - 1);
  shared[item] = x;
  for (int distance = team / 2; distance; distance /= 2) {{
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < distance) shared[item] = {combine}(shared[item], shared[item + distance]);
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
  x = shared[item - member];
  barrier(CLK_LOCAL_MEM_FENCE);
  return x;
}}""",
        )

    def lane_numbers(self, lanes: int) -> str:
        numbers = ", ".join(map(str, range(lanes)))
        return self.define(f"LANES{lanes}", f"#define LANES{lanes} (int{lanes})({numbers})")

    def keys(self) -> None:
        self.define("keys", _KEYS)

    def _one_line(self, name: str, result: str, parameters: str, value: str) -> str:
        return self.define(name, f"INLINE {result} {name}({parameters}) {{ return {value}; }}")

    def _instantiate(self, template: str, scalar: str, lanes: int) -> str:
        vector, wide = vector_type(scalar, lanes), scalar == "double"
        text = Template(_TEMPLATES[template]).substitute(
            T=scalar,
            V=vector,
            L=lanes,
            H=lanes // 2,
            F="" if wide else "f",
            M=vector_type("long" if wide else "int", lanes),
            MAX="LONG_MAX" if wide else "INT_MAX",
            MASKED_LOAD=_MASKED.format("load", "(float16)0") * (vector == "float16"),
            MASKED_STORE=_MASKED.format("store", "x") * (vector == "float16"),
        )
        return self.define(f"{template}_{vector}", text)


def _addressing(target: Target) -> str:
    if target.addressing == "host":
        return """\
/* Tables hold host addresses. */
#define BUFFER_PARAMETERS
#define BUFFERS
#define ADDRESS(entry) ((__global char *)(entry))"""
    slots = range(target.buffer_slots)
    return f"""\
/* A table entry is (the number of a buffer argument << {SLOT_SHIFT}) + a signed offset in bytes. */
#define BUFFER_PARAMETERS{_wrapped([f", __global char *b{slot}" for slot in slots], 4)}
#define BUFFERS{_wrapped([f", b{slot}" for slot in slots], 16)}
#define SLOT(entry) (((entry) + (1ul << {SLOT_SHIFT - 1})) >> {SLOT_SHIFT})
#define OFFSET(entry) ((long)((entry) - (SLOT(entry) << {SLOT_SHIFT})))
#define ADDRESS(entry) (buffer(SLOT(entry) BUFFERS) + OFFSET(entry))

INLINE __global char *buffer(int slot BUFFER_PARAMETERS) {{
  switch (slot) {{{_wrapped([f" case {slot}: return b{slot};" for slot in slots[1:]], 4, "")}
  }}
  return b0;
}}"""


def _wrapped(items: list[str], per_line: int, continuation: str = " \\") -> str:
    lines = ("".join(items[k : k + per_line]) for k in range(0, len(items), per_line))
    return "".join(f"{continuation}\n  {line}" for line in lines)
