"""Small graphs, stepped with the fewest words."""

import numpy as np

import symopt as so
from tests.closeness import assert_same_change


class Trainer:
    """One optimizer on named weights. Lists and numbers become float64."""

    def __init__(self, optimizer, weights, backend=None, sparse=(), outputs=(), graph=None):
        self.graph = graph = graph or so.Graph()
        arrays = {name: _array(value) for name, value in weights.items()}
        self.weights = {name: graph.variable(array, name) for name, array in arrays.items()}
        self.grads = {
            name: (graph.sparse_input if name in sparse else graph.input)(a.shape, a.dtype)
            for name, a in arrays.items()
        }
        self.updates = optimizer.make_multiple(self.weights.values(), self.grads.values(), graph)
        self.runtime = so.Runtime(graph, **(backend or {"device": "numpy"}))
        wanted = [
            graph.exposed(name, self.weights.get(weight))
            for name, _, weight in (output.partition(" of ") for output in outputs)
        ]
        self.executable = self.runtime.compile(self.updates, wanted)

    def step(self, **grads):
        """A weight that is left out has no gradient."""
        feeds = {node: _array(grads.get(name)) for name, node in self.grads.items()}
        return self.executable.execute({n: feeds[n] for n in self.executable.step.inputs})

    def __getitem__(self, name):
        return self.runtime.read(name)

    def snapshot(self):
        return {name: self[name].tobytes() for name in self.graph.variables}


class Many:
    """Many optimizers in one graph, each on a weight of its name, so that it is built once."""

    def __init__(self, optimizers, initial, backend, gradient=None):
        self.graph = graph = so.Graph()
        grad = (gradient or (lambda graph: graph.input(initial.shape, initial.dtype, "g")))(graph)
        updates = [
            optimizer.make(graph.variable(initial, name), grad, graph)
            for name, optimizer in optimizers.items()
        ]
        self.runtime = so.Runtime(graph, **backend)
        self.executable = self.runtime.compile(updates)

    def step(self, grad, **others):
        self.executable.execute({"g": grad, **others})

    def __getitem__(self, name):
        return self.runtime.read(name)


def _array(value):
    kept = value is None or isinstance(value, np.ndarray | so.SparseRows)
    return value if kept else np.array(value, np.float64)


def assert_near(actual, expected, tolerance=1e-12, what=""):
    """For values of which none is NaN. Weights that barely move need `assert_same_change`."""
    actual = np.asarray(actual, np.float64)
    assert not np.isnan(actual).any(), what
    assert_same_change(actual, expected, what=what, tolerance=tolerance)
