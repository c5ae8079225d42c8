"""The equations of a step, read from its graph. It needs no sympy, and reorders nothing."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from symopt.graph.lengths import quotient
from symopt.graph.node import Node, constant_value, reachable
from symopt.graph.tensor import weight_of
from symopt.symbolic import notation
from symopt.symbolic.notation import Term

_TRANSPARENT = ("cast", "carry", "when", "check", "keyed", "refined", "broadcast")
_IMPLIED = ("present", "indexed_rows")  # conditions that go without saying
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}
_RESULTS = {"eigh": ("eigenvalues", "eigenvectors"), "qr": ("q_factor", "r_factor")}
_LONG, _TOO_LONG = 24, 120  # lengths at which a shared, and then any, expression gets a name
_LEAST_NORMAL = float(np.finfo(np.float32).tiny)


class _Line(NamedTuple):
    name: Term
    value: Term
    conditions: tuple[Term, ...]


class Equations:
    """An update as equations: `text` for a console, and `latex` for a notebook.

    A prime marks a new value.

    Tensors that follow the same rule share their lines, as `w` and `g`.
    """

    def __init__(self, updates: Iterable[Node], outputs: Iterable[Node] = ()) -> None:
        outputs = list(outputs)
        lines = _Printer(reachable([*updates, *outputs]), outputs).lines()
        variants = Counter(line.name for line in lines)
        texts, rows = [], []
        for line, owners in lines.items():
            text, latex = line.value.text, line.value.latex
            if line.conditions:
                text += "    if " + " and ".join(c.text for c in line.conditions)
                latex += r" \quad \text{if } " + r" \land ".join(c.latex for c in line.conditions)
            if variants[line.name] > 1 and owners:
                named = [notation.symbol(owner) for owner in owners[:3]]
                more = f" and {len(owners) - 3} more" * (len(owners) > 3)
                text += f"    for {', '.join(name.text for name in named)}{more}"
                latex += r" \quad \text{for } " + ", ".join(name.latex for name in named)
                latex += rf"\text{{{more}}}"
            texts.append(f"{line.name.text} = {text}")
            rows.append(f"{line.name.latex} &= {latex}")
        self.text = "\n".join(texts)
        self.latex = "\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}"

    def __repr__(self) -> str:
        return self.text

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"


def _shown(node: Node) -> Node:
    """`node` without what changes no equation: conversions, checks, and guards of the range."""
    while True:
        node = node.graph.unguarded.get(node, node)
        is_floor = node.op == "maximum" and node.args[1].op == "const"
        is_floor = is_floor and constant_value(node.args[1]) == _LEAST_NORMAL
        if node.op not in _TRANSPARENT and not is_floor:
            return node
        node = node.args[0]


def _conditions(assign: Node) -> list[Node]:
    return [
        _shown(condition)
        for condition in assign.assignment.conditions
        if condition.op not in _IMPLIED
    ]


def _operands(node: Node) -> list[Node]:
    if _is_mean(node):
        return _operands(node.args[0])
    if _is_first_value(node):
        return [node.args[2], _shown(node.args[1])]
    shown = {"reduce": node.args[:1], "assign": node.args[1:2]}.get(node.op, node.args)
    return [_shown(arg) for arg in shown]


def _is_first_value(node: Node) -> bool:
    """Whether it is state that starts from a node, and is NaN until then."""
    is_choice = node.op == "where" and node.args[0].op == "not_equal"
    return is_choice and node.args[0].args == (node.args[2],) * 2 and node.args[2].op == "variable"


def _is_mean(node: Node) -> bool:
    if node.op != "div":
        return False
    total, count = node.args[0], _shown(node.args[1])
    is_sum = total.op in ("reduce", "row_reduce") and total.reduction.op == "add"
    return is_sum and count.op == "size" and count.attr == quotient(total.args[0].size, total.size)


def _number(whole: int) -> Term:
    return notation.number(float(whole))


def _product(node: Node, factors: list[Term]) -> Term:
    if len(factors) == 1:
        name = "column_sum_of_squares" if node.contraction.squared else "column_sum"
        return notation.function(name, factors)
    flags = (node.contraction.left_transposed, node.contraction.right_transposed)
    pairs = zip(factors, flags, strict=True)
    return notation.operation("matmul", [notation.transposed(x) if t else x for x, t in pairs])


class _Printer:
    def __init__(self, nodes: list[Node], outputs: list[Node]) -> None:
        self._assigns = [node for node in nodes if node.op == "assign"]
        self._uses = Counter(_shown(node) for node in [*self._assigns, *outputs])
        self._nodes: list[Node] = []
        for node in reversed(nodes):
            if self._uses[node]:
                self._nodes.append(node)
                self._uses.update(_operands(node))
                self._uses.update(_conditions(node) if node.op == "assign" else ())
        self._nodes.reverse()
        self._outputs = {_shown(node) for node in outputs}
        labels = nodes[0].graph.labels if nodes else {}
        self._labels = {_shown(node): labels[node] for node in reversed(nodes) if node in labels}
        self._leaves = _leaf_names(self._nodes, self._labels)
        self._taken = set(self._leaves.values())
        self._names: dict[tuple[str, str], Term] = {}
        self._numbered: Counter[str] = Counter()
        self._terms: dict[Node, Term] = {}

    def lines(self) -> dict[_Line, list[str]]:
        """Each distinct line, with the weights for which it sets a variable."""
        primes: Counter[Node] = Counter()
        stored: dict[Node, Node] = {}  # values that go by the name of the variable they update
        fewest = min((len(_conditions(assign)) for assign in self._assigns), default=0)
        for assign in self._assigns:
            variable, [value] = assign.assignment.variable, _operands(assign)
            primes[variable] += 1
            self._terms[assign] = notation.symbol(self._leaves[variable], primes[variable])
            # An update that may not happen cannot lend its name to a value that others use.
            if value.args and value.op != "assign" and len(_conditions(assign)) == fewest:
                stored.setdefault(value, assign)
        written: list[tuple[Term, Term, Node | None]] = []
        for node in self._nodes:
            if node.op == "assign":
                [value] = _operands(node)
                if stored.get(value) is not node:
                    written.append((self._terms[node], self._terms[value], node))
                continue
            term = self._terms[node] = self._term(node)
            if node in stored:
                self._terms[node] = self._terms[stored[node]]
                written.append((self._terms[node], term, stored[node]))
            elif self._needs_name(node, term):
                self._terms[node] = self._name(self._labels.get(node, "x"), term)
                written.append((self._terms[node], term, None))
        lines: dict[_Line, list[str]] = {}
        for name, term, update in written:
            conditions = () if update is None else _conditions(update)
            terms = tuple(self._terms[condition].within(notation.AND) for condition in conditions)
            owners = lines.setdefault(_Line(name, term, terms), [])
            owners += [] if update is None else [weight_of(update.assignment.variable).name]
        return lines

    def _needs_name(self, node: Node, term: Term) -> bool:
        limit = _LONG if self._uses[node] > 1 else _TOO_LONG
        named = node in self._labels or len(term.text) > limit
        return node in self._outputs or (named and bool(node.args))

    def _name(self, label: str, term: Term) -> Term:
        if (label, term.text) not in self._names:
            name = label
            while name in self._taken:
                self._numbered[label] += 1
                name = f"{label}_{self._numbered[label] + 1}"
            self._taken.add(name)
            self._names[label, term.text] = notation.symbol(name)
        return self._names[label, term.text]

    def _term(self, node: Node) -> Term:
        if node in self._leaves:
            return notation.symbol(self._leaves[node])
        args = [self._terms[operand] for operand in _operands(node)]
        match node.op:
            case "const":
                return notation.number(constant_value(node))
            case "size" | "batch" | "present" | "indexed_rows":
                return notation.symbol(node.op)
            case "where" if _is_first_value(node):
                return notation.function("start", args)
            case "div" if _is_mean(node):
                return notation.function(node.args[0].op.replace("reduce", "mean"), args)
            case "product":
                return _product(node, args)
            case "transpose" if node.ndim == 2:
                return notation.transposed(args[0])
            case "window":
                axis, start = node.window
                bounds = (axis, start, start + node.shape[axis])
                return notation.function("window", [*args, *map(_number, bounds)])
            case "library":
                name, result = node.routine.name, node.routine.result
                return notation.function(_RESULTS.get(name, [name])[result], args)
            case "random":
                return notation.function("uniform", args[1:])
            case "exchange":
                return notation.function(f"{_REDUCTIONS[node.reduction.op]}_over_ranks", args)
            case "call":
                return notation.function(getattr(node.function, "__name__", "function"), args)
            case "narrowed":
                return notation.function(node.rounded_to.name, args)
            case "less" | "less_equal" if _operands(node)[0].op == "const":
                return notation.operation(node.op.replace("less", "greater"), args[::-1])
            case "reduce" | "row_reduce":
                prefix = node.op.removesuffix("reduce")
                return notation.function(prefix + _REDUCTIONS[node.reduction.op], args)
            case "total":
                name = f"{_REDUCTIONS[node.reduction.op]}_over_tensors"
                return notation.function(name, list(dict.fromkeys(args)))
        return notation.operation(node.op, args)


def _leaf_names(nodes: list[Node], labels: dict[Node, str]) -> dict[Node, str]:
    """Short names, made longer where two things in one equation would share one."""
    is_model = any(node.op in ("lookup", "one_hot", "batch") for node in nodes)
    mixes_weights, mixes_inputs = (is_model or _mixes(nodes, op) for op in ("variable", "input"))
    names: dict[Node, tuple[str, str]] = {}  # with the stage that each belongs to
    for node in nodes:
        if node.op == "hyper":
            stage, dot, name = node.cell.setting.name.partition(".")
            is_stage = dot and stage.isidentifier()
            names[node] = (stage if is_stage else "", labels.get(node, name or stage))
        elif node.op == "input":
            role = node.tensor.role
            short = "g" if role == "grad" else role if node.tensor.owner is not None else node.name
            names[node] = ("", node.name if mixes_inputs else short)
    for node in nodes:
        variable = node.assignment.variable if node.op == "assign" else node
        if variable.op == "variable":
            role, name = variable.tensor.role, variable.name
            if role == "weight":
                names[variable] = ("", name if mixes_weights or not _is_float(variable) else "w")
            elif mixes_weights:
                names[variable] = ("", name)
            else:
                stage = name.removesuffix(f"/{role}").rpartition("/")[2]
                names[variable] = (stage, "t" if role == "step" else role)
    stages = Counter(name for stage, name in set(names.values()) if stage)
    plain = {
        name
        for (stage, name), node in zip(names.values(), names, strict=True)
        if not stage and node.op != "hyper"
    }
    return {
        node: f"{stage}.{name}" if stage and (stages[name] > 1 or name in plain) else name
        for node, (stage, name) in names.items()
    }


def _is_float(node: Node) -> bool:
    return node.dtype.kind == "f"


def _mixes(nodes: list[Node], op: str) -> bool:
    """Whether two weights, or two inputs, meet other than in a reduction over many tensors."""
    sources: dict[Node, Node] = {}
    for node in nodes:
        leaf = node.assignment.variable if node.op == "assign" else node
        found = {sources[operand] for operand in _operands(node) if operand in sources}
        if leaf.op == op and _is_float(leaf) and leaf.tensor.role in ("weight", "grad"):
            found.add(leaf)
        elif leaf.op == op == "variable" and leaf.tensor.owner is not None:
            found.add(weight_of(leaf))
        if node.op != "total" and found:
            if len(found) > 1:
                return True
            sources[node] = found.pop()
    return False
