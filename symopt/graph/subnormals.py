"""When a step may flush subnormal numbers to zero.

Flushing moves a value by less than 1.2e-38. That is harmless until something magnifies it: a
division, a logarithm, a sign or a comparison. Their operands must be *unaffected*, as a value is
once a large enough number, such as `eps`, has been added to it. A root makes the error larger, and
so asks for a larger number. Factors other than constants are taken to be of ordinary size.
"""

import math

from symopt.graph.node import TRANSPARENT, Node, Tier, constant_value
from symopt.graph.operations import OPERATIONS
from symopt.graph.settings import Cell

_ERROR = 2.0**-126
_MARGIN = 2.0**23  # an error this many times smaller than a sum is lost in its rounding
_LEAST_FLOOR = math.sqrt(_ERROR) * _MARGIN  # about 1e-12: enough also for state that holds a root

# The least value that some hyperparameters must have. None stands for what none can ensure.
Floors = tuple[tuple[Cell, float], ...] | None

_COMPARISONS = {op for op, each in OPERATIONS.items() if each.kind == "test"} - {"isfinite"}
# The arguments in which the least change may have a large effect.
_MAGNIFIED = {
    **dict.fromkeys(("log", "sign", "floor", "ceil"), (0,)),
    **dict.fromkeys(("div", "atan2"), (1,)),
    "mod": (0, 1),
}
_SOURCES = {"variable", "input", "exp"}  # may be subnormal whatever their arguments are
_PLAIN = {"variable", "input", "add", "sub", "mul", "assign", "carry"}
_HOST = Tier.HOST
_SUMS = {"reduce", "row_reduce", "total", "exchange"}


def flush_floors(nodes: list[Node]) -> dict[Cell, float] | None:
    """The floors under which every magnified value among `nodes` is unaffected."""
    analysis = _Analysis()
    floors: dict[Cell, float] = {}
    for node in nodes:
        if node.tier is _HOST or analysis.is_ordinary(node):
            continue
        if node in node.graph.flush_safe:
            analysis.unaffected[node] = ()
            continue
        needed = analysis.needs(node)
        if needed is None:
            return None
        for cell, least in needed:
            floors[cell] = max(least, floors.get(cell, 0))
        analysis.visit(node)
    return floors


class _Analysis:
    def __init__(self) -> None:
        self.unaffected: dict[Node, Floors] = {}  # with the floors that this depends on
        self._errors: dict[Node, float] = {}  # bounds for the other nodes, if above `_ERROR`

    def is_ordinary(self, node: Node) -> bool:
        """A shortcut for most nodes: they magnify nothing, and have the least error."""
        if node.op not in _PLAIN or node.dtype.kind != "f":
            return False
        for arg in node.args:
            if arg in self._errors or arg in self.unaffected:
                return False
            if arg.tier is _HOST and (arg.op == "const" or node.op in ("add", "sub")):
                return False
        return True

    def needs(self, node: Node) -> Floors:
        """The floors without which `node` would magnify an error."""
        op, args = node.op, node.args
        if op in _MAGNIFIED:
            return self._all([args[position] for position in _MAGNIFIED[op]])
        if op == "pow":
            return () if _positive_constant(args[1]) else self._all([args[0]])
        if op not in _COMPARISONS or args[0] is args[1]:
            return ()
        far_from_zero = self._absorbed(args, signed=False)
        return self._all(args) if far_from_zero is None else far_from_zero

    def visit(self, node: Node) -> None:
        op, args = node.op, node.args
        if node in node.graph.unguarded:
            op, args = "cast", (node.graph.unguarded[node],)
        elif op in TRANSPARENT or op == "reduce" or op == "lookup":
            args = args[:1]
        elif op == "where" or op == "assign":
            args = args[1:]
        if node.dtype.kind != "f" or op == "sign":
            self.unaffected[node] = ()
            return
        if op in _SOURCES:
            return
        floors = None
        if op == "add" or op == "sub" or op == "maximum":
            floors = self._absorbed(args, signed=op == "maximum")
        if floors is None and op == "maximum":
            floors = self._all([arg for arg in args if self._is_floored(arg)] or args)
        if floors is None:
            floors = self._all(args)
        if floors is not None and not (op == "mul" and 0 < _factor(args) < _LEAST_FLOOR):
            self.unaffected[node] = floors
            return
        error = max([self._errors.get(arg, _ERROR) for arg in args])
        if op == "sqrt":
            error = math.sqrt(error)
        elif op == "pow" and _positive_constant(args[1]):
            error = error ** min(constant_value(args[1]), 1)
        elif op == "mul":
            error *= _factor(args)
        elif op in _SUMS and isinstance(args[0].size, int):
            error *= len(args) * args[0].size / max(node.size, 1)
        if error > _ERROR:
            self._errors[node] = error

    def _all(self, nodes: list[Node] | tuple[Node, ...]) -> Floors:
        """The floors under which all of `nodes` are unaffected."""
        floors: tuple[tuple[Cell, float], ...] = ()
        for node in nodes:
            if node.tier is not _HOST:
                own = self.unaffected.get(node)
                if own is None:
                    return None
                floors = tuple(dict.fromkeys(floors + own)) if floors else own
        return floors

    def _absorbed(self, args: tuple[Node, ...], signed: bool) -> Floors:
        """The floors under which one of two operands is a scalar far above the other's error."""
        value, scalar = reversed(args) if args[0].tier is _HOST else args
        if scalar.tier is not _HOST:
            return None
        if self.unaffected.get(value) == ():
            return ()
        least = max(self._errors.get(value, _ERROR) * _MARGIN, _LEAST_FLOOR)
        return _at_least(scalar, least, signed)

    def _is_floored(self, node: Node) -> bool:
        """Whether it is a floor added to what is never negative, as `abs(g) + eps` is."""
        is_sum = node.op == "add" and node.tier is not _HOST and self.unaffected.get(node)
        return bool(is_sum) and all(map(_is_never_negative, node.args))


def _at_least(scalar: Node, least: float, signed: bool) -> Floors:
    while scalar.op == "cast" or (scalar.op == "neg" and not signed):
        scalar = scalar.args[0]
    if scalar.op == "hyper":
        return ((scalar.cell, least),)
    if scalar.op == "const":
        value = constant_value(scalar)
        return () if (value if signed else abs(value)) >= least else None
    if scalar.op == "maximum":
        found = [_at_least(arg, least, signed=True) for arg in scalar.args]
        return min((floors for floors in found if floors is not None), key=len, default=None)
    return None


def _is_never_negative(node: Node) -> bool:
    if node.op == "mul" and node.args[0].tier is _HOST:  # a decay
        node = node.args[1]
    is_square = node.op == "variable" and node.tensor.kind == "square"
    return is_square or node.tier is _HOST or node.op in ("abs", "sqrt")


def _positive_constant(node: Node) -> bool:
    return node.op == "const" and constant_value(node) > 0


def _factor(args: tuple[Node, ...]) -> float:
    """The size of the constant in a product, or 1."""
    for arg in args:
        if arg.op == "const":
            return abs(constant_value(arg))
    return 1.0
