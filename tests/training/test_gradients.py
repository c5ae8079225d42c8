"""so.grad against torch.autograd, and the kernels of whole steps against the evaluator."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import symopt as so
from symopt.graph.elementwise import elementwise
from symopt.graph.operations import OPERATIONS
from tests.closeness import assert_same_change

UNARY = {
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: torch.logaddexp(x, x.new_zeros(())),
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "log_softmax": lambda x: torch.log_softmax(x, -1),
    "softmax": lambda x: torch.softmax(x, -1),
    "tanh": torch.tanh,
    "sin": torch.sin,
    "abs": torch.abs,
}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "norm": lambda x, axis, keepdims: torch.linalg.vector_norm(x, 2, axis, keepdims),
}


class Twins:
    """One computation, in symopt and in torch. A value is a pair."""

    def __init__(self, seed=0):
        self.graph, self.rng = so.Graph(), np.random.default_rng(seed)
        self.leaves, self.feeds, self.terms = [], {}, []

    def leaf(self, shape=(), values=None):
        array = np.array(self.rng.standard_normal(shape) if values is None else values, np.float64)
        self.leaves.append((self.graph.variable(array), torch.tensor(array, requires_grad=True)))
        return self.leaves[-1]

    def indices(self, shape, limit):
        node = self.graph.input(shape, "int64")
        self.feeds[node] = self.rng.integers(0, limit, shape)
        return node, torch.tensor(self.feeds[node])

    def observe(self, node, tensor):
        """Adds it to the loss, with a different factor for each element."""
        assert node.shape == tuple(tensor.shape)
        factors = self.graph.input(node.shape, "float64")
        self.feeds[factors] = np.array(self.rng.standard_normal(node.shape))
        expected = (tensor * torch.tensor(self.feeds[factors])).sum()
        self.terms.append((node * factors, expected))

    def check(self, **backend):
        loss, expected = so.sum([t[0] for t in self.terms]), sum(t[1] for t in self.terms)
        nodes, tensors = zip(*self.leaves, strict=True)
        wanted = [expected, *torch.autograd.grad(expected, tensors)]
        step = so.Runtime(self.graph, **backend).compile([], [loss, *so.grad(loss, nodes)])
        for position, actual in enumerate(step.execute(self.feeds)):
            assert_same_change(actual, wanted[position], what=f"output {position}", tolerance=1e-10)


def test_every_elementwise_operation_has_torchs_gradient():
    twins = Twins()
    renamed = {"mod": "remainder"}
    for op, operation in OPERATIONS.items():
        if operation.kind in ("real", "number"):
            shapes = [(3, 5), (5,)][: operation.numpy.nin]
            nodes, tensors = zip(
                *(twins.leaf(values=twins.rng.uniform(0.2, 3, shape)) for shape in shapes),
                strict=True,
            )
            twins.observe(elementwise(op, *nodes), getattr(torch, renamed.get(op, op))(*tensors))
    twins.check(device="numpy")


def test_zeros_ties_and_large_values():
    twins = Twins()
    for name, function in UNARY.items():
        x, t = twins.leaf(values=[0.0, -800.0, 800.0, 1.5, -0.3])
        twins.observe(getattr(so, name)(x), function(t))
    (x, t), (p, q) = twins.leaf(values=[0.0, 0.0, 2.0, 2.0]), twins.leaf(values=[2.0, 1, 0, 2])
    for ours, theirs in [
        (x**p, t**q),
        (x**2 + x**3 + x**1.5, t**2 + t**3 + t**1.5),
        (so.maximum(x, p), torch.maximum(t, q)),
        (so.minimum(x, p), torch.minimum(t, q)),
        (so.max(x), t.amax()),
        (x.sum() * p.mean(0), t.sum() * q.mean(0)),
        (so.max([x, p * 0.5]), torch.cat([t, q * 0.5]).amax()),
        (so.norm(x * 0), (t * 0).norm()),
        (so.stop_gradient(x) * p, t.detach() * q),
    ]:
        twins.observe(ours, theirs)
    twins.check(device="numpy")


def test_products_of_every_arrangement(backend):
    twins = Twins()
    for left, right in [((5, 7), (7, 3)), ((2, 3, 7), (7, 4)), ((7,), (7, 3)), ((5, 7), (7,))]:
        (a, s), (b, t) = twins.leaf(left), twins.leaf(right)
        twins.observe(a @ b, s @ t)
    (a, s), (b, t), (c, u) = twins.leaf((7, 5)), twins.leaf((3, 7)), twins.leaf((7,))
    twins.observe(a.T @ b.T, s.T @ t.T)
    twins.observe(c @ c, u @ u)
    twins.check(**backend)


@pytest.mark.slow_on("gpu")
def test_reductions_and_transposes_over_any_axes(backend):
    twins = Twins()
    x, t = twins.leaf((3, 4, 5))
    cases = [("sum", 0), ("mean", (0, 1)), ("max", 1), ("sum", (0, 2)), ("min", 0), ("norm", 2)]
    for position, (name, axis) in enumerate(cases):
        keep = bool(position % 2)
        twins.observe(getattr(so, name)(x, axis, keepdims=keep), REDUCTIONS[name](t, axis, keep))
    twins.observe(x.transpose(2, 0, 1).reshape(10, -1), t.permute(2, 0, 1).reshape(10, -1))
    twins.check(**backend)


@pytest.mark.slow_on("gpu")
def test_lookups_and_losses(backend):
    twins = Twins()
    (table, s), (vector, v), (w, t) = twins.leaf((9, 20)), twins.leaf((9,)), twins.leaf((60, 37))
    (words, i), (labels, j) = twins.indices((6, 3), 9), twins.indices((6,), 37)
    logits, scores = table[words].reshape(6, -1) @ w, s[i].reshape(6, -1) @ t
    for smoothing in (0, 0.2):
        twins.observe(
            so.cross_entropy(logits, labels, label_smoothing=smoothing),
            functional.cross_entropy(scores, j, label_smoothing=smoothing),
        )
    target, u = twins.leaf((6, 3))
    twins.observe(so.mean_squared_error(vector[words], target), functional.mse_loss(v[i], u))
    twins.check(**backend)


def test_a_gradient_has_a_gradient():
    twins = Twins()
    (table, s), (w, t), (words, i) = twins.leaf((5, 3)), twins.leaf((3, 2)), twins.indices((7,), 5)
    ours = so.grad(so.sum(so.tanh(table[words] @ w)), [table, w])
    theirs = torch.autograd.grad(torch.tanh(s[i] @ t).sum(), [s, t], create_graph=True)
    for pair in zip(ours, theirs, strict=True):
        twins.observe(*pair)
    twins.check(device="numpy")


def random_network(seed, depth):
    twins = Twins(seed)
    rng = twins.rng
    values = [twins.leaf(tuple(rng.integers(1, 6, 2)))]
    for _ in range(depth):
        x, t = values[rng.integers(max(len(values) - 3, 0), len(values))]
        kind = rng.choice(["unary", "binary", "matmul", "reduce", "transpose", "reshape", "lookup"])
        if not x.shape or kind == "binary":
            shape = [n if rng.random() < 0.6 else 1 for n in x.shape][rng.integers(2) :]
            same = [pair for pair in values if pair[0].shape == x.shape]
            y, u = same[rng.integers(len(same))] if rng.random() < 0.5 else twins.leaf(shape)
            values.append((x * y + y, t * u + u))
        elif kind == "unary":
            name = rng.choice(sorted(set(UNARY) - {"relu", "abs"}))  # whose zeros make false ties
            values.append((getattr(so, name)(x), UNARY[name](t)))
        elif kind == "matmul":
            y, u = twins.leaf((x.shape[-1], rng.integers(1, 20)))
            values.append((x @ y * 0.3, t @ u * 0.3))
        elif kind == "reduce":
            name, axis = rng.choice(["sum", "mean", "max"]), int(rng.integers(x.ndim))
            keep = bool(rng.integers(2))
            values.append(
                (getattr(so, name)(x, axis, keepdims=keep), REDUCTIONS[name](t, axis, keep))
            )
        elif kind == "transpose":
            order = rng.permutation(x.ndim).tolist()
            values.append((so.transpose(x, order), t.permute(order)))
        elif kind == "reshape":
            values.append((x.reshape(x.shape[::-1]), t.reshape(x.shape[::-1])))
        else:
            words, i = twins.indices(tuple(rng.integers(1, 4, rng.integers(1, 3))), x.shape[0])
            values.append((x[words], t[i]))
    used = {arg for node in twins.graph.nodes.values() for arg in node.args}
    for pair in values:
        if pair[0] not in used or pair is values[-1] or pair is values[0]:
            twins.observe(*pair)
    return twins


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32), depth=st.integers(1, 12))
def test_random_graphs_on_the_evaluator(seed, depth):
    twins = random_network(seed, depth)
    twins.check(device="numpy")
    loss = so.sum([term for term, _ in twins.terms])
    so.lower(twins.graph, so.SGD(0.1).minimize(loss), [loss])  # which verifies the passes


def test_random_graphs_as_kernels(schedule, effort):
    for seed in range(effort):
        random_network(seed, 6).check(**schedule)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w, x, i: so.grad(w, [w]), "A loss is one number"),
        (lambda w, x, i: so.grad(so.sum(x), [w]), "no gradient by 'w'"),
        (lambda w, x, i: so.grad(so.sum(so.stop_gradient(w) + x), [w]), "no gradient by 'w'"),
        (lambda w, x, i: so.grad(so.sum(w.graph.update(w, w * 2)), [w]), "through an update"),
        (lambda w, x, i: w @ x, r"'w'.*'x'.*4 is not 3"),
        (lambda w, x, i: w @ x.reshape(4, 3, 1), "a matrix or vector"),
        (lambda w, x, i: w[x], "Indices and labels come from"),
        (lambda w, x, i: w[i + 1], "Indices and labels come from"),
        (lambda w, x, i: so.cross_entropy(w, i), "one for each row"),
        (lambda w, x, i: so.mean_squared_error(w, x.T), "does not have the shape"),
        (lambda w, x, i: w[i] + x, r"batch.*do not broadcast"),
        (lambda w, x, i: w[i].reshape(3, -1), "Cannot reshape"),
        (lambda w, x, i: w.transpose(0, 0), "Cannot transpose"),
    ],
)
def test_mistakes_are_named(build, message):
    graph = so.Graph()
    w, x = graph.zeros((3, 4), name="w"), graph.input((3, 4), name="x")
    with pytest.raises(so.GraphError, match=message):
        build(w, x, graph.input((None,), "int32"))
