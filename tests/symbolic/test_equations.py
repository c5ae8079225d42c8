"""Printed equations say what the graph computes."""

import re
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from symopt.symbolic.equations import Equations
from tests.closeness import assert_same_change
from tests.optimizers.table import TABLE

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("where", "sqrt", "sign", "abs", "floor", "expm1")},
    "max": np.maximum,
    "min": np.minimum,
    "mean": np.mean,
    "row_mean": lambda x: x.mean(1, keepdims=True),
}


def run_text(text, values):
    """One step of the printed equations, read as Python."""
    text = re.sub(r"\bsum\(", "total(", text.replace("'", "_new"))
    text = re.sub(r"where\((.*?) or (.*?),", r"where((\1) | (\2),", text)
    names = defaultdict(float, FUNCTIONS | {"total": np.sum} | values)
    with np.errstate(all="ignore"):
        exec(text, {}, names)
    return {name[:-4]: value for name, value in names.items() if name.endswith("_new")}


@pytest.mark.parametrize("name", TABLE)
def test_the_printed_equations_compute_the_reference(name):
    rng, optimizer = np.random.default_rng(0), TABLE[name].make()
    graph, initial = so.Graph(), rng.standard_normal((2, 3))
    optimizer.make(graph.variable(initial), graph.input((2, 3)), graph)
    values = {}
    for key, value in optimizer.values().items():
        items = enumerate(value, 1) if isinstance(value, tuple) else ()
        values |= {key: value} | {f"{key[:-1]}{number}": item for number, item in items}
    values |= {node.tensor.role: np.float64(node.tensor.fill) for node in graph.variables.values()}
    values["w"] = initial
    reference, text = TABLE[name].reference(initial), str(optimizer.equations())
    for _ in range(8):
        values["g"] = rng.standard_normal((2, 3))
        values |= run_text(text, values)
        assert_same_change(values["w"], reference.step(values["g"]), initial, tolerance=1e-11)


def test_text_and_latex_of_a_rule():
    optimizer = so.ProximalAdagrad(0.1)
    assert "sum' = sum + g*g" in str(optimizer.equations()).splitlines()
    latex = so.Adam()._repr_latex_()
    assert latex.startswith("$$\\begin{aligned}") and latex.endswith("\\end{aligned}$$")
    assert r"1 - {\beta_{2}}^{t'}" in latex and r"\sqrt{\mathrm{exp\_avg\_sq}'}" in latex


def test_a_chain_prints_its_conditions_and_names_its_stages():
    optimizer = so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(1), so.L1(1), so.L2(1), so.SGD())
    text = str(optimizer.equations())
    assert "grad_norm = sqrt(sum_over_tensors(sum(g*g)))" in text
    assert "L1.coefficient*sign(w)" in text and "L2.coefficient*w" in text
    assert "w' = w - lr*decayed_3    if finite" in text


def printed(optimizer, dtype="float32", names=("a",), sparse=False):
    graph = so.Graph()
    weights = [graph.zeros((64, 64), dtype, name) for name in names]
    grads = [(graph.sparse_input if sparse else graph.input)((64, 64), dtype) for _ in names]
    return Equations(optimizer.make_multiple(weights, grads, graph))


def test_many_tensors_and_sparse_ones_print_as_one():
    expected = str(so.LAMB().equations())
    assert str(printed(so.LAMB(), names="abcde")) == expected
    assert str(printed(so.LAMB(), sparse=True)) == expected


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"rounding": "master"}, "full_weight = where(bfloat16(master) == w, master, w)"),
        ({"rounding": "kahan"}, "compensation' = w' - bfloat16(w')"),
        ({"rounding": "stochastic"}, "draws' = draws + 1"),
        ({"rounding": "nearest", "state_dtype": "8bit"}, "draws' = draws + 1"),
    ],
)
def test_narrow_storage(options, line):
    equations = printed(so.chain(so.AdamW(**options), so.EMA()), ml_dtypes.bfloat16)
    lines = str(equations).splitlines()
    assert line in lines
    assert "exp_avg' = beta1*exp_avg + (1 - beta1)*g" in lines
    assert not re.search("keyed|refined|narrowed", equations.text + equations.latex)


def test_a_whole_training_step():
    graph = so.Graph()
    ids, labels = (graph.input((None,), "int64", name) for name in ("ids", "labels"))
    table, w, b = graph.zeros((9, 4), name="e"), graph.zeros((4, 3), name="u"), graph.zeros(3)
    hidden = graph.label(so.relu(so.lookup(table, ids)), "hidden")
    loss = graph.label(so.cross_entropy(graph.label(hidden @ w + b, "logits"), labels), "loss")
    equations = Equations(so.SGD().minimize(loss), [loss])
    for part in ("lookup(e, ids)", "logits = hidden @ u + ", "hidden.T @ ", " @ u.T", "loss = "):
        assert part in equations.text
    assert r"{\mathrm{hidden}}^\top" in equations.latex


def test_the_name_of_a_tensor_stays_text():
    optimizer, name = so.SGD(), "x}$\\input{y}\n%"
    optimizer.configure(name, maximize=True)
    equations = printed(optimizer, names=["a", name])
    assert repr(name) in equations.text
    assert not re.search(r"\\input|[$%]", equations.latex)
    assert equations.latex.count("{") == equations.latex.count("}")
