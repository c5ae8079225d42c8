"""How a subclass's methods are called, and what pickles of optimizers keep."""

import pickle
import threading
from pathlib import Path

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
