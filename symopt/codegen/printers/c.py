"""The printer of the C family. A block is a vector, in which true is -1; all else is a scalar."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np

from symopt.codegen.ir import statements as st
from symopt.codegen.ir.statements import Code, Function
from symopt.codegen.ir.values import TRUE, WHOLE, Access, Buffer, Value, is_const
from symopt.graph.node import BOOL, FLOAT32, INT32, INT64, DType

# Each operator with how tightly it binds. Those on bits always keep their parentheses.
_INFIX = {"mul": ("*", 4), "div": ("/", 4), "quotient": ("/", 4), "remainder": ("%", 4)}
_INFIX |= {"add": ("+", 3), "sub": ("-", 3), "less": ("<", 2), "less_equal": ("<=", 2)}
_INFIX |= {"equal": ("==", 2), "not_equal": ("!=", 2), "and": ("&", 1), "or": ("|", 1)}
_INFIX |= {"xor": ("^", 1), "shift_left": ("<<", 1), "shift_right": (">>", 1)}
_ATOM, _UNARY, _COMPARISON, _CHOICE = 6, 5, 2, 0


@dataclass(frozen=True)
class Dialect:
    """What differs between languages.

    A form spells an operation, with its operands as {0}, {1}. An operation with no form calls the
    helper of its name, and one with no helper either is a function of the maths library. A name
    that ends in `_scalar` or in a dtype's name is preferred where it applies. In all of them,
    `@name` is another helper, and `$X` is one of the `words`.
    """

    types: Mapping[str, str]  # by the name of the dtype
    spaces: Mapping[str, str]
    forms: Mapping[str, str]
    helpers: Mapping[str, str]
    # For a dtype and a kernel's lanes: $V (the type), $N (a name for it), $L and others.
    words: Callable[[DType, Any], dict[str, object]]
    header: str
    kernel: Callable[[Function], tuple[str, list[str]]]  # its signature and its first lines


def c_source(functions: list[Function], dialect: Dialect) -> str:
    printer = _Printer(dialect)
    texts = [printer.function(function) for function in functions]
    return "\n\n".join([dialect.header, *printer.helpers.values(), *texts]) + "\n"


def _block(header: str, lines: Iterable[str], end: str = "}") -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), end]


def _literal(number: Any, dtype: DType) -> str:
    if dtype.kind != "f":
        whole = int(number)
        return (hex(whole) if abs(whole) >= 4096 else str(whole)) + "u" * (dtype.kind == "u")
    with np.errstate(over="ignore"):
        rounded = dtype.type(number)
    if math.isfinite(rounded):
        return str(rounded) + "f" * (dtype == FLOAT32)
    name = "NOT_A_NUMBER" if math.isnan(rounded) else "-INFINITE" if rounded < 0 else "INFINITE"
    return name if dtype == FLOAT32 else f"(double){name}"


class _Printer:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._lanes: Any = 1
        self.helpers: dict[str, str] = {}
        self._filled: dict[tuple[str, DType, Any], str] = {}

    def function(self, function: Function) -> str:
        self._lanes = function.lanes
        body = self._code(function.body)
        if function.result is not None:
            parameters = ", ".join(
                self._pointer(x) + x.name if isinstance(x, Buffer) else f"{self._type(x)} {x.attr}"
                for x in function.parameters
            )
            signature = f"INLINE {self._type(function.result)} {function.name}({parameters})"
            return "\n".join(_block(signature, [*body, f"return {self._text(function.result)};"]))
        types, scalars = self._dialect.types, function.scalars
        assert scalars is not None
        columns = [f"{types['int64']} {name};" for name in function.columns]
        fields = [f"{types[scalars[name].name]} {name};" for name in scalars.names or ()]
        signature, start = self._dialect.kernel(function)
        parts = [
            _block("typedef struct", columns, f"}} {function.name}_tensor;"),
            _block("typedef struct", fields or ["int unused;"], f"}} {function.name}_scalars;"),
            _block(signature, start + body),
        ]
        return "\n\n".join(map("\n".join, parts))

    def _code(self, code: Code) -> list[str]:
        return [line for each in code for line in self._statement(each)]

    def _statement(self, each: st.Statement) -> list[str]:
        text = self._text
        match each:
            case st.Let(name, value, mutable):
                kind = "const " * (not mutable) + self._type(name)
                return [f"{kind} {name.attr} = {text(value, name.has_lanes)};"]
            case st.Assign(name, value):
                return [f"{name.attr} = {text(value, name.has_lanes)};"]
            case st.Store(predicate=predicate):
                return [f"if ({text(predicate)}) " * (predicate is not TRUE) + self._store(each)]
            case st.Do(effect):
                return [f"{text(effect)};"]
            case st.Bind(buffer, entry):
                kind = self._pointer(buffer)
                return [f"{kind}{buffer.name} = ({kind})ADDRESS({text(entry)});"]
            case st.Allocate(buffer, length):
                kind = self._fill("$V", buffer.dtype, bool(buffer.axes))
                return [
                    f"{self._dialect.spaces[buffer.space]}{kind} {buffer.name}[{text(length)}];"
                ]
            case st.If(condition, body, otherwise):
                lines = _block(f"if ({text(condition)})", self._code(body))
                return lines[:-1] + _block("} else", self._code(otherwise)) if otherwise else lines
            case st.While(condition, body):
                return _block(f"while ({text(condition)})", self._code(body))
            case st.For(name, begin, end, step, body, unroll):
                advance = f"++{name.attr}" if is_const(step, 1) else f"{name.attr} += {text(step)}"
                start = f"{self._type(name)} {name.attr} = {text(begin)}"
                header = f"for ({start}; {text(name < end)}; {advance})"
                return _block("UNROLL " * unroll + header, self._code(body))
        raise TypeError(f"The schedule left a {type(each).__name__}.")

    def _store(self, each: st.Store) -> str:
        buffer = each.access.buffer
        value = self._text(each.value, each.count is not None or bool(buffer.axes))
        if each.count is None:
            return f"{self._array(buffer)}[{self._text(each.index)}] = {value};"
        return self._move("store", each.access, each.index, each.count, value) + ";"

    def _move(self, verb: str, access: Access, index: Value, count: Value, *value: str) -> str:
        address = f"{access.buffer.name} + {self._operand(index, 3)}"
        if count is not WHOLE:
            return self._spell(
                f"{verb}_part", access.buffer.dtype, True, address, self._text(count), *value
            )
        return self._spell(
            verb + "_aligned" * access.aligned, access.buffer.dtype, True, address, *value
        )

    def _pointer(self, buffer: Buffer) -> str:
        scalar = self._dialect.types[buffer.dtype.name]
        return f"{self._dialect.spaces[buffer.space]}{'const ' * (not buffer.writable)}{scalar} *"

    def _array(self, buffer: Buffer) -> str:
        is_plain = buffer.space == "global" or buffer.axes
        return buffer.name if is_plain else f"(({self._pointer(buffer)}){buffer.name})"

    def _type(self, value: Value) -> str:
        return self._fill("$V", value.dtype, value.has_lanes)

    def _fill(self, template: str, dtype: DType, vector: bool, **more: object) -> str:
        dtype, lanes = INT32 if dtype == BOOL else dtype, self._lanes if vector else 1
        key = (template, dtype, lanes)
        if more or key not in self._filled:
            words = self._dialect.words(dtype, lanes) | {"T": self._dialect.types[dtype.name]}
            if vector and "types" in self._dialect.helpers and f"types_{lanes}" not in self.helpers:
                self.helpers[f"types_{lanes}"] = Template(
                    self._dialect.helpers["types"]
                ).substitute(words)
            text = re.sub(r"@(\w+)", lambda m: self._helper(m[1], dtype, vector), template)
            self._filled[key] = Template(text).substitute(words | more)
        return self._filled[key]

    def _choose(
        self, table: Mapping[str, str], name: str, dtype: DType, vector: bool
    ) -> str | None:
        keys = (f"{name}_{dtype.name}", name) if vector else (f"{name}_scalar",)
        return next((table[key] for key in keys if key in table), None)

    def _helper(self, name: str, dtype: DType, vector: bool) -> str:
        called, helpers = f"{name}_{self._fill('$N', dtype, vector)}", self._dialect.helpers
        if called not in self.helpers:
            arity = "binary" if name in ("pow", "fmod", "atan2") else "unary"
            template = self._choose(helpers, name, dtype, vector) or helpers[arity]
            self.helpers[called] = self._fill(template, dtype, vector, NAME=called, OP=name)
        return called

    def _spell(self, op: str, dtype: DType, vector: bool, *operands: str) -> str:
        forms = self._dialect.forms
        form = self._choose(forms, op, dtype, vector)
        if form is None and (vector or f"{op}_scalar" in self._dialect.helpers):
            return f"{self._helper(op, dtype, vector)}({', '.join(operands)})"
        if form is None:
            return f"{self._fill(forms['library'], dtype, False, OP=op)}({', '.join(operands)})"
        return self._fill(form, dtype, vector).format(*operands)

    def _text(self, value: Value, vector: bool = False) -> str:
        return self._operand(value, _CHOICE, vector)

    def _operand(self, value: Value, least: int, vector: bool = False) -> str:
        """In parentheses if it binds less than `least`, and in every lane if `vector`."""
        if vector and not value.has_lanes:
            scalar = f"-{self._operand(value, _ATOM)}" if value.dtype == BOOL else self._text(value)
            return self._spell("spread", value.dtype, True, scalar)
        text, binding = self._expression(value)
        return text if binding >= least else f"({text})"

    def _expression(self, value: Value) -> tuple[str, int]:
        args, dtype, vector, attr = value.args, value.dtype, value.has_lanes, value.attr
        if value.op in _INFIX:
            return self._infix(value)
        match value.op:
            case "const":
                text = _literal(attr, dtype)
                return text, _UNARY - 1 if text[0] in "-(" else _ATOM
            case "variable":
                return str(attr), _ATOM
            case "column" | "field":
                table = "tensors" if value.op == "column" else "scalars"
                entry = f"{table}[{self._text(args[0])}].{attr}"
                further = args[1:] and not is_const(args[1], 0)
                return f"(&{entry})[{self._text(args[1])}]" if further else entry, _ATOM
            case "lanes":
                return self._fill("$L", INT32, True), _ATOM
            case "load" | "load_block":
                return self._load(value)
            case "across":  # a thread has one row
                return self._expression(args[0])
            case "call" if isinstance(attr, tuple):
                return f"{attr[0]}({', '.join([attr[1].name, *map(self._text, args)])})", _ATOM
            case "prefetch":
                address = f"{value.access.buffer.name} + {self._operand(args[0], 3)}"
                return f"PREFETCH({address}, {self._text(args[1])})", _ATOM
            case "barrier":
                return self._spell(f"{attr}_barrier", dtype, False), _ATOM
            case "inside":
                return f"{self._spell('lane', INT32, True)} < {self._operand(args[0], 3)}", 2
            case "neg" | "not":
                sign = "-" if value.op == "neg" else "!" if dtype == BOOL and not vector else "~"
                return sign + self._operand(args[0], _ATOM), _UNARY
            case "where":
                return self._where(value)
            case "cast" if not vector:
                return f"({self._type(value)}){self._operand(args[0], _UNARY)}", _UNARY
            case "first_lane":
                return self._spell(value.op, dtype, True, self._operand(args[0], _ATOM)), _ATOM
        return self._spell(value.op, dtype, vector, *(self._text(x, vector) for x in args)), _ATOM

    def _infix(self, value: Value) -> tuple[str, int]:
        (sign, binding), (a, b) = _INFIX[value.op], value.args
        masks = value.has_lanes and a.dtype == BOOL
        least = (binding, binding + 1) if binding > 2 else (3, 3) if binding == 2 else (4, 4)
        if a.op == value.op and value.op in ("and", "or"):
            least = (binding, least[1])
        if a.dtype == BOOL and not value.has_lanes and value.op == "and":
            sign = "&&"
        text = f"{self._operand(a, least[0], masks)} {sign} {self._operand(b, least[1], masks)}"
        if value.has_lanes and value.dtype == BOOL and a.dtype.itemsize == 8:
            return self._spell("cast", INT32, True, text), _ATOM
        return text, binding

    def _where(self, value: Value) -> tuple[str, int]:
        condition, *choices = value.args
        if not condition.has_lanes:
            texts = (self._operand(x, _CHOICE + 1, value.has_lanes) for x in choices)
            return "{} ? {} : {}".format(self._operand(condition, _COMPARISON), *texts), _CHOICE
        mask = self._text(condition)
        mask = self._spell("cast", INT64, True, mask) if value.dtype.itemsize == 8 else mask
        return self._spell(
            "select", value.dtype, True, mask, *(self._text(x, True) for x in choices)
        ), _ATOM

    def _load(self, value: Value) -> tuple[str, int]:
        (index, predicate, *count), buffer = value.args, value.access.buffer
        if count:
            text = self._move("load", value.access, index, count[0])
        elif index.has_lanes:
            text = self._spell("gather", buffer.dtype, True, buffer.name, self._text(index))
        else:
            text = f"({self._type(value)})" * (buffer.dtype != value.dtype)
            text += f"{self._array(buffer)}[{self._text(index)}]"
        if predicate is TRUE:
            return text, _UNARY
        zero = self._text(Value("const", (), value.dtype, attr=0), value.has_lanes)
        return f"{self._operand(predicate, _COMPARISON)} ? {text} : {zero}", _CHOICE
