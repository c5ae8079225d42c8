"""The narrow storage formats as C99 functions, printed from the formulas that kernels use."""

from collections.abc import Iterable

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import Function
from symopt.codegen.ir.values import UINT32, Value
from symopt.codegen.printers.c import Dialect, c_source
from symopt.graph import codecs
from symopt.graph.coding import NARROW, is_blocked
from symopt.graph.node import FLOAT32, Node

_TYPES = {"float32": "float", "int32": "int32_t", "uint32": "uint32_t"}
_FORMS = {
    "float_of_scalar": "(union {{ uint32_t from; float to; }}){{{0}}}.to",
    "bits_of_scalar": "(union {{ float from; uint32_t to; }}){{{0}}}.to",
}
_HELPERS = {
    "min_scalar": "INLINE $T $NAME($T a, $T b) { return a < b ? a : b; }",
    "max_scalar": "INLINE $T $NAME($T a, $T b) { return a > b ? a : b; }",
}
_C99 = Dialect(
    _TYPES,
    {},
    _FORMS,
    _HELPERS,
    lambda dtype, _: {"V": _TYPES[dtype.name], "N": dtype.name},
    "#ifndef INLINE\n#define INLINE static inline\n#endif",
    lambda function: (function.name, []),
)


def decoder_name(variable: Node) -> str | None:
    tensor = variable.tensor
    if tensor.storage not in NARROW:
        return None
    return f"read_{f'8bit_{tensor.kind}' if is_blocked(variable) else tensor.storage.name}"


def decoders_source(variables: Iterable[Node]) -> str:
    """A function of a code and its scale, for each format that these variables have."""
    formats = {name: node for node in variables if (name := decoder_name(node))}
    return c_source([_decoder(*each) for each in formats.items()], _C99) if formats else ""


def _decoder(name: str, variable: Node) -> Function:
    code, scale = ir.variable("code", UINT32), ir.variable("scale", UINT32)
    if is_blocked(variable):
        value = codecs.decode_8bit(ir, variable.tensor.kind, code, scale)
    else:
        value = codecs.SIXTEEN_BIT[variable.tensor.storage.name][0](ir, code)
    result = ir.rewritten(value, _without_bitcast, {})
    return Function(name, [], parameters=(code, scale), result=result)


def _without_bitcast(value: Value) -> Value:
    """C99 reinterprets bits through a union, which must name both types."""
    if value.op != "bitcast":
        return value
    (source,) = value.args
    bits = Value("bits_of", (source,), UINT32) if source.dtype == FLOAT32 else source
    if value.dtype == FLOAT32:
        return Value("float_of", (bits.astype(UINT32),), FLOAT32)
    return bits.astype(value.dtype)
