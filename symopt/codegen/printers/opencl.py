"""The dialect of OpenCL C 1.2."""

from symopt.codegen.ir.statements import Function, values_in
from symopt.codegen.printers.c import Dialect, c_source
from symopt.codegen.target import SLOT_SHIFT, Target
from symopt.graph.node import FLOAT32, FLOAT64, DType

_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long"}
_TYPES |= {"uint8": "uchar", "uint16": "ushort", "uint32": "uint"}

_HEADER = """\
#pragma OPENCL FP_CONTRACT OFF

/* Some CPU drivers call their built-ins out of line, and pass 64-byte vectors to them wrongly. */
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define NATIVE
#define CONVERT(x, type) __builtin_convertvector(x, type)
#define PREFETCH(p, bytes) __builtin_prefetch((const void *)((size_t)(p) + (bytes)))
#else
#define CONVERT(x, type) convert_##type(x)
#define PREFETCH(p, bytes) prefetch((__global const char *)(p) + (bytes), 1)
#endif
#ifdef __AVX512F__
#define REGISTER_BYTES 2048
#else
#define REGISTER_BYTES 512
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INFINITE INFINITY
#define NOT_A_NUMBER NAN
"""

_FORMS = {
    "library": "$OP",
    "spread": "($V)({0})",
    "lane": "($V)($NUMBERS)",
    "cast": "CONVERT({0}, $V)",
    "bitcast": "as_$V({0})",
    "bitcast_scalar": "as_$V({0})",
    "abs_scalar": "fabs({0})",
    "first_lane": "{0}.s0",
    "free_registers_scalar": "(void)0",
    "register_bytes_scalar": "REGISTER_BYTES",
    "thread_scalar": "(int)get_local_id(0)",
    "worker_scalar": "(long)get_group_id(0)",
    "workers_scalar": "(long)get_num_groups(0)",
    "full_barrier_scalar": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    "take_ticket_scalar": "atomic_inc((volatile __global uint *)ADDRESS(tickets_at))",
    "reset_tickets_scalar": "atomic_xchg((volatile __global uint *)ADDRESS(tickets_at), 0)",
    "local_barrier_scalar": "barrier(CLK_LOCAL_MEM_FENCE)",
    "global_barrier_scalar": "barrier(CLK_GLOBAL_MEM_FENCE)",
    "min_scalar": "MIN({0}, {1})",
    "max_scalar": "MAX({0}, {1})",
}

_IN_PIECES = """\
INLINE $V $NAME({parameters}) {{
  UNROLL for (int k = 0; k < sizeof a / sizeof({piece}); ++k)
    (({piece} *)&a)[k] = $OP({arguments});
  return a;
}}"""
_UNARY = _IN_PIECES.format(parameters="$V a", piece="$P", arguments="(($P *)&a)[k]")

# $W is the type that a block is computed in, and $P the largest piece that built-ins take.
_HELPERS = {
    "load": """\
INLINE $W $NAME(__global const $T *p) {
#ifdef NATIVE
  typedef $V __attribute__((aligned(1))) unaligned;
  return CONVERT(*(__global const unaligned *)p, $W);
#else
  return CONVERT(vload$L(0, p), $W);
#endif
}""",
    "store": """\
INLINE void $NAME(__global $T *p, $W x) {
#ifdef NATIVE
  typedef $V __attribute__((aligned(1))) unaligned;
  *(__global unaligned *)p = CONVERT(x, $V);
#else
  vstore$L(CONVERT(x, $V), 0, p);
#endif
}""",
    "load_aligned": """\
INLINE $W $NAME(__global const $T *p) { return CONVERT(*(__global const $V *)p, $W); }""",
    "store_aligned": """\
INLINE void $NAME(__global $T *p, $W x) { *(__global $V *)p = CONVERT(x, $V); }""",
    "load_part": """\
INLINE $W $NAME(__global const $T *p, int n) {$MASKED_LOAD
  $V x = 0;
  UNROLL for (int k = 0; k < $L; ++k) if (k < n) (($T *)&x)[k] = p[k];
  return CONVERT(x, $W);
}""",
    "store_part": """\
INLINE void $NAME(__global $T *p, int n, $W x) {$MASKED_STORE
  const $V stored = CONVERT(x, $V);
  UNROLL for (int k = 0; k < $L; ++k) if (k < n) p[k] = (($T *)&stored)[k];
}""",
    "gather": """\
INLINE $W $NAME(__global const $T *p, long$L at) {
  $V x;
  UNROLL for (int k = 0; k < $L; ++k) (($T *)&x)[k] = p[((long *)&at)[k]];
  return CONVERT(x, $W);
}""",
    "select": "INLINE $V $NAME($M mask, $V a, $V b) { return mask ? a : b; }",
    "min": "INLINE $V $NAME($V a, $V b) { return MIN(a, b); }",
    "max": "INLINE $V $NAME($V a, $V b) { return MAX(a, b); }",
    "evens": "INLINE $V $NAME($V a, $V b) { return ($V)(a.even, b.even); }",
    "odds": "INLINE $V $NAME($V a, $V b) { return ($V)(a.odd, b.odd); }",
    "abs": "INLINE $V $NAME($V x) { return as_$V(as_$M(x) & $MAGNITUDE); }",
    "fma": """\
INLINE $V $NAME($V a, $V b, $V c) {
#pragma OPENCL FP_CONTRACT ON
  return a * b + c;
}""",
    "sqrt": """\
INLINE $V $NAME($V x) {
#ifdef NATIVE
  UNROLL for (int k = 0; k < $L; ++k) (($T *)&x)[k] = __builtin_sqrt$F((($T *)&x)[k]);
  return x;
#else
  return sqrt(x);
#endif
}""",
    "unary": _UNARY,
    "binary": _IN_PIECES.format(
        parameters="$V a, $V b", piece="$P", arguments="(($P *)&a)[k], (($P *)&b)[k]"
    ),
    # In PoCL 3, an infinity in one lane spoils the small arguments in the others.
    **dict.fromkeys(("sin", "cos"), _UNARY.replace("$P", "$T")),
}

# Rows of most widths end in a part of a vector, which AVX-512 moves in one instruction.
_MASKED = """
#if defined(NATIVE) && defined(__AVX512F__)
  return __builtin_ia32_{}ups512_mask((float *)(size_t)p, {}, (1 << n) - 1);
#endif"""


def _words(dtype: DType, lanes: int) -> dict[str, object]:
    scalar, count, wide = _TYPES[dtype.name], str(lanes) * (lanes > 1), dtype.itemsize == 8
    is_masked = (dtype, lanes) == (FLOAT32, 16)
    return {
        "V": scalar + count,
        "N": scalar + count,
        "L": lanes,
        "W": (scalar if dtype.itemsize >= 4 else "uint") + count,
        "M": ("long" if wide else "int") + count,
        "P": f"{scalar}{min(lanes, 32 // dtype.itemsize)}",
        "F": "" if wide else "f",
        "MAGNITUDE": "LONG_MAX" if wide else "INT_MAX",
        "NUMBERS": ", ".join(map(str, range(lanes))),
        "MASKED_LOAD": _MASKED.format("load", "(float16)0") * is_masked,
        "MASKED_STORE": _MASKED.format("store", "x") * is_masked,
    }


def _addressing(target: Target) -> str:
    if target.addressing == "host":
        return """\
/* Tables hold host addresses. */
#define BUFFER_PARAMETERS
#define FIND_BUFFERS
#define ADDRESS(entry) ((__global char *)(entry))
#define TABLE ADDRESS"""
    slots, on_gpu = range(target.buffer_slots), target.kind == "gpu"
    fill = _wrapped([f" buffers[{slot}] = b{slot};" for slot in slots])
    if on_gpu:
        fill = f" if (get_local_id(0) == 0) {{{fill} }} \\\n  barrier(CLK_LOCAL_MEM_FENCE);"
    return f"""\
/* A table entry is (the number of a buffer argument << {SLOT_SHIFT}) + a signed offset in bytes. */
#define BUFFER_PARAMETERS{_wrapped([f", __global char *b{slot}" for slot in slots])}
#define FIND_BUFFERS __global char *{"__local " * on_gpu}buffers[{len(slots)}];{fill}
#define SLOT(entry) (((entry) + (1l << {SLOT_SHIFT - 1})) >> {SLOT_SHIFT})
#define OFFSET(entry) ((long)((ulong)(entry) << {64 - SLOT_SHIFT}) >> {64 - SLOT_SHIFT})
#define ADDRESS(entry) (buffers[SLOT(entry)] + OFFSET(entry))
#define TABLE(entry) (b0 + (entry))"""


def _wrapped(items: list[str]) -> str:
    return "".join(f" \\\n  {''.join(items[k : k + 4])}" for k in range(0, len(items), 4))


def _kernel(function: Function) -> tuple[str, list[str]]:
    """It does the table's rows [first, last). The tables lie in the first buffer."""
    name = function.name
    signature = (
        f"__attribute__((reqd_work_group_size({function.threads}, 1, 1)))\n__kernel void {name}(\n"
        "    long tensors_at, long scalars_at, long tickets_at, int first, int last"
        " BUFFER_PARAMETERS)"
    )
    tables = []
    for row, table in (("tensor", "tensors"), ("scalars", "scalars")):
        pointer = f"__global const {name}_{row} *"
        tables.append(f"{pointer}{table} = ({pointer})TABLE({table}_at);")
    return signature, ["FIND_BUFFERS", *tables]


def opencl_source(functions: list[Function], target: Target) -> str:
    header = f"/* Generated by symopt for the {target.kind.upper()} schedule. */\n"
    if any(x.dtype == FLOAT64 for function in functions for x in values_in(function.body)):
        header += "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
    spaces = {"global": "__global ", "local": "__local ", "private": ""}
    header += f"{_HEADER}\n{_addressing(target)}"
    return c_source(functions, Dialect(_TYPES, spaces, _FORMS, _HELPERS, _words, header, _kernel))
