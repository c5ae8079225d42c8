"""Lowering: how the chunks of a tensor share the rows that its lists of keys name."""

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.keys import Keys
from symopt.codegen.ir.statements import Bind, Code, Let, Run
from symopt.codegen.ir.values import ROWS, ZERO, Buffer, Value
from symopt.codegen.passes.instructions import BEGIN, END, TENSOR
from symopt.graph.node import INT64

_LIST, _LENGTH = ir.variable("list"), ir.variable("length")


class ListedRows:
    """A chunk walks pieces of one list, as `run`. A row belongs to the first list that names it."""

    def __init__(self, runs: list[Run]) -> None:
        self._runs, self.run = runs, runs[0]
        if len(runs) > 1:
            ends = (ir.variable(f"walked_{end}", INT64, ROWS) for end in ("first", "last"))
            self.run = Run(Keys.of(Buffer("walked", INT64, writable=False)), *ends)

    def own(self, chunk: Value) -> Value:
        """The chunk's number among those of its list."""
        return chunk // len(self._runs)

    def chunks(self) -> Value:
        """For each list."""
        return self.own(ir.column("first_chunk", TENSOR + 1) - ir.column("first_chunk", TENSOR))

    def start(self, chunk: Value, most_pieces: Value) -> Code:
        keys, code = self.run.keys, Code()
        if len(self._runs) > 1:
            entry, *later = (ir.column(run.keys.buffer.name, TENSOR) for run in self._runs)
            for number, other in enumerate(later, 1):
                entry = ir.where(ir.equal(_LIST, number), other, entry)
            code += [
                Let(_LIST, chunk % len(self._runs)),
                Bind(keys.buffer, entry),
                Let(keys.length, ir.load(keys.buffer, ZERO)),
                Let(keys.shift, ir.load(keys.buffer, ZERO + 1)),
            ]
        share = ir.ceiling(keys.length, most_pieces)
        return [*code, Let(_LENGTH, ir.maximum(share, ir.column("chunk", TENSOR)))]

    def pieces(self) -> Value:
        return ir.ceiling(self.run.keys.length, _LENGTH)

    def piece(self, number: Value, given: Value) -> Code:
        """The range of its keys, which parts no repeated row. Unless `given`, it is empty."""
        begin, end = (self.run.keys.start_of_run(k * _LENGTH) for k in (number, number + 1))
        return [Let(BEGIN, begin), Let(END, ir.where(given, end, BEGIN))]

    def slot(self, piece: Value) -> Value:
        """Where a piece's partial result goes."""
        return piece * len(self._runs) + _LIST if len(self._runs) > 1 else piece

    def is_first_mention(self) -> Value:
        earlier = enumerate(self._runs[:-1])
        return ir.all_of(*(~((run.first < run.last) & (k < _LIST)) for k, run in earlier))
