"""State of any shape, and state that all weights share."""

import numpy as np
import pytest

import symopt as so
from tests.closeness import assert_same_change


class Mixing(so.Optimizer):
    """Keeps a matrix for each weight, and a running sum of squares and a first norm for all."""

    lr = so.Hyper(0.1)
    halved = so.Option(False)

    def make_multiple(self, weights, grads, graph):
        total = graph.state(self, None, "total")
        first = graph.state(self, None, "first", initial=so.norm(grads))
        new_total = total + so.sum([g * g for g in grads])
        graph.update(total, new_total)
        scale = first / so.sqrt(new_total) / graph.count(self, None)
        updates = []
        for w, g in zip(weights, grads, strict=True):
            h = self.hyper(w, graph)
            left = graph.state(self, w, "left", shape=(w.shape[0],) * 2, initial="identity")
            step = h.lr * scale * (left @ g)
            new = w - (step / 2 if h.halved else step)
            updates.append(graph.update(w, new, {left: left + 0.1 * (g @ g.T)}))
        return updates


def expected(start, steps):
    weights = [w.astype(float) for w in start]
    lefts, total = [np.eye(len(w)) for w in start], 0
    for count, grads in enumerate(steps, 1):
        total += sum((g.astype(float) ** 2).sum() for g in grads)
        first = total**0.5 if count == 1 else first  # noqa: F821
        for w, g, left in zip(weights, grads, lefts, strict=True):
            w -= 0.1 * first / total**0.5 / count * (left @ g) / (2 if count > 2 else 1)
            left += 0.1 * g @ g.T
    return weights


@pytest.fixture
def problem():
    random = np.random.default_rng(0)
    start, *steps = (
        [random.normal(size=shape).astype("float32") for shape in [(3, 5), (4, 4)]]
        for _ in range(5)
    )
    return start, steps


def test_bind_resumes_and_rebuilds(problem, tmp_path):
    start, steps = problem
    weights = [w.copy() for w in start]
    stepper = so.bind(Mixing(), weights)
    stepper.step(steps[0])
    stepper.save(tmp_path / "saved")
    stepper = so.bind(Mixing(), weights)
    stepper.load(tmp_path / "saved")
    for count, grads in enumerate(steps[1:], 2):
        stepper.optimizer.halved = count > 2
        stepper.step(grads)
    assert_same_change(weights, expected(start, steps), start, steps=4)


def test_torch_resumes_and_rebuilds(problem):
    torch = pytest.importorskip("torch")
    from symopt.torch import Optimizer

    start, steps = problem
    params = [torch.tensor(w, requires_grad=True) for w in start]
    optimizer = Optimizer(params, Mixing())
    for count, grads in enumerate(steps, 1):
        if count == 2:
            saved, optimizer = optimizer.state_dict(), Optimizer(params, Mixing())
            optimizer.load_state_dict(saved)
        optimizer.param_groups[0]["halved"] = count > 2
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
    assert_same_change(params, expected(start, steps), start, steps=4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shape": (2, 2), "per": "row"}, "only one of"),
        ({"shape": (2,), "initial": "identity"}, "cannot be an identity"),
        ({"shape": (2, 2), "initial": "eye"}, "or 'identity'"),
        ({"shape": (-1, 2)}, "negative length"),
    ],
)
def test_refusals(keywords, message):
    graph = so.Graph()
    with pytest.raises(so.GraphError, match=message):
        graph.state(so.SGD(), graph.zeros((2, 3)), "s", **keywords)
