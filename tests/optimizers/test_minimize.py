"""`minimize`: which variables it trains, and what it returns."""

import pytest

import symopt as so
from tests.optimizers.driver import assert_near


def model():
    graph = so.Graph()
    a, b, c, _ = (
        graph.variable([value], name)
        for name, value in zip("abcd", [3.0, 4.0, 1.0, 9.0], strict=True)
    )
    return graph, so.sum((a * a + b * b) / 2 * so.stop_gradient(c))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [2.4, 3.2, 1, 9]),
        ({"variables": ["b", "b"]}, [3, 3, 1, 9]),
        ({"exclude": "b"}, [2, 4, 1, 9]),
        ({"variables": ["a", "b"], "exclude": ["a", "d"]}, [3, 3, 1, 9]),
    ],
)
def test_a_chain_trains_the_chosen_variables(arguments, expected):
    graph, loss = model()
    optimizer = so.chain(so.ClipByGlobalNorm(1, eps=0), so.SGD(1))
    updates = optimizer.minimize(loss, **arguments)
    weights, grads = zip(*updates.pairs, strict=True)
    runtime = so.Runtime(graph, "numpy")
    before = [runtime.read(weight) for weight in weights]
    assert_near(runtime.compile(updates, grads).execute(), before)
    assert_near([runtime.read(name).item() for name in "abcd"], expected)
    assert list(graph.optimizers) == [optimizer]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variables": ["c"]}, "no gradient by 'c'"),
        ({"exclude": ["e"]}, "no variable 'e'"),
        ({"exclude": ["a", "b"]}, "no variable to train"),
    ],
)
def test_a_wrong_choice_is_refused(arguments, message):
    with pytest.raises(so.GraphError, match=message):
        so.SGD().minimize(model()[1], **arguments)
