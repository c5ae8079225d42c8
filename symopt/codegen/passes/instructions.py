"""Lowering, inside the loops: the instructions and stores of a kernel body as IR."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.keys import Keys
from symopt.codegen.ir.statements import Code, Let, Reduce, Run, Store, SumRun, Sweep
from symopt.codegen.ir.values import GROUPS, LANE, LANES, ROWS, UINT32, Access, Buffer, Value
from symopt.codegen.passes.body import Instruction, Level, Write
from symopt.codegen.passes.kernel import Kernel, label_of
from symopt.codegen.passes.primitives import elementwise
from symopt.graph import codecs
from symopt.graph.node import BOOL, INT32, INT64, DType

AXES = {Level.TENSOR: ir.UNIFORM, Level.ROW: ROWS, Level.ELEMENT: ROWS | LANES}

TENSOR = ir.variable("t", INT32)
ROW, LIVE = ir.variable("row", INT64, ROWS), ir.variable("live", BOOL, ROWS)
ROW_START, WIDTH = ir.variable("row_start", INT64, ROWS), ir.variable("width")
BEGIN, END, LEFT = ir.variable("begin"), ir.variable("end"), ir.variable("left")

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "sqrt"})
_RUN = ("inner", "extent", "stride")
_MOST_INLINED = 4  # operations in one line of source


class Instructions:
    """Within a sweep, the index counts columns if the kernel goes by rows, and else elements."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._body = kernel, kernel.body
        body, self._instructions = kernel.body, kernel.body.instructions
        self.buffers = list(map(self._buffer, range(len(body.operands))))
        self.runs = {
            number: Run(
                Keys.of(buffer),
                *(ir.variable(f"{buffer.name}_{end}", INT64, ROWS) for end in ("first", "last")),
            )
            for number, buffer in enumerate(self.buffers)
            if kernel.bindings[0].places[number].kind == "keys"
        }
        self._roots = {*body.predicate, *(k for w in body.stores for k in (w.value, *w.conditions))}
        self._uses = Counter(arg for each in self._instructions for arg in each.args)
        self._user = {arg: each for each in self._instructions for arg in each.args}
        self._values: dict[int, Value] = {}
        self._lengths: dict[int, int] = {}  # of the values that are not named
        self._noise_keys: dict[Write, tuple[Value, Value]] = {}

    def __getitem__(self, index: int) -> Value:
        return self._values[index]

    def name(self, index: int) -> Value:
        """A variable for the result of an instruction."""
        each = self._instructions[index]
        name = f"{self._label(index) or 'v'}_{index}"
        self._values[index] = ir.variable(name, each.dtype, AXES[each.level])
        return self[index]

    def define(self, indices: Iterable[int], sweep: Sweep | None = None) -> Code:
        code: Code = []
        for index in indices:
            each = self._instructions[index]
            if each.op == "scalar" and each.attr in self._kernel.literals:
                self._values[index] = ir.const(self._kernel.literals[each.attr], each.dtype)
            elif each.op == "merge" and sweep is not None:
                code.append(self._sum_of_run(index, sweep))
            else:
                value = self._value(each, sweep)
                length = 1 + sum(self._lengths.get(arg, 0) for arg in each.args)
                if length < _MOST_INLINED and self._is_inlined(index):
                    self._values[index], self._lengths[index] = value, length
                else:
                    code.append(Let(self.name(index), value))
        return code

    def noise_keys(self) -> Code:
        code: Code = []
        for write in (write for write in self._body.stores if write.key):
            salt, step = (self[k] for k in write.key)
            name = self.buffers[write.operand].name.removesuffix("_at")
            key = (ir.variable(f"{name}_factor", UINT32), ir.variable(f"{name}_term", UINT32))
            code += map(Let, key, codecs.noise_key(salt, step, write.stream))
            self._noise_keys[write] = key
        return code

    def stores(self, writes: list[Write], sweep: Sweep | None = None) -> Code:
        """8-bit state comes last, with all of its reductions side by side."""
        code: Code = []
        maxima: Code = []
        encodings: Code = []
        for write in writes:
            operand, buffer = self._body.operands[write.operand], self.buffers[write.operand]
            value, predicate = self[write.value], ir.all_of(*(self[k] for k in write.conditions))
            index, count = (ROW, None) if sweep is None else (self._element(sweep), sweep.count)
            random = self._noise(write, index, sweep)
            if operand.blocks is None or sweep is None:
                value = _encoded(value, operand.storage, random)
                code.append(Store(Access(buffer), index, value, predicate, count))
                continue
            name = buffer.name.removesuffix("_at")
            size = ir.variable(f"{name}_size", INT32, ROWS | LANES)
            largest = ir.variable(f"{name}_largest", INT32, ROWS | GROUPS)
            scale = ir.variable(f"{name}_scale", UINT32, ROWS | GROUPS)
            coded = codecs.encode_8bit(ir, operand.blocks, value, size, scale, random)
            code.append(Let(size, ir.where(ir.inside(sweep.count), codecs.size_of(value), 0)))
            maxima.append(Reduce(largest, "maximum", size, "group"))
            encodings += [
                Let(scale, codecs.scale_of(ir, largest)),
                Store(Access(buffer), index, coded, predicate, count),
                Store(
                    Access(self.buffers[write.operand + 1]), self._group(sweep), scale, predicate
                ),
            ]
        return code + maxima + encodings

    def element_at(self, number: int, index: Value) -> Value:
        return self._decoded(number, ir.load(self.buffers[number], index))

    def block_at(self, number: int, first: Value, count: Value) -> Value:
        return self._decoded(number, ir.load_block(self.buffers[number], first, count))

    def _buffer(self, number: int) -> Buffer:
        body, operand = self._body, self._body.operands[number]
        written = {write.operand for write in body.stores}
        written |= {k + 1 for k in written if body.operands[k].blocks}
        dtype = operand.storage
        if self._kernel.bindings[0].places[number].kind == "keys":
            dtype = INT64
        elif dtype.itemsize < 4:
            dtype = np.dtype(f"u{dtype.itemsize}")
        buffer = Buffer(self._kernel.operand_names[number], dtype, writable=number in written)
        if any(each.op == "merge" and each.attr[1] == number for each in body.instructions):
            return buffer._replace(walk="keys")
        if operand.level is Level.TENSOR or operand.columns or operand.strides:
            return buffer
        return buffer._replace(walk="rows" if operand.level is Level.ROW else "elements")

    def _label(self, index: int) -> str | None:
        node = self._kernel.bindings[0].nodes.get(index)
        return None if node is None else label_of(node)

    def _is_inlined(self, index: int) -> bool:
        each, user = self._instructions[index], self._user.get(index)
        return (
            each.op in _ARITHMETIC
            and index not in self._roots
            and self._uses[index] == 1
            and user is not None
            and user.op in _ARITHMETIC
            and user.level is each.level
            and self._label(index) is None
        )

    def _value(self, each: Instruction, sweep: Sweep | None) -> Value:
        args = [self[arg] for arg in each.args]
        match each.op:
            case "scalar":
                field = self._kernel.fields[each.attr]
                return Value("field", (TENSOR,), field.dtype, attr=field.name).astype(each.dtype)
            case "load":
                return ir.guarded(self._load(each.attr, sweep), ir.all_of(*args))
            case "lookup" if sweep is not None:
                looked_up = self.block_at(each.attr, args[0] * WIDTH + sweep.index, sweep.count)
                return ir.guarded(looked_up, ir.all_of(*args[1:]))
            case "one_hot" if sweep is not None:
                return ir.equal(LANE, (args[0] - sweep.index).astype(INT32))
            case "product" if sweep is not None:
                return Value("tile", (ROW - BEGIN, sweep.index - LEFT), each.dtype, ROWS | LANES)
            case "position":
                own = ROW if sweep is None else LANE.astype(INT64) + self._element(sweep)
                return _through_runs(own, args)
            case "window":
                return self._window(each.attr, *args)
            case "random":
                return codecs.uniform(*args)  # type: ignore[no-any-return]
            case "indexed_rows":
                return self.runs[each.attr].first < self.runs[each.attr].last
            case "cast":
                return args[0].astype(each.dtype)
            case "narrowed":
                decode, encode = codecs.SIXTEEN_BIT[each.attr.name]
                return decode(ir, encode(ir, args[0], None))  # type: ignore[no-any-return]
        return elementwise(each.op, args)

    def _load(self, number: int, sweep: Sweep | None) -> Value:
        operand, buffer = self._body.operands[number], self.buffers[number]
        if operand.level is Level.TENSOR:
            return self.element_at(number, ir.ZERO)
        if operand.level is Level.ROW or sweep is None:
            return ir.guarded(self.element_at(number, self._strided(number, ROW)), LIVE)
        first = sweep.index if operand.columns else self._element(sweep)
        if operand.strides and operand.columns:
            first = self._strided(number, ROW) + first
        elif operand.strides:
            return self.element_at(number, self._strided(number, LANE.astype(INT64) + first))
        if operand.blocks is None:
            return self.block_at(number, first, sweep.count)
        codes = ir.load_block(buffer, first, sweep.count)
        scale = ir.load(self.buffers[number + 1], self._group(sweep))
        return codecs.decode_8bit(ir, operand.blocks, codes, scale)  # type: ignore[no-any-return]

    def _window(self, number: int, position: Value, *args: Value) -> Value:
        rows, width, source_width, shift, *given = args
        column = position % width + shift
        is_inside = (column > -1) & (column < source_width)
        index = ir.where(is_inside, position // width % rows * source_width + column, 0)
        element = ir.guarded(self.element_at(number, index), ir.all_of(*given))
        return is_inside & element if element.dtype == BOOL else ir.where(is_inside, element, -0.0)

    def _decoded(self, number: int, code: Value) -> Value:
        storage = self._body.operands[number].storage
        if storage.itemsize == 2:
            return codecs.SIXTEEN_BIT[storage.name][0](ir, code)  # type: ignore[no-any-return]
        return code.astype(BOOL) if storage == BOOL else code

    def _strided(self, number: int, position: Value) -> Value:
        name, runs = (
            self.buffers[number].name.removesuffix("_at"),
            self._body.operands[number].strides,
        )
        columns = (f"{name}_{part}{run}" for run in range(runs) for part in _RUN)
        return _through_runs(position, [ir.column(column, TENSOR) for column in columns])

    def _element(self, sweep: Sweep) -> Value:
        return ROW_START + sweep.index if self._body.by_rows else sweep.index

    def _group(self, sweep: Sweep) -> Value:
        """Where the scale of 8-bit state lies. Groups stay within rows."""
        group = Value("group", (sweep.index,), INT64, GROUPS)
        return ROW * ir.ceiling(WIDTH, codecs.GROUP) + group if self._body.by_rows else group

    def _noise(self, write: Write, index: Value, sweep: Sweep | None) -> Value | None:
        if not write.key:
            return None
        offsets = ir.const(0, UINT32) if sweep is None else LANE.view(UINT32)
        key = self._noise_keys[write]
        return codecs.noise(key, write.stream, index.astype(UINT32), offsets)  # type: ignore[no-any-return]

    def _sum_of_run(self, index: int, sweep: Sweep) -> SumRun:
        keys, values = self._instructions[index].attr
        run, key = self.runs[keys], ir.variable("key", INT64, ROWS)
        term = self.block_at(values, run.keys.position(key) * WIDTH + sweep.index, sweep.count)
        return SumRun(self.name(index), run, key, term)


def _through_runs(position: Value, runs: list[Value]) -> Value:
    """The element of a broadcast or transposed value that lies at `position` of the pass."""
    index = ir.ZERO if runs else position
    for inner, extent, stride in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
        index = index + position // inner % extent * stride
    return index


def _encoded(value: Value, storage: DType, random: Value | None) -> Value:
    if storage.itemsize == 2:
        return codecs.SIXTEEN_BIT[storage.name][1](ir, value, random)  # type: ignore[no-any-return]
    return value.astype(UINT32) if storage == BOOL else value
