"""A mistake raises on the line that makes it, and names the tensor."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import symopt as so

RULE = SimpleNamespace(stage="rule")

MISTAKES = {
    r"Cannot add 'w' \(float32, shape \(4, 3\)\) and 'v' \(float32, shape \(4,\)\)": (
        lambda graph, w: w + graph.input(4, name="v")
    ),
    "'x'.* belongs to another graph": lambda graph, w: w * so.Graph().input(3, name="x"),
    "got ndarray. Arrays enter a graph through": lambda graph, w: w + np.ones(3),
    "real number, got ndarray": lambda graph, w: np.ones(3) * w,
    "real number, got complex": lambda graph, w: w * 1j,
    "use so.where, not `if`": lambda graph, w: max(w, 0),
    "'w'.* has no value until the step runs": lambda graph, w: 1 if w == 0 else 2,
    "use symopt's functions, such as so.sqrt": lambda graph, w: math.sqrt(w),
    "where needs a boolean.* 'w'": lambda graph, w: so.where(w, 1, 0),
    "and needs a boolean.* 'w'": lambda graph, w: (w > 0) & w,
    "sqrt needs at least one node": lambda graph, w: so.sqrt(2.0),
    r"Cannot reshape 'w'.* to \(5,\)": lambda graph, w: so.reshape(w, (5,)),
    "Cannot convert 'w'.* to int32": lambda graph, w: so.astype(w, "int32"),
    "Cannot reduce 'w'.* axis 2 is out of bounds": lambda graph, w: so.sum(w, 2),
    "takes at least one node": lambda graph, w: so.norm([]),
    "already has a tensor named 'w'": lambda graph, w: graph.input(3, name="w"),
    "A name is a string that is not empty": lambda graph, w: graph.zeros(3, name=""),
    "shape of 'x' has a negative length": lambda graph, w: graph.input((3, -1), name="x"),
    "shape of 'x' must be whole numbers": lambda graph, w: graph.input((2.5,), name="x"),
    "'x' has the unknown dtype 'flaot'": lambda graph, w: graph.input(3, "flaot", "x"),
    "'x' has dtype int64": lambda graph, w: graph.variable(np.arange(3), "x"),
    "'x' has dtype complex": lambda graph, w: graph.variable([1j], "x"),
    "'x' needs floats and at least one axis": lambda graph, w: graph.sparse_input((), name="x"),
    "duplicates='mean'": lambda graph, w: graph.sparse_input(3, duplicates="mean"),
    "'g'.* is not a variable": lambda graph, w: graph.update(graph.input(3, name="g"), 0),
    r"Cannot update 'w'.* with a value of shape \(2, 4, 3\)": (
        lambda graph, w: graph.update(w, w + graph.input((2, 1, 1)))
    ),
    "Cannot update 'n'.* with a value of dtype float": (
        lambda graph, w: graph.update(graph.variable(0, "n"), 0.5)
    ),
    "condition on 'w'.* must be a boolean": lambda graph, w: graph.update(w, 0, where=w),
    r"condition on 'w'.* but is 'm' \(bool, shape \(3,\)\)": (
        lambda graph, w: graph.update(w, w, where=graph.input(3, "bool", "m"))
    ),
    "state 'w/rule/m' has per='column'": lambda graph, w: graph.state(RULE, w, "m", per="column"),
    "no variable 'W'. Did you mean 'w'": lambda graph, w: graph.lookup("W"),
    "No rule exposes 'grad_norm'": lambda graph, w: graph.exposed("grad_norm"),
    "'w'.* updates no variable": lambda graph, w: so.lower(graph, [w]),
    "'w'.* has two independent updates": (
        lambda graph, w: so.lower(graph, [graph.update(w, w + 1), graph.update(w, w * 2)])
    ),
    "Unknown target 'tpu'": lambda graph, w: so.lower(graph, [], target="tpu"),
    "A runtime needs a Graph, not Node": lambda graph, w: so.Runtime(w),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_once_and_leaves_the_graph_usable(message):
    graph = so.Graph()
    w = graph.zeros((4, 3), name="w")
    with pytest.raises(so.GraphError, match=message):
        MISTAKES[message](graph, w)
    runtime = so.Runtime(graph, "numpy")
    runtime.compile(graph.update(w, w + 5)).execute()
    assert (runtime.read(w) == 5).all()
