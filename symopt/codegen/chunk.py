"""The function that does one chunk of one tensor: the loops around a kernel body."""

from collections.abc import Iterable

from symopt.codegen import codecs
from symopt.codegen.expressions import Expressions, literal
from symopt.codegen.kernel import Kernel
from symopt.codegen.passes.body import Level, Store
from symopt.codegen.prelude import C_TYPES, STORAGE_TYPES, Prelude, block
from symopt.codegen.tiles import tile_lines
from symopt.graph.coding import BLOCK
from symopt.graph.node import DType
from symopt.graph.operations import IDENTITIES

_PREFETCH_BYTES = 1024


class ChunkFunction:
    """On a CPU one work-item does a chunk. On a GPU a group does, with a team for each row."""

    def __init__(self, kernel: Kernel, prelude: Prelude) -> None:
        self.kernel = kernel
        self.body = kernel.body
        self.prelude = prelude
        self.c = Expressions(kernel, prelude)
        self.gpu = kernel.target.kind == "gpu"
        self.names = kernel.operand_names
        places = kernel.bindings[0].places
        self.keys = [k for k, place in enumerate(places) if place.kind == "keys"]
        self.reductions = [store for store in self.body.stores if store.reduction]
        # A row reduction needs a sweep of its own, so what follows from it is a phase later.
        self.phase: list[int] = []
        for each in self.body.instructions:
            before = max((self.phase[arg] for arg in each.args), default=0)
            self.phase.append(before + (each.op == "row_reduce"))

    def lines(self) -> list[str]:
        if self.keys:
            self.prelude.keys()
        lines = [*self._pointers(), *self.c.declare(self._at(Level.TENSOR))]
        for store in self.reductions:
            name = self._accumulator(store)
            lines.append(self._start(name, store.reduction, self._dtype(store), store.level))
        lines += self._pieces()
        for store in self.reductions:
            name, op = self._accumulator(store), store.reduction
            total = self._finish(name, op, self._dtype(store), store.level, "GROUP_SIZE")
            lines.append(f"const {C_TYPES[self._dtype(store)]} {name}_total = {total};")
            first = "if (get_local_id(0) == 0) " * self.gpu
            lines.append(f"{first}{self.names[store.operand]}[chunk] = {name}_total;")
        return lines

    def _pieces(self) -> list[str]:
        """A chunk is one piece of the tensor, or several if their number follows the batch."""
        lines, pieces = [], "(tensor->size + tensor->chunk - 1) / tensor->chunk"
        piece = "piece" if self.body.dynamic else "chunk"
        if self.body.product is None:
            work = self._range(piece)
        else:
            columns = self.kernel.tile_columns
            lines.append(f"const long across = MAX((width + {columns - 1}) / {columns}, 1);")
            pieces += " * across"
            work = [
                *self._range(f"{piece} / across"),
                f"const long left = {piece} % across * {columns};",
            ]
            work += tile_lines(self.c)
        if self.body.by_rows:
            work += self._rows()
        else:
            work += self._part_pointers(dict.fromkeys(self._streams(), "begin"))
            work += self._final_sweep("begin", "end")
        if not self.body.dynamic:
            return lines + work
        lines.append(f"const long pieces = {pieces};")
        chunks = self.kernel.target.dynamic_chunks
        return lines + block(f"for (long piece = chunk; piece < pieces; piece += {chunks})", work)

    def _at(self, level: Level, phase: int = 0) -> list[int]:
        return [
            index
            for index, each in enumerate(self.body.instructions)
            if each.level is level and self.phase[index] == phase and each.op != "row_reduce"
        ]

    def _pointers(self) -> list[str]:
        lines = [
            self._pointer(number, f"tensor->{self.names[number]}")
            for number, place in enumerate(self.kernel.bindings[0].places)
            if place.kind != "part" and not self.body.operands[number].first_part
        ]
        if self.body.by_rows:
            lines.append("const long width = tensor->width;")
        if self.gpu:
            entries = [f"tensor->{self.names[k]}" for k in self._streams()] or ["0"]
            entries += [f"width * {16 // self.c.lanes or 1}"] * self.body.by_rows
            lines += [
                f"const int team = {'tensor->team' if self.body.by_rows else 'GROUP_SIZE'};",
                "const int member = get_local_id(0) & (team - 1);",
                f"const int aligned = (({' | '.join(entries)}) & 15) == 0;",
            ]
        return lines

    def _pointer(self, number: int, entry: str) -> str:
        stored = {store.operand for store in self.body.stores}
        written = stored | {k + 1 for k in stored if self.body.operands[k].blocks}
        scalar = (
            "ulong" if number in self.keys else STORAGE_TYPES[self.body.operands[number].storage]
        )
        kind = f"__global {'const ' * (number not in written)}{scalar} *"
        return f"{kind}{self.names[number]} = ({kind})ADDRESS({entry});"

    def _part_pointers(self, positions: dict[int, str]) -> list[str]:
        """Of those operands that lie in parts, the part that holds the given element."""
        lines = []
        for number, position in positions.items():
            if first := self.body.operands[number].first_part:
                part = f"{position} / tensor->{self.names[number][:-3]}_part"
                lines.append(self._pointer(number, f"(&tensor->{self.names[first]})[{part}]"))
        return lines

    def _streams(self) -> list[int]:
        operands = enumerate(self.body.operands)
        return [k for k, each in operands if each.level is Level.ELEMENT and not each.strides]

    def _predicate(self, level: Level) -> list[str]:
        return [self.c[k] for k in self.body.predicate if self.body.instructions[k].level is level]

    def _range(self, piece: str) -> list[str]:
        """A chunk with nothing to do is empty, so that it meets every barrier all the same."""
        if self.body.indexed is None:
            lines = [f"const long begin = {piece} * tensor->chunk;"]
            end = "MIN(begin + tensor->chunk, tensor->size)"
        else:
            keys, chunks = self.names[self.body.indexed], self.kernel.target.dynamic_chunks
            least = "GROUP_SIZE / team" if self.gpu else "tensor->chunk"
            lines = [
                f"const long length = MAX((KEY_COUNT({keys}) + {chunks - 1}) / {chunks}, {least});",
                f"const long begin = start_of_run({keys}, chunk * length);",
            ]
            end = f"start_of_run({keys}, (chunk + 1) * length)"
        if predicate := self._predicate(Level.TENSOR):
            end = f"{' && '.join(predicate)} ? {end} : begin"
        return [*lines, f"const long end = {end};"]

    def _rows(self) -> list[str]:
        own = {
            number: "row * width" if operand.level is Level.ELEMENT else "row"
            for number, operand in enumerate(self.body.operands)
            if not operand.columns
        }
        inner = [*self._find_row(), *self._part_pointers(own), *self.c.declare(self._at(Level.ROW))]
        lookups = (each for each in self.body.instructions if each.op == "lookup")
        inner += self._part_pointers(
            {each.attr: f"{self.c[each.args[0]]} * width" for each in lookups}
        )
        live = " && ".join(["live", *self._predicate(Level.ROW)])
        if self.gpu:
            inner.append(f"const int active = {live};")
        elif self._predicate(Level.ROW):
            inner.append(f"if (!({live})) continue;")
        if not self.gpu:
            inner += self.c.sum_repeats()
        span, first, last = ("row_begin", "row_end"), "", "width"
        if self.body.product is not None:
            first, last = " + left", f"MIN(left + {self.kernel.tile_columns}, width)"
        last = f"(active ? {last} : 0)" if self.gpu else last
        inner.append(f"const long row_begin = row * width{first}, row_end = row * width + {last};")
        for phase in range(1, max(self.phase, default=0) + 1):
            inner += self._row_reductions(phase, *span)
            inner += self.c.declare(self._at(Level.ROW, phase))
        inner += self._final_sweep(*span)
        stores = [self._store(store) for store in self.body.stores if store.level is Level.ROW]
        if self.gpu and stores:
            # Every member has read the row's old values before one of them stores the new.
            stores = ["barrier(CLK_GLOBAL_MEM_FENCE);", *block("if (active && !member)", stores)]
        inner += stores + ["barrier(CLK_GLOBAL_MEM_FENCE);"] * (self.gpu and self.body.sequential)
        looked_up = [self.names[k] for k in self.keys if k != self.body.indexed]
        cursors = [f"long {keys}_last = 0;" for keys in looked_up]
        if self.gpu:
            return cursors + block(
                "for (long at = begin; at < end; at += GROUP_SIZE / team)", inner
            )
        return cursors + block("for (long k = begin, next, ahead = k; k < end; k = next)", inner)

    def _find_row(self) -> list[str]:
        """Sets `row`, `live`, and the run of keys that each sparse gradient has for the row."""
        lines = ["const long k = at + get_local_id(0) / team;"] * self.gpu
        live = "k < end" if self.gpu else "1"
        if self.body.indexed is None:
            lines += [
                f"const int live = {live};",
                f"const long row = {'live ? k : 0' if self.gpu else 'k'};",
            ]
            following = "k + 1"
        else:
            keys = self.names[self.body.indexed]
            following = f"{keys}_last"
            last = "k + 1" if self.body.sequential else f"end_of_run({keys}, k)"
            if self.gpu:
                if not self.body.sequential:
                    live += f" && (k == begin || KEY_ROW({keys}, k) != KEY_ROW({keys}, k - 1))"
                last = f"live ? {last} : k"
            lines += [
                f"const int live = {live};",
                f"const long row = live ? KEY_ROW({keys}, k) : 0;",
                f"const long {keys}_first = k, {keys}_last = {last};",
                *([] if self.gpu else self._prefetch_rows(keys)),
            ]
        for keys in (self.names[k] for k in self.keys if k != self.body.indexed):
            lines += [
                f"const long {keys}_first = first_key_from({keys}, {keys}_last, row);",
                f"if (live) {keys}_last = first_key_from({keys}, {keys}_first, row + 1);",
                f"else {keys}_last = {keys}_first;",
            ]
        return lines + [f"next = {following};"] * (not self.gpu)

    def _prefetch_rows(self, keys: str) -> list[str]:
        ahead = [f"const long later = KEY_ROW({keys}, ahead);"]
        merged = [each.attr[1] for each in self.body.instructions if each.op == "merge"]
        for number, (name, operand) in enumerate(zip(self.names, self.body.operands, strict=True)):
            if operand.first_part or operand.columns or operand.strides:
                continue
            if operand.level is Level.ELEMENT:
                row = f"KEY_POSITION({keys}, ahead)" if number in merged else "later"
                ahead.append(f"PREFETCH_ROW({name} + {row} * width, width);")
            elif operand.level is Level.ROW:
                ahead.append(f"PREFETCH({name} + later);")
        limit = f"MIN({keys}_last + KEYS_AHEAD, end)"
        return block(f"for (ahead = MAX(ahead, {keys}_last); ahead < {limit}; ++ahead)", ahead)

    def _row_reductions(self, phase: int, begin: str, end: str) -> list[str]:
        found = [
            (f"row_part{index}", index, each)
            for index, each in enumerate(self.body.instructions)
            if each.op == "row_reduce" and self.phase[index] == phase
        ]
        lines = [self._start(name, each.attr, each.dtype, Level.ELEMENT) for name, _, each in found]
        inner = self._elements([each.args[0] for *_, each in found])
        for name, _, each in found:
            inner.append(self._add(name, each.attr, each.args[0], (), Level.ELEMENT))
        lines += self._sweep(begin, end, inner)
        for name, index, each in found:
            total = self._finish(name, each.attr, each.dtype, Level.ELEMENT, "team")
            lines.append(self.c.define(index, total))
        return lines

    def _final_sweep(self, begin: str, end: str) -> list[str]:
        stores = [store for store in self.body.stores if store.level is Level.ELEMENT]
        if not stores:
            return []
        inner = self._elements([k for store in stores for k in (store.value, *store.conditions)])
        if not self.gpu and self.body.indexed is None and self.body.product is None:
            prefetch = (
                f"PREFETCH((size_t)({self.names[k]} + i) + {_PREFETCH_BYTES});"
                for k in self._streams()
                if not self.body.operands[k].columns
            )
            inner = [*prefetch, *inner]
        blocked = [store for store in stores if self.body.operands[store.operand].blocks]
        if blocked and not self.gpu and not self.body.by_rows:
            inner += [self._store(store) for store in stores if store not in blocked]
            return self._in_strips(inner, blocked)
        return self._sweep(begin, end, inner + [self._store(store) for store in stores])

    def _in_strips(self, inner: list[str], blocked: list[Store]) -> list[str]:
        """Holds back 16 blocks of 8-bit state, since finding their scales at once is cheaper."""
        at, length = f"[(ulong)(i - strip) / {BLOCK}]", BLOCK * BLOCK
        sizes, largest = codecs.block_sizes(self.prelude), codecs.largest_of_each(self.prelude)
        before, between, after = [f"const long strip_end = MIN(strip + {length}, end);"], [], []
        for k, store in enumerate(blocked):
            value = self.c.at(store.value, store.level)
            before.append(f"float16 held{k}[16]; int16 sizes{k}[16], largest{k};")
            inner = [*inner, f"held{k}{at} = {value}; sizes{k}{at} = {sizes}({value}, n);"]
            between.append(f"largest{k} = {largest}(sizes{k});")
            held = (f"held{k}{at}", f"sizes{k}{at}", f"((int *)&largest{k}){at}")
            after.append(self._only_if(store.conditions) + self.c.store_block(store, *held))
        span = ("strip", "strip_end")
        lines = [*before, *self._sweep(*span, inner), *between, *self._sweep(*span, after)]
        return block(f"for (long strip = begin; strip < end; strip += {length})", lines)

    def _elements(self, roots: list[int]) -> list[str]:
        needed = set(roots)
        for index in range(max(roots), -1, -1):
            each = self.body.instructions[index]
            if index in needed and each.level is Level.ELEMENT:
                needed.update(each.args)
        elements = [k for k in sorted(needed) if self.body.instructions[k].level is Level.ELEMENT]
        # Loads go first, so that a GPU has all of them in flight at once.
        return self.c.declare(
            sorted(elements, key=lambda k: self.body.instructions[k].op != "load")
        )

    def _sweep(self, begin: str, end: str, inner: list[str]) -> list[str]:
        lanes = self.c.lanes
        if self.gpu:
            return block(
                f"SWEEP({begin} + member * {lanes}, {end}, {lanes}, team * {lanes}, aligned)", inner
            )
        return block(f"SWEEP({begin}, {end}, {lanes}, {lanes}, 1)", inner)

    def _store(self, store: Store) -> str:
        if store.reduction:
            name = self._accumulator(store)
            return self._add(name, store.reduction, store.value, store.conditions, store.level)
        return self._only_if(store.conditions) + self.c.store(store)

    def _only_if(self, conditions: Iterable[int]) -> str:
        instructions = self.body.instructions
        uniform = [self.c[k] for k in conditions if instructions[k].level is not Level.ELEMENT]
        return f"if ({' && '.join(uniform)}) " if uniform else ""

    def _accumulator(self, store: Store) -> str:
        return f"part{self.reductions.index(store)}"

    def _dtype(self, store: Store) -> DType:
        return self.body.instructions[store.value].dtype

    def _start(self, name: str, op: object, dtype: DType, level: Level) -> str:
        return f"{self.c.type(dtype, level)} {name} = {literal(IDENTITIES[str(op)], dtype)};"

    def _add(
        self, name: str, op: object, value: int, conditions: tuple[int, ...], level: Level
    ) -> str:
        dtype, lanes = self.body.instructions[value].dtype, self.c.lanes
        vector = level is Level.ELEMENT
        combine = self.prelude.combine(str(op), dtype, lanes if vector else 1)
        new = f"{combine}({name}, {self.c.at(value, level)})"
        if vector:
            used = self.prelude.lane_numbers(lanes)
            masks = [self.c[k] for k in conditions if self.body.instructions[k].level is level]
            new = self.c.select(" & ".join([f"({used} < n)", *masks]), new, name, dtype)
        return f"{self._only_if(conditions)}{name} = {new};"

    def _finish(self, name: str, op: object, dtype: DType, level: Level, team: str) -> str:
        if level is Level.ELEMENT:
            name = f"{self.prelude.across_lanes(str(op), dtype, self.c.lanes)}({name})"
        if self.gpu:
            return f"{self.prelude.across_team(str(op), dtype)}(shared, {team}, {name})"
        return name
