"""The instructions of a kernel body as OpenCL C. Element values are vectors, the rest scalars."""

import math
from collections import Counter
from collections.abc import Iterable
from string import Formatter
from typing import Any

import numpy as np

from symopt.codegen import codecs
from symopt.codegen.kernel import Kernel, label_of
from symopt.codegen.passes.body import Instruction, Level, Store
from symopt.codegen.prelude import C_TYPES, STORAGE_TYPES, Prelude, vector_type
from symopt.graph.coding import BFLOAT16, BLOCK, FLOAT16
from symopt.graph.node import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from symopt.graph.operations import OPERATIONS

_INFIX = frozenset({"add", "sub", "mul", "div"})
_LONGEST_INLINED = 48
_MOST_SUMMED = 4096  # elements in a row
_SUMMED_IN_ALL = 65536  # they lie on the stack

_MERGE = """
INLINE {vector} {name}(__global const {scalar} *values, int n,
    long width, __global const ulong *keys, long first, long last) {{
  {vector} sum = 0;
  for (long k = first, i = 0; k < last; ++k) sum += {loaded};
  return sum;
}}"""

_SUM_REPEATS = """
INLINE void {name}({vector} *sum, __global const {scalar} *values,
    long width, __global const ulong *keys, long first, long last) {{
  for (long k = first; k < last; ++k) {{
    if (k + KEYS_AHEAD < last)
      PREFETCH_ROW(values + KEY_POSITION(keys, k + KEYS_AHEAD) * width, width);
    SWEEP(0, width, {lanes}, {lanes}, 1)
      sum[(ulong)i / {lanes}] = (k == first ? ({vector})0 : sum[(ulong)i / {lanes}]) + {loaded};
  }}
}}"""


def literal(value: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return str(int(value)) + ("" if dtype == BOOL else "l")
    with np.errstate(over="ignore"):
        rounded = dtype.type(value)
    if math.isfinite(rounded):
        text = str(rounded) + ("f" if dtype == FLOAT32 else "")
    else:
        name = "NAN" if math.isnan(rounded) else "-INFINITY" if rounded < 0 else "INFINITY"
        text = name if dtype == FLOAT32 else f"(double){name}"
    return f"({text})" if text[0] in "-(" else text


class Expressions:
    def __init__(self, kernel: Kernel, prelude: Prelude) -> None:
        self.kernel = kernel
        self.prelude = prelude
        self.lanes = kernel.lanes
        self.instructions = kernel.body.instructions
        body = kernel.body
        self._roots = {*body.predicate, *(k for s in body.stores for k in (s.value, *s.conditions))}
        self._uses = Counter(arg for each in self.instructions for arg in each.args)
        self._user = {arg: each for each in self.instructions for arg in each.args}
        self._text: dict[int, str] = {}

    def __getitem__(self, index: int) -> str:
        return self._text[index]

    def declare(self, indices: Iterable[int]) -> list[str]:
        lines = []
        for index in indices:
            each = self.instructions[index]
            if each.op == "scalar" and each.attr in self.kernel.literals:
                self._text[index] = literal(self.kernel.literals[each.attr], each.dtype)
                continue
            value = self._value(each)
            if self._is_inlined(index) and len(value) <= _LONGEST_INLINED:
                self._text[index] = f"({value})" if each.op in _INFIX else value
            else:
                lines.append(self.define(index, value))
        return lines

    def define(self, index: int, value: str) -> str:
        each = self.instructions[index]
        self._text[index] = f"{self._label(index) or 'v'}_{index}"
        return f"const {self.type(each.dtype, each.level)} {self[index]} = {value};"

    def type(self, dtype: DType, level: Level) -> str:
        return vector_type(C_TYPES[dtype], self.lanes if level is Level.ELEMENT else 1)

    def at(self, index: int, level: Level) -> str:
        """The value, spread over the lanes if `level` needs a vector. True is -1 in a vector."""
        each = self.instructions[index]
        if level is not Level.ELEMENT or each.level is Level.ELEMENT:
            return self[index]
        return f"({self.type(each.dtype, level)})({'-' * (each.dtype == BOOL)}{self[index]})"

    def select(self, mask: str, if_true: str, if_false: str, dtype: DType) -> str:
        if dtype == FLOAT64:
            mask = f"CONVERT({mask}, long{self.lanes})"
        return f"{mask} ? {if_true} : {if_false}"

    def store(self, store: Store) -> str:
        operand = self.kernel.body.operands[store.operand]
        pointer, value = self.kernel.operand_names[store.operand], self.at(store.value, store.level)
        lanes = 1 if store.level is Level.ROW else self.lanes
        if operand.blocks:
            sizes = f"{codecs.block_sizes(self.prelude)}({value}, n)"
            largest = f"{self.prelude.across_lanes('maximum', INT32, BLOCK)}({sizes})"
            return self.store_block(store, value, sizes, largest)
        if operand.storage in (BFLOAT16, FLOAT16):
            verb, noise = ("dither", f", {self._noise(store)}") if store.key else ("nearest", "")
            function = codecs.sixteen_bit(self.prelude, verb, operand.storage, lanes)
            value = f"{function}({value}{noise})"
        if store.level is Level.ROW:
            return f"{pointer}[row] = {value};"
        scalar = STORAGE_TYPES[operand.storage]
        if scalar not in ("float", "double"):
            value = f"CONVERT({'-' * (operand.storage == BOOL)}{value}, {scalar}{lanes})"
        return f"{self.prelude.access('store', scalar, lanes)}({pointer} + i, n, {value});"

    def store_block(self, store: Store, value: str, sizes: str, largest: str) -> str:
        kind = str(self.kernel.body.operands[store.operand].blocks)
        arguments = [self._block(store.operand), "n", value, sizes, largest, self._noise(store)]
        return f"{codecs.block_access(self.prelude, 'store', kind)}({', '.join(arguments)});"

    def _noise(self, store: Store) -> str:
        lanes, position = (1, "row") if store.level is Level.ROW else (self.lanes, "i")
        salt, step = (self[k] for k in store.key)
        return codecs.noise(self.prelude, lanes, salt, step, position, store.stream)

    def _block(self, number: int) -> str:
        """The addresses of the codes at `i`, and of their scale."""
        codes, scales = self.kernel.operand_names[number : number + 2]
        block = f"(ulong)i / {BLOCK}"
        if self.kernel.body.by_rows:
            block = f"row * ((width + {BLOCK - 1}) / {BLOCK}) + (ulong)(i - row * width) / {BLOCK}"
        return f"{codes} + i, {scales} + {block}"

    def _label(self, index: int) -> str | None:
        node = self.kernel.bindings[0].nodes.get(index)
        return None if node is None else label_of(node)

    def _is_inlined(self, index: int) -> bool:
        each, user = self.instructions[index], self._user.get(index)
        return (
            (each.op in _INFIX or each.op == "sqrt")
            and index not in self._roots
            and self._uses[index] == 1
            and user is not None
            and (user.op in _INFIX or user.op == "sqrt")
            and user.level is each.level
            and self._label(index) is None
        )

    def _value(self, each: Instruction) -> str:
        attr: Any = each.attr
        match each.op:
            case "scalar":
                return f"scalars->{self.kernel.fields[attr].name}"
            case "load" | "lookup":
                return self._load(each)
            case "one_hot":
                label = f"(int)({self[each.args[0]]} - (i - row * width))"
                return f"{self.prelude.lane_numbers(self.lanes)} == {label}"
            case "product":
                if self.kernel.target.kind == "gpu":
                    return "tile[(at - begin) / (GROUP_SIZE / team)]"
                return "tile[row - begin][(i - row_begin) / 16]"
            case "indexed_rows":
                keys = self.kernel.operand_names[attr]
                return f"{keys}_first < {keys}_last"
            case "merge":
                return self._merge(each)
            case "cast":
                return self._cast(each)
            case "narrowed":
                lanes = self.lanes if each.level is Level.ELEMENT else 1
                nearest = codecs.sixteen_bit(self.prelude, "nearest", attr, lanes)
                return self._decoded(attr, f"{nearest}({self[each.args[0]]})", lanes)
        return self._operation(each)

    def _cast(self, each: Instruction) -> str:
        value, kind = self[each.args[0]], self.type(each.dtype, each.level)
        if each.level is not Level.ELEMENT:
            return f"({kind}){value}"
        return f"CONVERT({'-' * (self.instructions[each.args[0]].dtype == BOOL)}{value}, {kind})"

    def _operation(self, each: Instruction) -> str:
        vector = each.level is Level.ELEMENT
        lanes = self.lanes if vector else 1
        spread = each.level if each.op not in _INFIX else Level.TENSOR
        args = [self.at(arg, spread) for arg in each.args]
        scalar = [self.instructions[arg].level is not Level.ELEMENT for arg in each.args]
        if each.op == "where":
            if scalar[0]:
                return f"{self[each.args[0]]} ? {args[1]} : {args[2]}"
            return self.select(args[0], args[1], args[2], each.dtype)
        if each.op == "pow" and vector and scalar[1]:
            power = self.prelude.function("power", each.dtype, lanes)
            return f"{power}({args[0]}, {self[each.args[1]]})"
        operation = OPERATIONS[each.op]
        helpers = {
            name: self.prelude.function(name, each.dtype, lanes)
            for _, name, _, _ in Formatter().parse(operation.c)
            if name and not name.isdigit() and name != "type"
        }
        value = operation.c.format(*args, type=self.type(each.dtype, each.level), **helpers)
        if vector and operation.kind == "test" and self.instructions[each.args[0]].dtype == FLOAT64:
            return f"CONVERT({value}, int{lanes})"
        return value

    def _load(self, each: Instruction) -> str:
        number: Any = each.attr
        operand, pointer = self.kernel.body.operands[number], self.kernel.operand_names[number]
        guards = [self[arg] for arg in each.args]
        row = f" + {guards.pop(0)} * width" if each.op == "lookup" else ""
        if each.level is not Level.ELEMENT:
            guards += ["live"] * (each.level is Level.ROW)
            index = self._index(number, "row") if each.level is Level.ROW else "0"
            value = self.element(operand.storage, pointer, index)
        elif operand.blocks:
            function = codecs.block_access(self.prelude, "load", operand.blocks)
            value = f"{function}({self._block(number)}, n)"
        elif operand.strides:
            elements = (
                self.element(operand.storage, pointer, self._index(number, f"(i + {k})"))
                for k in range(self.lanes)
            )
            kind, sign = self.type(each.dtype, each.level), "-" * (each.dtype == BOOL)
            value = f"({kind})({', '.join(sign + element for element in elements)})"
        else:
            position = "(i - row * width)" if operand.columns else "i"
            value = self.vector(operand.storage, f"{pointer}{row} + {position}")
        zero = f"({self.type(each.dtype, each.level)})0"
        return f"{' && '.join(guards)} ? {value} : {zero}" if guards else value

    def element(self, storage: DType, pointer: str, index: str) -> str:
        return self._decoded(storage, f"{pointer}[{index}]", 1)

    def vector(self, storage: DType, address: str) -> str:
        value = f"{self.prelude.access('load', STORAGE_TYPES[storage], self.lanes)}({address}, n)"
        if storage not in (FLOAT32, FLOAT64, INT64):
            value = f"CONVERT({value}, uint{self.lanes})"
        return self._decoded(storage, value, self.lanes)

    def _decoded(self, storage: DType, code: str, lanes: int) -> str:
        if storage in (BFLOAT16, FLOAT16):
            return f"{codecs.sixteen_bit(self.prelude, 'decode', storage, lanes)}({code})"
        return f"({code} != 0u)" if storage == BOOL else code

    def _index(self, number: int, position: str) -> str:
        name = self.kernel.operand_names[number][:-3]
        runs = range(self.kernel.body.operands[number].strides)
        if not runs:
            return position
        macro = f"{self.kernel.name}_{name}_index".upper()
        terms = " + ".join(
            f"(p) / tensor->{name}_inner{k} % tensor->{name}_extent{k} * tensor->{name}_stride{k}"
            for k in runs
        )
        self.prelude.define(macro, f"#define {macro}(p) ({terms})")
        return f"{macro}({position})"

    def sum_repeats(self) -> list[str]:
        """A CPU adds up a repeated row once, in order, where sweeps would each do it again."""
        lines = []
        merges = dict.fromkeys(each for each in self.instructions if each.op == "merge")
        for each in merges:
            vectors = max(min(_MOST_SUMMED, _SUMMED_IN_ALL // len(merges)) // self.lanes, 1)
            keys, values = (self.kernel.operand_names[k] for k in each.attr)
            name, arguments = self._merge_helper(_SUM_REPEATS, "sum_repeats", each)
            total = self._sum_name(each)
            lines += [
                f"{self.type(each.dtype, each.level)} {total}[{vectors}];",
                f"const int has_{total} = {keys}_last - {keys}_first > 1"
                f" && width <= {vectors * self.lanes};",
                f"if (has_{total}) {name}({total}, {values}, {arguments});",
            ]
        return lines

    def _merge(self, each: Instruction) -> str:
        values = self.kernel.operand_names[each.attr[1]]
        name, arguments = self._merge_helper(_MERGE, "merge", each)
        merged = f"{name}({values} + (i - row * width), n, {arguments})"
        if self.kernel.target.kind == "gpu":
            return merged
        total = self._sum_name(each)
        return f"has_{total} ? {total}[(ulong)(i - row * width) / {self.lanes}] : {merged}"

    def _sum_name(self, merge: Instruction) -> str:
        """Not after its values, which the gradients of several lookups may share."""
        return f"sum{self.instructions.index(merge)}"

    def _merge_helper(self, template: str, verb: str, each: Instruction) -> tuple[str, str]:
        """Its name, and its last arguments."""
        storage = self.kernel.body.operands[each.attr[1]].storage
        name, keys = f"{verb}_{storage.name}_{self.lanes}", self.kernel.operand_names[each.attr[0]]
        text = template.format(
            name=name,
            vector=self.type(each.dtype, each.level),
            scalar=STORAGE_TYPES[storage],
            lanes=self.lanes,
            loaded=self.vector(storage, "values + KEY_POSITION(keys, k) * width + i"),
        )
        return self.prelude.define(name, text), f"width, {keys}, {keys}_first, {keys}_last"
