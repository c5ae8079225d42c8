"""Whatever a stage declares takes effect, or is refused."""

import numpy as np
import pytest

import symopt as so
from tests.front_ends import Bind, Execute, Torch
from tests.optimizers.driver import Trainer

FRONTS = pytest.mark.parametrize("front", [Execute, Bind, Torch])
ON_NUMPY = {"device": "numpy"}


def stage(base, method, **attributes):
    name = {so.Transform: "transform", so.WeightTransform: "follow", so.Optimizer: "make"}[base]
    cls = type("Odd", (base,), {name: method, **attributes})
    return cls(1.0) if base is so.Optimizer else cls()


def path(front, rule, grads=(1, 2, 3, 4), start=0.0, **backend):
    """The value of one weight after each step."""
    weights = [np.full(2, start, np.float32)]
    trainer, values = front(rule, weights, **backend), []
    for grad in grads:
        trainer.step([None if grad is None else np.full(2, grad, np.float32)])
        values.append(weights[0][0])
    return values


def even(count):
    return so.equal(count % 2, 0)


def every_second(self, w, g, graph):
    return graph.when(g, even(graph.count(self, w)))


def sums_aside(self, w, g, graph):
    """Returns the sum of the earlier gradients, which owes nothing to this one."""
    total = graph.state(self, w, "total")
    graph.update(total, total + g)
    return total


def sums(self, w, g, graph):
    total = graph.state(self, w, "total")
    return graph.update(total, total + g) / graph.count(self, w)


@FRONTS
def test_a_transform_may_skip_steps_by_its_own_count(front):
    assert path(front, so.chain(stage(so.Transform, every_second), so.SGD(1))) == [0, -2, -2, -6]


def test_no_count_is_stopped_by_a_test_of_itself():
    def by_count(self, w, g, graph):
        return graph.update(w, w - g, where=even(graph.count(self, w)))

    def by_global_step(self, w, g, graph):
        return graph.when(g, even(sgd.global_step(graph) + 1))

    sgd = so.SGD(1)
    for rule in (
        stage(so.Optimizer, by_count),
        so.chain(stage(so.Transform, by_global_step, whole_step=True), sgd),
    ):
        assert path(Execute, rule, **ON_NUMPY) == [0, -2, -2, -6]
    twice = so.chain(*(stage(so.Transform, every_second) for _ in range(2)), so.SGD(1))
    assert path(Execute, twice, **ON_NUMPY) == [0, 0, 0, -4]


@FRONTS
def test_an_update_whose_result_is_unused_runs_unless_the_step_is_skipped(front):
    rule = so.chain(stage(so.Transform, sums_aside), so.SGD(1))
    assert path(front, rule, (1, 2, None, 3, 4)) == [0, -1, -1, -4, -10]
    rule = so.chain(stage(so.Transform, sums), so.SkipNonFinite(), so.SGD(1))
    assert path(front, rule, (1, np.nan, 3, None, 5)) == [-1, -1, -3, -3, -6]


def test_rules_and_weight_transforms_lose_no_update_or_count():
    def late(self, w, g, graph):
        new = graph.update(w, w - graph.state(self, w, "last"))
        graph.update(graph.state(self, w, "last"), g * graph.count(self, w))
        return new

    def counted(self, new, graph):
        graph.update(graph.state(self, new, "seen"), graph.count(self, new))
        return new

    rule = so.chain(
        so.SkipNonFinite(), stage(so.Optimizer, late), stage(so.WeightTransform, counted)
    )
    trainer = Trainer(rule, {"w": [0]})
    for grad in (1, 10, np.inf, 100):
        trainer.step(w=[grad])
    assert (trainer["w"], trainer["w/odd/last"], trainer["w/odd_2/seen"]) == (-21, 300, 3)


def test_a_rule_that_reshapes_still_leaves_other_rows_alone():
    def make(self, w, g, graph):
        m = graph.state(self, w, "m")
        new_m = m + (2 * g).reshape(-1).reshape(w.shape)
        return graph.update(w, w - new_m, {m: new_m})

    trainer = Trainer(stage(so.Optimizer, make), {"w": np.zeros((2, 3))}, sparse=["w"])
    for row in (0, 1):
        trainer.step(w=so.SparseRows(np.array([row]), np.ones((1, 3))))
    assert (trainer["w"] == -2).all()


@pytest.mark.parametrize(("base", "name"), [(so.Rule, "make"), (so.ClipByGlobalNorm, "transform")])
def test_a_method_that_would_never_be_called_is_refused(base, name):
    with pytest.raises(so.SettingError, match=f"Override {name}_multiple"):
        type("Unused", (base,), {name: every_second, "__module__": __name__})


def anchored(self, w, g, graph):
    """Goes halfway back to the first weight, which it never updates."""
    first = graph.state(self, w, "first", initial=w)
    return graph.update(w, (w + first) / 2 - g)


@FRONTS
def test_state_starts_from_a_node_and_resumes(front, tmp_path):
    weights, grads = [np.float32([8, 4])], [np.float32([2, 2])]
    trainer = front(stage(so.Optimizer, anchored), weights)
    trainer.step(grads)
    trainer.save(tmp_path / "saved")
    others = [np.zeros(2, np.float32)]
    resumed = front(stage(so.Optimizer, anchored), others)
    resumed.load(tmp_path / "saved")
    resumed.step(grads)
    assert others[0].tolist() == [5, 1]


def test_a_first_value_is_taken_at_each_rows_first_step_also_without_an_optimizer():
    def first_gradient(self, w, g, graph):
        return graph.update(w, w - graph.state(self, w, "first", initial=g))

    trainer = Trainer(stage(so.Optimizer, first_gradient), {"w": [0, 0]}, sparse=["w"])
    for rows, values in (([0], [1.0]), ([0, 1], [5.0, 7.0]), ([1], [9.0])):
        trainer.step(w=so.SparseRows(np.array(rows), np.array(values)))
    assert trainer["w"].tolist() == [-2, -14]

    graph = so.Graph()
    w, g = graph.variable([8.0]), graph.input(1)
    runtime = so.Runtime(graph, "numpy")
    step = runtime.compile(anchored(so.SGD(), w, g, graph))
    for _ in range(2):
        step.execute({g: [2.0]})
    assert runtime.read(w) == 5


@FRONTS
def test_state_starts_from_an_array_in_any_layout_and_storage(front):
    start = np.float32(2 ** (np.arange(64 * 64).reshape(64, 64) % 3))

    def subtract(self, w, g, graph):
        by_row = graph.state(self, w, "rows", per="row", initial=np.arange(64))
        return graph.update(w, w - g * graph.state(self, w, "rates", initial=start) - by_row)

    for state_dtype in ("float32", "8bit"):
        rule, weights = stage(so.Optimizer, subtract), [np.zeros((64, 64), np.float32).T]
        rule.state_dtype = state_dtype
        front(rule, weights).step([np.ones((64, 64), np.float32)])
        np.testing.assert_array_equal(-weights[0], start + np.arange(64)[:, None])


def twice(**second):
    def make(self, w, g, graph):
        graph.state(self, w, "m")
        return graph.update(w, w - graph.state(self, w, "m", **second))

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (twice(per="row"), "already exists"),
        (twice(kind="exact"), "already exists"),
        (twice(initial=1), "already exists"),
        (lambda s, w, g, graph: graph.state(s, w, "m", initial=np.ones(3)), r"shape \(3,\)"),
        (lambda s, w, g, graph: graph.state(s, w, "m", per="tensor", initial=w), r"needs \(\)"),
        (lambda s, w, g, graph: graph.state(s, w, "m", initial="zeros"), "real number"),
        (lambda s, w, g, graph: graph.state(s, w, "step") + graph.count(s, w), "for a count"),
        (lambda s, w, g, graph: graph.update(w, w - g, {w: w}), "two values"),
        (lambda s, w, g, graph: [graph.update(w, -w), graph.update(w, g)][1], "two independent"),
    ],
)
def test_a_contradiction_is_refused(make, message):
    with pytest.raises(so.GraphError, match=message):
        Trainer(stage(so.Optimizer, make), {"w": [0, 0]})


def test_a_weight_transform_that_returns_a_value_and_an_unknown_multiplier_are_refused():
    halving = stage(so.WeightTransform, lambda self, new, graph: new / 2)
    with pytest.raises(so.GraphError, match="Odd gave"):
        Trainer(so.chain(so.SGD(), halving), {"w": [0]})
    with pytest.raises(so.SettingError, match="lr_mult"):
        so.Hyper(1.0, scaled_by="lr")
