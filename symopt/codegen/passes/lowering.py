"""Lowering: a kernel as IR on blocks, which says what is done and not by which thread."""

import math

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.statements import (
    Assign,
    Bind,
    Chunks,
    Code,
    For,
    Function,
    If,
    Let,
    Once,
    Reduce,
    RowLoop,
    Store,
    Sweep,
    Tile,
)
from symopt.codegen.ir.values import LANES, ROWS, ZERO, Access, Value
from symopt.codegen.passes.body import Instruction, Level, Product, Write
from symopt.codegen.passes.instructions import (
    AXES,
    BEGIN,
    END,
    LEFT,
    LIVE,
    ROW,
    ROW_START,
    TENSOR,
    WIDTH,
    Instructions,
)
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.listed_rows import ListedRows
from symopt.graph.node import INT32, INT64
from symopt.graph.operations import IDENTITIES

_SWEEPING = ("row_reduce", "gram", "gram_diagonal")
_CHUNK = ir.variable("chunk")


def lower_kernel(kernel: Kernel) -> Function:
    body: Code = [Chunks(TENSOR, _CHUNK, _Lowering(kernel).chunk())]
    return Function(kernel.name, body, columns=tuple(kernel.columns), scalars=kernel.scalars_dtype)


def _column(name: str) -> Value:
    return ir.column(name, TENSOR)


class _Lowering:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._body = kernel, kernel.body
        self._values = Instructions(kernel)
        runs = [self._values.runs[keys] for keys in self._body.indexed]
        self._listed = ListedRows(runs) if runs else None
        self._sweeps = 0
        # A row reduction needs a sweep of its own, so what follows from it is a phase later.
        self._phase: list[int] = []
        for each in self._body.instructions:
            before = max((self._phase[arg] for arg in each.args), default=0)
            self._phase.append(before + (each.op in _SWEEPING))
        self._partials = {
            write: ir.variable(
                f"part{k}", self._body.instructions[write.value].dtype, AXES[write.level]
            )
            for k, write in enumerate(write for write in self._body.stores if write.reduction)
        }

    def chunk(self) -> Code:
        values, places = self._values, self._kernel.bindings[0].places
        code: Code = [
            Bind(buffer, _column(buffer.name))
            for buffer, operand, place in zip(
                values.buffers, self._body.operands, places, strict=True
            )
            if place.kind != "part" and not operand.first_part
        ]
        for keys, *_ in values.runs.values():
            code += [Let(keys.length, ir.load(keys.buffer, ZERO))]
            code += [Let(keys.shift, ir.load(keys.buffer, ZERO + 1))]
        if self._body.by_rows:
            code.append(Let(WIDTH, _column("width")))
        code += values.define(self._at(Level.TENSOR)) + values.noise_keys()
        if self._listed is None:
            return code + self._reducing(self._pieces(), _CHUNK)
        return code + self._listed_pieces(self._listed)

    def _reducing(self, work: Code, slot: Value) -> Code:
        code = [*(_start(part, write.reduction) for write, part in self._partials.items()), *work]
        for write, part in self._partials.items():
            total = ir.variable(f"{part.attr}_total", part.dtype)
            code.append(Reduce(total, str(write.reduction), part, "chunk"))
            code.append(Once([Store(Access(self._values.buffers[write.operand]), slot, total)]))
        return code

    def _listed_pieces(self, listed: ListedRows) -> Code:
        """On a CPU the chunks follow the cores, so a reduction cuts pieces that do not."""
        target, given = self._kernel.target, self._predicate(Level.TENSOR)
        most, own, chunks = ZERO + target.key_pieces, listed.own(_CHUNK), listed.chunks()
        if not (target.on_cpu and self._partials):
            work = [*listed.piece(own, given), *self._rows()]
            start = listed.start(_CHUNK, chunks if target.on_cpu else most)
            return start + self._reducing(work, _CHUNK)
        piece, unused = ir.variable("piece"), ir.variable("unused")
        work = self._reducing([*listed.piece(piece, given), *self._rows()], listed.slot(piece))
        identities: Code = [
            Store(
                Access(self._values.buffers[w.operand]),
                listed.slot(unused),
                _identity(p, w.reduction),
            )
            for w, p in self._partials.items()
        ]
        return [
            *listed.start(_CHUNK, most),
            For(piece, own, listed.pieces(), chunks, work),
            If(ir.equal(own, 0), [For(unused, listed.pieces(), most, ZERO + 1, identities)]),
        ]

    def _pieces(self) -> Code:
        """A chunk is one piece of the tensor, or several if their number follows the batch."""
        body, code = self._body, Code()
        piece = ir.variable("piece") if body.dynamic else _CHUNK
        pieces = ir.ceiling(_column("size"), _column("chunk"))
        if body.product is None:
            work = self._range(piece)
        else:
            across, columns = ir.variable("across"), self._kernel.tile_columns
            code.append(Let(across, ir.maximum(ir.ceiling(WIDTH, columns), 1)))
            pieces = pieces * across
            work = [*self._range(piece // across), Let(LEFT, piece % across * columns)]
            work += self._tile(body.product)
        if body.by_rows:
            work += self._rows()
        else:
            streams = (k for k, each in enumerate(self._values.buffers) if each.walk == "elements")
            work += self._bind_parts(dict.fromkeys(streams, BEGIN)) + self._last_sweep(BEGIN, END)
        if not body.dynamic:
            return code + work
        return [*code, For(piece, _CHUNK, pieces, ZERO + self._kernel.target.dynamic_chunks, work)]

    def _range(self, piece: Value) -> Code:
        """A chunk with nothing to do is empty, so that it meets every barrier all the same."""
        code: Code = [Let(BEGIN, piece * _column("chunk"))]
        end = ir.minimum(BEGIN + _column("chunk"), _column("size"))
        return [*code, Let(END, ir.where(self._predicate(Level.TENSOR), end, BEGIN))]

    def _tile(self, instruction: Instruction) -> Code:
        values, product = self._values, instruction.attr
        row, step, column, depth = map(ir.variable, ("m", "d", "j", "depth"))
        count = ir.variable("n", INT32)
        left = ir.const(1, instruction.dtype)
        if product.left is not None:
            index = step * _column("size") + row if product.left_transposed else row * depth + step
            left = values.element_at(product.left, index)
        index = column * depth + step if product.right_transposed else step * WIDTH + column
        along = values.block_at(product.right, index, count)
        right = values.element_at(product.right, index)
        if product.squared:
            along, right = along * along, right * right
        block, run = (None, along) if product.right_transposed else (along, None)
        given = ir.all_of(*(values[arg] for arg in instruction.args))
        span = (BEGIN, END, LEFT, self._kernel.tile_rows, self._kernel.tile_columns, WIDTH, depth)
        return [
            Let(depth, ir.where(given & (BEGIN < END), self._depth(product), 0)),
            Tile(
                row,
                step,
                column,
                count,
                (left, right),
                block,
                product.left_transposed,
                *span,
                run,
                product.symmetric,
                product.thin,
            ),
        ]

    def _depth(self, product: Product) -> Value:
        if product.tokens is None:
            return _column("depth")
        return ir.load(self._values.buffers[product.tokens], ZERO)

    def _gram(self, index: int) -> Code:
        """A row sums the pairs of some tokens with each token up to them. See `graph.outer`."""
        each, total = self._body.instructions[index], self._values.name(index)
        later, earlier, tokens = (
            ir.variable(f"{x}{index}") for x in ("later", "earlier", "tokens")
        )
        pair: Code = []
        term = ir.where(ir.equal(earlier, later), ir.const(1, each.dtype), 2)
        for side, number in (("left", each.attr.left), ("right", each.attr.right)):
            width, dot = _column(f"{side}_width"), ir.variable(f"{side}_dot", each.dtype, ROWS)
            part = ir.variable(f"{side}_part", each.dtype, ROWS | LANES)
            sweep = self._sweep(ZERO, width, [])
            a, b = (
                self._values.block_at(number, token * width + sweep.index, sweep.count)
                for token in (later, earlier)
            )
            sweep.body.append(Assign(part, part + a * b))
            pair += [_start(part, "add"), sweep, Reduce(dot, "add", part, "row")]
            term = term * dot
        first, few = ZERO if each.op == "gram" else later, tokens <= _column("most_tokens")
        pairs = For(earlier, first, later + 1, ZERO + 1, [*pair, Assign(total, total + term)])
        given = ir.all_of(*(self._values[arg] for arg in each.args))
        return [
            Let(tokens, ir.where(given, self._depth(each.attr), 0)),
            Let(total, ir.where(few, ir.const(0, each.dtype), math.nan), mutable=True),
            For(later, ROW, ir.where(few, tokens, 0), _column("size"), [pairs]),
        ]

    def _rows(self) -> Code:
        body, values = self._body, self._values
        cursors: Code = []
        setup: Code = [Let(ROW_START, ROW * WIDTH)]
        run = None if self._listed is None else self._listed.run
        for keys, first, last in (each for each in values.runs.values() if each is not run):
            cursors.append(Let(last, ZERO, mutable=True))
            setup.append(Let(first, keys.first_from(last, ROW)))
            setup.append(Assign(last, ir.where(LIVE, keys.first_from(first, ROW + 1), first)))
        own = {
            number: ROW_START if operand.level is Level.ELEMENT else ROW
            for number, operand in enumerate(body.operands)
            if not operand.columns
        }
        setup += self._bind_parts(own) + values.define(self._at(Level.ROW))
        lookups = (each for each in body.instructions if each.op == "lookup")
        setup += self._bind_parts({each.attr: values[each.args[0]] * WIDTH for each in lookups})
        span = (ZERO, WIDTH)
        if body.product is not None:
            span = (LEFT, ir.minimum(LEFT + self._kernel.tile_columns, WIDTH))
        work: Code = []
        for phase in range(1, max(self._phase, default=0) + 1):
            work += [line for index in self._grams(phase) for line in self._gram(index)]
            work += self._row_reductions(phase, *span) + values.define(self._at(Level.ROW, phase))
        work += self._last_sweep(*span)
        finish = self._write([write for write in body.stores if write.level is Level.ROW])
        active = LIVE & self._predicate(Level.ROW)
        if self._listed is not None:
            active = active & self._listed.is_first_mention()
        loop = RowLoop(
            ROW, LIVE, BEGIN, END, WIDTH, setup, active, work, finish, run, body.sequential
        )
        return [*cursors, loop]

    def _grams(self, phase: int) -> list[int]:
        instructions = enumerate(self._body.instructions)
        return [k for k, x in instructions if x.op.startswith("gram") and self._phase[k] == phase]

    def _row_reductions(self, phase: int, begin: Value, end: Value) -> Code:
        parts = {
            index: ir.variable(f"row_part{index}", each.dtype, ROWS | LANES)
            for index, each in enumerate(self._body.instructions)
            if each.op == "row_reduce" and self._phase[index] == phase
        }
        if not parts:
            return []
        found = [(index, self._body.instructions[index], part) for index, part in parts.items()]
        sweep = self._sweep(begin, end, [each.args[0] for _, each, _ in found])
        for _, each, part in found:
            value = self._values[each.args[0]]
            sweep.body.append(_accumulate(part, each.attr, value, ir.inside(sweep.count)))
        return [
            *(_start(part, each.attr) for _, each, part in found),
            sweep,
            *(Reduce(self._values.name(k), each.attr, part, "row") for k, each, part in found),
        ]

    def _last_sweep(self, begin: Value, end: Value) -> Code:
        writes = [write for write in self._body.stores if write.level is Level.ELEMENT]
        if not writes:
            return []
        sweep = self._sweep(begin, end, [k for w in writes for k in (w.value, *w.conditions)])
        sweep.body += self._write(writes, sweep)
        return [sweep]

    def _sweep(self, begin: Value, end: Value, roots: list[int]) -> Sweep:
        """A loop that computes the element values that `roots` need."""
        self._sweeps += 1
        index = ir.variable("i" if self._sweeps == 1 else f"i{self._sweeps}", INT64)
        sweep = Sweep(index, ir.variable("n", INT32, ROWS), begin, end, [])
        instructions, needed = self._body.instructions, set(roots)
        for number in range(max(roots, default=-1), -1, -1):
            if number in needed and instructions[number].level is Level.ELEMENT:
                needed.update(instructions[number].args)
        elements = [k for k in sorted(needed) if instructions[k].level is Level.ELEMENT]
        # Loads go first, so that a GPU has all of them in flight at once.
        elements.sort(key=lambda k: instructions[k].op != "load")
        sweep.body += self._values.define(elements, sweep)
        return sweep

    def _write(self, writes: list[Write], sweep: Sweep | None = None) -> Code:
        code: Code = []
        for write in (write for write in writes if write.reduction):
            counted = ir.TRUE if sweep is None else ir.inside(sweep.count)
            counted = ir.all_of(*(self._values[k] for k in write.conditions), counted)
            value = self._values[write.value]
            code.append(_accumulate(self._partials[write], write.reduction, value, counted))
        return code + self._values.stores([w for w in writes if not w.reduction], sweep)

    def _bind_parts(self, positions: dict[int, Value]) -> Code:
        """Of those operands that lie in parts, the part that holds the given element."""
        code: Code = []
        for number, position in positions.items():
            if first := self._body.operands[number].first_part:
                buffer = self._values.buffers[number]
                part = position // _column(f"{buffer.name.removesuffix('_at')}_part")
                code.append(Bind(buffer, ir.column(self._values.buffers[first].name, TENSOR, part)))
        return code

    def _at(self, level: Level, phase: int = 0) -> list[int]:
        return [
            index
            for index, each in enumerate(self._body.instructions)
            if each.level is level and self._phase[index] == phase and each.op not in _SWEEPING
        ]

    def _predicate(self, level: Level) -> Value:
        chosen = (k for k in self._body.predicate if self._body.instructions[k].level is level)
        return ir.all_of(*(self._values[k] for k in chosen))


def _identity(part: Value, op: object) -> Value:
    return ir.const(IDENTITIES[str(op)], part.dtype)


def _start(part: Value, op: object) -> Let:
    return Let(part, _identity(part, op), mutable=True)


def _accumulate(part: Value, op: object, value: Value, counted: Value) -> Assign:
    return Assign(part, ir.where(counted, ir.COMBINE[str(op)](part, value), part))
