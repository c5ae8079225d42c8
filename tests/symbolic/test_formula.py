"""sympy expressions as nodes, and as data."""

import json

import numpy as np
import pytest
import sympy
from sympy.codegen.cfunctions import expm1, log1p

import symopt as so
from symopt.symbolic import functions as f
from symopt.symbolic.formula import ELEMENTWISE, REDUCTIONS, Formula
from symopt.symbolic.trees import from_tree, to_tree

x, y = sympy.symbols("x y", real=True)
X, Y = np.array([[-1.5, 0, 2], [0.25, 3, -2]]), np.array([[2, 1, 2], [0.5, 4, 0.75]])


def rows(function):
    return function(X, axis=1, keepdims=True)


def flag(condition):
    return sympy.Piecewise((1, condition), (0, True))


CASES = [
    (-x - y / 3 + sympy.pi, -X - Y / 3 + np.pi),
    (1 / (y * (x + 5)) + y**-1.5 + y**x, 1 / (Y * (X + 5)) + Y**-1.5 + Y**X),
    (abs(x) + sympy.sign(x) * sympy.sqrt(y), abs(X) + np.sign(X) * np.sqrt(Y)),
    (sympy.sin(x) + 2 * sympy.cos(x) + 3 * sympy.tan(x), np.sin(X) + 2 * np.cos(X) + 3 * np.tan(X)),
    (sympy.atan(x) + 2 * sympy.atan2(x, y), np.arctan(X) + 2 * np.arctan2(X, Y)),
    (sympy.exp(x) + sympy.log(y) * sympy.tanh(x), np.exp(X) + np.log(Y) * np.tanh(X)),
    (expm1(x) + log1p(y), np.expm1(X) + np.log1p(Y)),
    (sympy.floor(x) + 2 * sympy.ceiling(x) + x % y, np.floor(X) + 2 * np.ceil(X) + X % Y),
    (sympy.Max(x, y, 1) - sympy.Min(x, 1), np.maximum(np.maximum(X, Y), 1) - np.minimum(X, 1)),
    (sympy.Heaviside(x), np.heaviside(X, 0.5)),
    (sympy.Piecewise((1, x < 0), (2, x <= 2), (y, True)), np.select([X < 0, X <= 2], [1, 2], Y)),
    (flag((x > 0) & (y >= 2) | sympy.Eq(x, 0)), (X > 0) & (Y >= 2) | (X == 0)),
    (flag(~((x > 0) & sympy.Ne(x, y))), ~((X > 0) & (X != Y))),
    (sympy.ITE(x > 0, y > 1, y > 0.9), np.where(X > 0, Y > 1, Y > 0.9)),
    (flag(f.isfinite(y / x)), X != 0),
    (f.sum(x) + f.mean(y) * f.norm(x), X.sum() + Y.mean() * np.linalg.norm(X)),
    (f.max(x) / f.min(x) + f.size(x), 3 / -2 + 6),
    (f.row_sum(x) + f.row_mean(x) * f.row_max(x), rows(np.sum) + rows(np.mean) * rows(np.max)),
    (f.global_sum(x) + f.global_mean(y) * f.global_max(x), 2 * X.sum() + 3 * Y.mean()),
    (f.global_norm(x), np.sqrt(2 * (X**2).sum())),
]


def value_of(expression):
    graph = so.Graph()
    values = {x: [graph.variable(X), graph.variable(X)], y: [graph.variable(Y), graph.variable(Y)]}
    node = Formula(expression).build(graph, values)[0]
    return so.Runtime(graph, "numpy").compile([], [node]).execute()[0]


@pytest.mark.parametrize(("expression", "expected"), CASES, ids=range(len(CASES)))
def test_an_expression_has_the_value_of_numpy_also_after_json(expression, expected):
    np.testing.assert_allclose(value_of(expression), expected, rtol=1e-14)
    tree = json.loads(json.dumps(to_tree(expression)))
    assert to_tree(from_tree(tree)) == tree
    np.testing.assert_array_equal(value_of(from_tree(tree)), value_of(expression))


def test_the_cases_have_every_supported_function():
    parts = (part for case, _ in CASES for part in sympy.preorder_traversal(case))
    assert {*ELEMENTWISE, *REDUCTIONS} <= {type(part).__name__ for part in parts}


def test_division_and_subtraction_are_recovered_and_no_digit_is_lost():
    graph = so.Graph()
    a, b = graph.zeros(2), graph.zeros(2)
    number = 0.1234567890123456789
    for expression, node in [
        (x / y, a / b),
        (y - x, b - a),
        (x**2, a * a),
        (number * x, number * a),
    ]:
        assert Formula(expression).build(graph, {x: [a], y: [b]})[0] is node


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (x + sympy.erf(x), "erf is not supported"),
        (sympy.Function("mine")(x), "mine is not supported"),
        (sympy.I * x, "ImaginaryUnit is not supported"),
        (sympy.Piecewise((x, x > 0)), "last branch"),
        (f.sum(x, y), "one argument"),
        ("x + 1", "sympy expression"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(expression, message):
    with pytest.raises(so.GraphError, match=message):
        Formula(expression)
