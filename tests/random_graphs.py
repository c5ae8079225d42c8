"""Random graphs whose values stay near 1, so that any two correct devices agree closely."""

import random
from types import SimpleNamespace

import numpy as np

import symopt as so
from symopt.graph.storage import ROUNDINGS, STATE_DTYPES, Storage
from tests.reference import random_feeds

SMALL_SHAPES = [(), (1,), (5,), (67,), (0, 3), (3, 0), (6, 1), (1, 9), (7, 4), (5, 19), (3, 4, 5)]
SHAPES = [
    *SMALL_SHAPES,
    (4099,),
    (16385,),
    (300, 16),
    (131, 37),
    (2100, 2),
    (2, 17000),
    (9, 20, 33),
]
SPARSE_MODES = [{}, {}, {"unlisted": "zero"}]

BINARY = [
    lambda a, b: (a + b) * 0.5,
    lambda a, b: a - b * 0.25,
    lambda a, b: so.clip(a * b, -2, 2),
    lambda a, b: a / (1 + abs(b)),
    so.maximum,
    so.minimum,
]
UNARY = [lambda a: -a, lambda a: so.sqrt(a * a + 1), so.tanh, lambda a: 1 - a * 0.5]
REDUCTIONS = [so.mean, so.max, so.min, lambda x, *axis, **kept: so.tanh(so.norm(x, *axis, **kept))]


class RandomGraph:
    """A few tensors, each with state and an update of `length` operations; some share scalars."""

    def __init__(self, seed, length, shapes=SHAPES, graph=None, most_tensors=3):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph = graph or so.Graph()
        self.updates, self.outputs = [], []
        self.scalars = []  # which any tensor may use
        self.tensors = []  # which reductions over many tensors may use
        for _ in range(self.random.randint(1, most_tensors)):
            self._add_tensor(self.random.choice(shapes), length)
        self.step = self.graph, self.updates, self.outputs

    def feeds(self, steps=3):
        """The first has every input; later ones leave some out."""
        feeds = [random_feeds(self.graph, self.rng) for _ in range(steps)]
        for fed in feeds[1:]:
            fed.update({node: None for node in fed if self._chance(0.15)})
        return feeds

    def _chance(self, probability):
        return self.random.random() < probability

    def _add_tensor(self, shape, length):
        graph, choice = self.graph, self.random.choice
        dtype = choice(["float32"] * 4 + ["float64", "bfloat16", "float16"])
        sparse = bool(shape) and self._chance(0.3)
        weight = graph.variable(np.asarray(self.rng.standard_normal(shape)).astype(dtype))
        if dtype != "float64":
            storage = Storage(choice(STATE_DTYPES), choice(ROUNDINGS), sparse=sparse)
            weight = graph.store_as(weight, storage)
        if sparse:
            grad = graph.sparse_input(shape, dtype, **choice(SPARSE_MODES))
        else:
            grad = graph.input(shape, dtype)
        owner = SimpleNamespace(stage="rule")
        state = [
            graph.state(owner, weight, per, per=per, initial=0.5)
            for per in ("element", "row", "tensor")
            if self._chance(0.5)
        ]
        # Sparse gradients and 8-bit state are reduced by whole rows or not at all.
        self._any_axes = not sparse and all(each.tensor.storage != np.uint8 for each in state)
        values = [*state, weight, grad]
        for _ in range(length):
            values.append(self._operation(values, grad))
        new_state = {each: self._fitted(choice(values), each.shape) for each in state}
        new_weight = choice(BINARY)(values[-1], choice(values))
        where = self._condition(grad) if self._chance(0.3) else None
        update = graph.update(weight, new_weight, new_state, where=where)
        if self._chance(0.15):
            update = graph.update(update, choice(BINARY)(update, choice(values)))
        self.updates.append(update)
        self.outputs += [value for value in values[len(state) + 1 :] if self._chance(0.1)]
        self.scalars += [value for value in values if not value.shape]
        self.tensors.append(choice(values))

    def _operation(self, values, grad):
        choice, shape = self.random.choice, grad.shape
        a, b = choice(values[-3:]), choice(values)
        match choice(["binary"] * 3 + ["unary", "where", "broadcast", "reduce", "total", "mask"]):
            case "unary":
                return choice(UNARY)(a)
            case "where":
                return so.where(self._condition(grad), a, b)
            case "broadcast":
                narrow = tuple(choice([1, n]) for n in shape)[self.random.randint(0, len(shape)) :]
                return choice(BINARY)(a, choice([self.graph.input(narrow), *self.scalars]))
            case "reduce" if a.shape and a.size:
                first = choice(range(a.ndim) if self._any_axes else [0, 1][: a.ndim])
                return choice(REDUCTIONS)(a, tuple(range(first, a.ndim)), keepdims=bool(first))
            case "total":
                return choice(BINARY)(a, so.tanh(so.norm([b, *self.tensors]) * 0.02))
            case "mask" if a.shape == shape:
                return self.graph.when(a, self._condition(grad))
        return choice(BINARY)(a, b)

    def _condition(self, grad):
        """From inputs alone, so that rounding cannot tip it."""
        rows = grad.shape[:1] + (1,) * (grad.ndim - 1)
        match self.random.choice(["flag", "rows", "elements", "row maximum", "maximum"]):
            case "flag":
                return self.graph.input((), "bool")
            case "rows":
                return self.graph.input(rows, "bool")
            case "elements":
                return grad > 0.125
            case "row maximum":
                return so.row_max(grad) > 1
        return so.max(grad) > 1

    def _fitted(self, value, shape):
        if np.broadcast_shapes(value.shape, shape) == shape:
            return value
        first = 1 if shape and value.ndim == len(shape) else 0
        return so.tanh(so.norm(value, tuple(range(first, value.ndim)), keepdims=bool(first)) * 0.1)


def as_one_step(seeds, length, shapes=SHAPES):
    """Unrelated graphs side by side, so that one build serves them all: the step and its feeds."""
    graph = so.Graph()
    cases = [RandomGraph(seed, length, shapes, graph, 1 + (seed % 4 == 0)) for seed in seeds]
    updates = [update for case in cases for update in case.updates]
    outputs = [output for case in cases for output in case.outputs]
    return (graph, updates, outputs), cases[0].feeds(2)


class RandomNetwork:
    """A training step through `length` layers, on a batch whose size varies."""

    def __init__(self, seed, length, widths=(1, 3, 16, 17, 70, 131)):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.widths, choice = so.Graph(), widths, self.random.choice
        self.dtype = choice(["float32"] * 3 + ["float64"])
        if choice([True, False, False]):
            words, table = self.graph.input((None, 2), "int64"), self._weight(7, choice(widths))
            x = so.lookup(table, words, sparse=choice([True, False]))
            x = choice([x, so.reshape(x, (-1, 2 * table.shape[1]))])
        else:
            x = self.graph.input((None, *choice([(), (), (3,)]), choice(widths)), self.dtype)
        x = x @ self._weight(x.shape[-1], choice(widths))
        for _ in range(length):
            x = self._layer(x)
        examples = (None, *x.shape[1:])
        if choice([True, False]):
            loss = so.cross_entropy(x, self.graph.input(examples[:-1], "int64"))
        else:
            loss = so.mean_squared_error(x, self.graph.input(examples, self.dtype))
        rule = choice([so.SGD(0.1, momentum=0.5), so.LAMB(0.1, eps=0.1), so.RowWiseAdagrad(eps=1)])
        opt = choice([rule, so.chain(so.ClipByGlobalNorm(0.5), rule)])
        self.step = self.graph, opt.minimize(loss), choice([[], [loss], [loss, x]])

    def feeds(self, steps=3):
        sizes = self.random.sample([1, 2, 17, 65], steps)
        return [random_feeds(self.graph, self.rng, size) for size in sizes]

    def _weight(self, *shape):
        values = self.rng.standard_normal(shape) / shape[0] ** 0.5
        return self.graph.variable(values.astype(self.dtype))

    def _layer(self, x):
        choice, width = self.random.choice, x.shape[-1]
        match choice(["dense", "dense", "tied", "activation", "normalized", "gate"]):
            case "dense":
                w = self._weight(width, choice(self.widths))
                return x @ w + self._weight(w.shape[1])
            case "tied":
                w = self._weight(width, choice(self.widths))
                return x + so.tanh(x @ w) @ w.T
            case "activation":
                return choice([so.gelu, so.silu, so.softmax, so.elu, so.softplus])(x)
            case "normalized":
                axis = choice([0, -1])
                centred = x - so.mean(x, axis, keepdims=True)
                return centred / so.sqrt(so.mean(centred**2, axis, keepdims=True) + 0.1)
        return x * so.sigmoid(self._weight(choice([1, width])))
