"""The host's scalar arithmetic as C99, printed from the instructions that Python runs."""

from string import Formatter
from typing import Protocol, runtime_checkable

from symopt.codegen.passes.hoisting import HOST_LEAVES, HostBatch, HostInstruction
from symopt.codegen.passes.kernel import label_of
from symopt.codegen.printers.text import real, string
from symopt.graph.node import BOOL, FLOAT32, FLOAT64, INT32, INT64, Node
from symopt.graph.operations import OPERATIONS

# The member of `symopt_value` that holds each dtype.
MEMBERS = {FLOAT64: "f64", FLOAT32: "f32", INT64: "i64", INT32: "i32", BOOL: "flag"}
_TYPES = {FLOAT64: "double", FLOAT32: "float", INT64: "int64_t", INT32: "int32_t", BOOL: "int"}

# C has every function of the table of operations but `mod`, whose result has the divisor's sign.
MOD = """\
static double mod(double a, double b) {
  const double rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}"""


class _Interval(Protocol):
    least: float
    most: float
    text: str


@runtime_checkable
class RangeCheck(Protocol):
    """The one kind of `check` that needs no Python."""

    label: str
    interval: _Interval


def needs_python(each: HostInstruction | Node) -> bool:
    return each.op == "call" or (each.op == "check" and not isinstance(each.attr, RangeCheck))


def batch_function(name: str, batch: HostBatch) -> str:
    leaves = iter(enumerate(batch.leaves[0]))
    names: list[str] = []
    lines = ["(void)refusal;"]
    for index, each in enumerate(batch.instructions):
        args = [names[arg] for arg in each.args]
        if each.op == "check":
            lines += _check(each.attr, args[0])
            names.append(args[0])
            continue
        if each.op in HOST_LEAVES:
            position, leaf = next(leaves)
            label, value = label_of(leaf) or each.op, f"in[{position}].{MEMBERS[each.dtype]}"
        else:
            label, value = "x", _expression(each, args)
        names.append(f"{label}_{index}")
        lines.append(f"const {_TYPES[each.dtype]} {names[-1]} = {value};")
    for position, index in enumerate(batch.results):
        lines.append(
            f"out[{position}].{MEMBERS[batch.instructions[index].dtype]} = {names[index]};"
        )
    header = f"int {name}(const symopt_value *in, symopt_value *out, symopt_refusal *refusal)"
    return "\n".join([f"{header} {{", *(f"  {line}" for line in [*lines, "return 0;"]), "}"])


def _check(within: object, value: str) -> list[str]:
    assert isinstance(within, RangeCheck)
    least, most = map(real, (within.interval.least, within.interval.most))
    texts = f"{string(within.label)}, {string(within.interval.text)}"
    return [
        f"if (!({least} <= {value} && {value} <= {most})) {{",
        f"  *refusal = (symopt_refusal){{{texts}, {value}}};",
        "  return 1;",
        "}",
    ]


def _expression(each: HostInstruction, args: list[str]) -> str:
    if each.op == "cast":
        return f"{args[0]} != 0" if each.dtype == BOOL else f"({_TYPES[each.dtype]}){args[0]}"
    template, suffix = OPERATIONS[each.op].c, "f" * (each.dtype == FLOAT32 and each.op != "mod")
    functions = {field: f"{field}{suffix}" for _, field, *_ in Formatter().parse(template) if field}
    return template.format(*args, **functions | {"type": _TYPES[each.dtype]})
