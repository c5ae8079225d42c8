"""How names, numbers and operations are written, as text and as LaTeX."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

OR, AND, COMPARISON, SUM, PRODUCT, NEGATION, POWER, ATOM = range(8)

_GREEK = {name: name for name in ("alpha", "beta", "gamma", "delta", "eta", "mu", "rho", "tau")}
_GREEK |= {"eps": "epsilon", "lambd": "lambda"}

# The precedence, text and LaTeX of each infix operation.
_INFIX = {
    "or": (OR, " or ", r" \lor "),
    "and": (AND, " and ", r" \land "),
    "less": (COMPARISON, " < ", " < "),
    "less_equal": (COMPARISON, " <= ", r" \le "),
    "greater": (COMPARISON, " > ", " > "),
    "greater_equal": (COMPARISON, " >= ", r" \ge "),
    "equal": (COMPARISON, " == ", " = "),
    "not_equal": (COMPARISON, " != ", r" \ne "),
    "add": (SUM, " + ", " + "),
    "sub": (SUM, " - ", " - "),
    "mul": (PRODUCT, "*", r" \cdot "),
    "matmul": (PRODUCT, " @ ", r" \, "),
    "div": (PRODUCT, "/", ""),
}
_PREFIX = {"neg": ("-", "-"), "not": ("not ", r"\lnot ")}
_LATEX = {
    "div": r"\frac{{{0}}}{{{1}}}",
    "sqrt": r"\sqrt{{{0}}}",
    "abs": r"\left|{0}\right|",
    "floor": r"\left\lfloor {0} \right\rfloor",
    "ceil": r"\left\lceil {0} \right\rceil",
    "where": r"\begin{{cases}} {1} & \text{{if }} {0} \\ {2} & \text{{otherwise}} \end{{cases}}",
}


class Term(NamedTuple):
    text: str
    latex: str
    precedence: int = ATOM

    def within(self, precedence: int) -> "Term":
        if self.precedence >= precedence:
            return self
        return Term(f"({self.text})", rf"\left({self.latex}\right)")


def escaped(text: str) -> str:
    """`text` for use within a LaTeX command, where it can start no other."""
    return re.sub(r"[^\w .,/()-]", "?", text).replace("_", r"\_").replace(" ", r"\ ")


def symbol(name: str, primes: int = 0) -> Term:
    parts = re.fullmatch(r"([A-Za-z]+)(\d*)", name)
    if parts and (parts[1] in _GREEK or len(parts[1]) == 1):
        latex = "\\" + _GREEK[parts[1]] if parts[1] in _GREEK else parts[1]
        latex += f"_{{{parts[2]}}}" if parts[2] else ""
    else:
        latex = rf"\mathrm{{{escaped(name)}}}"
    text = name if re.fullmatch(r"[^\W\d][\w.]*", name) else repr(name)
    return Term(text + "'" * primes, latex + "'" * primes)


def number(value: float) -> Term:
    text = str(int(value)) if value.is_integer() and abs(value) < 1e15 else repr(value)
    if math.isinf(value):
        return Term(text, text.replace("inf", r"\infty"), NEGATION)
    digits, _, exponent = text.partition("e")
    if exponent:
        return Term(text, rf"{digits} \times 10^{{{int(exponent)}}}", PRODUCT)
    return Term(text, text, NEGATION if value < 0 else ATOM)


def function(name: str, args: Sequence[Term]) -> Term:
    text, latex = ", ".join(a.text for a in args), ", ".join(a.latex for a in args)
    latex = rf"\operatorname{{{escaped(name)}}}\left({latex}\right)"
    return Term(f"{symbol(name).text}({text})", latex)


def transposed(matrix: Term) -> Term:
    matrix = matrix.within(ATOM)
    return Term(f"{matrix.text}.T", rf"{{{matrix.latex}}}^\top")


def operation(op: str, args: Sequence[Term]) -> Term:
    """Brackets show the order of evaluation, also where mathematics would not need them."""
    if op in _INFIX:
        precedence, text, latex = _INFIX[op]
        left, right = args[0].within(precedence), args[1].within(precedence + 1)
        term = Term(left.text + text + right.text, left.latex + latex + right.latex, precedence)
    elif op in _PREFIX:
        (text, latex), operand = _PREFIX[op], args[0].within(POWER)
        term = Term(text + operand.text, latex + operand.latex, NEGATION if op == "neg" else AND)
    elif op == "pow":
        base, exponent = args[0].within(ATOM), args[1].within(NEGATION)
        term = Term(f"{base.text}**{exponent.text}", f"{{{base.latex}}}^{{{args[1].latex}}}", POWER)
    else:
        term = function({"maximum": "max", "minimum": "min"}.get(op, op), args)
    if op in _LATEX:
        return term._replace(latex=_LATEX[op].format(*(arg.latex for arg in args)))
    return term
