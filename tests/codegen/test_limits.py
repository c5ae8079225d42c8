"""Past each stated limit, symopt refuses before it builds anything."""

import pytest

import symopt as so
from symopt.graph import limits


def test_elements():
    with pytest.raises(so.GraphError, match=r"'w' has shape .* the limit is 17,592,186,044,416"):
        so.Graph().zeros((limits.MOST_ELEMENTS // 2, 3), name="w")


def test_tensors(monkeypatch):
    monkeypatch.setattr("symopt.graph.variables.MOST_TENSORS", 3)
    graph = so.Graph()
    weight, grad = graph.zeros(2, name="w"), graph.input(2)
    with pytest.raises(so.GraphError, match=r"No room for .*: a graph holds 3 tensors"):
        so.Adam().make(weight, grad, graph)


def chain_of(length, link):
    graph = so.Graph()
    value = weight = graph.zeros(5, name="w")
    for _ in range(length):
        value = link(value)
    return graph, graph.update(weight, value)


def test_operations_for_each_element():
    assert so.lower(*chain_of(limits.MOST_OPERATIONS - 10, so.sqrt)).source
    with pytest.raises(so.GraphError, match=r"Each element of 'w' .* the limit is 20,000"):
        so.lower(*chain_of(limits.MOST_OPERATIONS, so.sqrt))


def test_kernels():
    with pytest.raises(so.GraphError, match="kernels; the limit is 2,000"):
        so.lower(*chain_of(limits.MOST_KERNELS + 1, lambda x: x / so.sum(x)))
