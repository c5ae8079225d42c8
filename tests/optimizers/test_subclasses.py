"""How a subclass's methods are called, and what pickles of optimizers keep."""

import pickle
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import symopt as so
from tests.optimizers.driver import Trainer, assert_near


def halved(self, weight, grad, graph):
    return so.SGD.make(self, weight, grad / 2, graph)


class Halved(so.SGD):
    make = halved


class Quartered(Halved):
    def make(self, weight, grad, graph):
        return super().make(weight, grad / 2, graph)

    def make_multiple(self, weights, grads, graph):
        return [self.make(w, g, graph) for w, g in zip(weights, grads, strict=True)]


def test_methods_stay_as_written_and_the_pipeline_runs_once_around_them():
    assert Halved.make is halved
    optimizer = Quartered(1, maximize=True)
    optimizer.configure("w", lr_mult=2, constraint=so.ClipByValue(4))
    graph = so.Graph()
    weight, grad = graph.zeros(1, name="w"), graph.input(1)
    runtime = so.Runtime(graph, "numpy")
    runtime.compile(optimizer.make(weight, grad, graph)).execute({grad: [100.0]})
    assert runtime.read(weight) == 2
    assert runtime.read(optimizer.global_step(graph)) == 1


def test_a_thread_that_logs_the_rate_during_make_does_not_fix_it():
    class Watched(so.SGD):
        def make(self, weight, grad, graph):
            logger = threading.Thread(target=lambda: self.lr)
            logger.start()
            logger.join()
            return super().make(weight, grad, graph)

    optimizer = Watched(1)
    trainer = Trainer(optimizer, {"w": [0]})
    optimizer.lr = 3
    trainer.step(w=[1])
    assert trainer["w"] == -3


def test_optimizers_pickled_by_the_first_release_load_and_step():
    stored = Path(__file__).with_name("optimizers_0_1_0.pickle").read_bytes()
    for optimizer, config in zip(*pickle.loads(stored), strict=True):
        assert optimizer.config() == config
        old, new = (Trainer(each, {"0": [1, 2]}) for each in (optimizer, so.create(config)))
        for trainer in (old, new):
            trainer.step(**{"0": [3, 4]})
        assert_near(old["0"], new["0"])
        assert old["0"][0] != 1


def test_equality_compares_values_in_a_graph_and_identity_in_python():
    class Marks(so.Optimizer):
        def make(self, weight, grad, graph):
            count, lr = graph.count(self, weight), self.hyper(weight, graph).lr
            assert lr != 0 and grad not in [weight] and grad == grad
            is_due = (count % 2 != 0) & ~(count == 3)
            marks = so.where(grad == 0, 1, 0) + so.where(grad != grad, 10, 0)
            return graph.update(weight, weight + so.where(is_due, marks, 100))

    weight = np.zeros(3, np.float32)
    stepper = so.bind(Marks(lr=0.1), [weight], device="numpy")
    for _ in range(3):
        stepper.step([np.float32([0, 2, np.nan])])
    assert weight.tolist() == [201, 200, 210]


@pytest.mark.parametrize("stores", [True, False])
def test_state_that_is_changed_in_place_must_be_stored(stores):
    class Heavy(so.Optimizer):
        def make(self, weight, grad, graph):
            m = old = graph.state(self, weight, "m")
            m += grad
            return graph.update(weight, weight - m, {old: m} if stores else {})

    weight = np.zeros(1, np.float32)
    with nullcontext() if stores else pytest.raises(so.GraphError, match=r"/m'.* is never stored"):
        stepper = so.bind(Heavy(lr=1), [weight], device="numpy")
        for _ in range(2):
            stepper.step([np.ones(1, np.float32)])
    assert weight == -3 * stores
