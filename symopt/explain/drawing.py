"""A program in Graphviz's language: memory outside, and each kernel's fused work in a box."""

import html
from collections.abc import Iterator

from symopt.codegen.passes.body import Instruction
from symopt.codegen.passes.kernel import Kernel, label_of
from symopt.codegen.program import LoweredStep
from symopt.explain.names import counted, operand_name, printable, sweep_of
from symopt.graph.node import Node

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "neg": "-", "less": "<", "product": "@"}
_FILLS = {"variable": "#cfe3f7", "input": "#d8efd3"}
_SCRATCH_FILL = "#fbe7c6"

_STYLE = """\
digraph step {
  graph [fontname="Helvetica", fontsize=11, nodesep=0.2, ranksep=0.25, bgcolor="white"]
  node [fontname="Helvetica", fontsize=10, width=0.3, height=0.3, margin="0.06,0.03"]
  edge [arrowsize=0.5, color="#555555"]"""


def dot_source(program: LoweredStep) -> str:
    """A kernel that serves many tensors is drawn once."""
    drawing = _Drawing()
    return "\n".join(
        [_STYLE, *(line for k in program.functions for line in drawing.lines(k)), "}\n"]
    )


def _label(*lines: str) -> str:
    """Within angle brackets only entities and backslashes have a meaning."""
    escaped = (html.escape(line).replace("\\", "\\\\") for line in lines)
    return f"label=<{'<br/>'.join(escaped)}>"


class _Drawing:
    def __init__(self) -> None:
        self._boxes: dict[object, str] = {}  # of variables and inputs, as they are read
        self._written: dict[tuple[str, Node], dict[str, None]] = {}  # the boxes that hold scratch

    def lines(self, kernel: Kernel) -> Iterator[str]:
        name, body = kernel.name, kernel.body
        title = f"{name}: {sweep_of(kernel)}, {counted(len(kernel.bindings), 'tensor')}"
        inside: list[tuple[str, str]] = []
        outside: list[str] = []
        sources: list[list[str]] = []  # for each instruction, what stands for its value
        for index, each in enumerate(body.instructions):
            read = [box for k in each.reads for box in self._read(kernel, k, outside)]
            if each.op == "load":
                sources.append(read)
                continue
            if each.op == "cast":
                sources.append(sources[each.args[0]])
                continue
            sources.append([f"{name}_{index}"])
            args = {"product": (), "lookup": each.args[:1]}.get(each.op, each.args)
            outside += [
                f"{a} -> {name}_{index}" for a in read + [s for k in args for s in sources[k]]
            ]
            inside.append((f"{name}_{index}", _operation(kernel, index, each)))
        for number, store in enumerate(body.stores):
            value = sources[store.value]
            if store.reduction:
                outside += [f"{source} -> {name}_r{number}" for source in value]
                value = [f"{name}_r{number}"]
                inside.append(
                    (value[0], f"{_label(f'reduce {store.reduction}')}, shape=invtrapezium")
                )
            box = self._write(kernel, store.operand, outside)
            outside += [f"{source} -> {box}" for source in value]
            gates = (*body.predicate, *store.conditions)
            flags = [k for k in gates if body.instructions[k].op != "scalar"]
            outside += [f"{source} -> {box} [style=dashed]" for k in flags for source in sources[k]]
        connected = {word for line in outside for word in line.split(" ", 3)[:3]}
        yield f"  subgraph cluster_{name} {{"
        yield f'    {_label(title)}; style="rounded,filled"; fillcolor="#f4f4f4"; color="#999999"'
        drawn = [f"    {node} [{look}]" for node, look in inside if node in connected]
        yield from drawn or [f"    {name}_copy [{_label('copy')}, shape=plaintext]"]
        yield "  }"
        yield from (f"  {line}" for line in outside)

    def _read(self, kernel: Kernel, operand: int, lines: list[str]) -> list[str]:
        places = [binding.places[operand] for binding in kernel.bindings]
        written = {b: None for p in places for b in self._written.get((p.kind, p.node), ())}
        if written:
            return list(written)
        key = frozenset(places)
        if key not in self._boxes:
            self._boxes[key] = f"read_{len(self._boxes)}"
            lines.append(_box(self._boxes[key], kernel, operand, ""))
        return [self._boxes[key]]

    def _write(self, kernel: Kernel, operand: int, lines: list[str]) -> str:
        box, kind = f"{kernel.name}_w{operand}", kernel.bindings[0].places[operand].kind
        lines.append(_box(box, kernel, operand, "'" * (kind == "variable")))
        for binding in kernel.bindings if kind != "variable" else ():
            self._written.setdefault((kind, binding.places[operand].node), {})[box] = None
        return box


def _box(name: str, kernel: Kernel, operand: int, prime: str) -> str:
    fill = _FILLS.get(kernel.bindings[0].places[operand].kind, _SCRATCH_FILL)
    first, space, more = operand_name(kernel, operand).partition(" (+")
    label = _label(first + prime + space + more)
    return f'{name} [{label}, shape=box, style=filled, fillcolor="{fill}"]'


def _operation(kernel: Kernel, index: int, each: Instruction) -> str:
    if each.op == "position":
        return f"{_label(each.op)}, shape=plaintext"
    node = kernel.bindings[0].nodes[index]
    if each.op == "scalar":
        literal = kernel.literals.get(each.attr)
        text = (label_of(node) or "host scalar") if literal is None else f"{literal:g}"
        return f'{_label(text)}, shape=plaintext, fontcolor="#7a3e9d"'
    text = f"row {each.attr}" if each.op == "row_reduce" else _SIGNS.get(each.op, each.op)
    named = [printable(node.graph.labels[node])] if node in node.graph.labels else []
    return f'{_label(text, *named)}, style=filled, fillcolor="white"'
