"""Whose state is whose, when the bound arrays or the structure change."""

import ml_dtypes
import numpy as np
import pytest
import torch

import symopt as so
from tests.front_ends import Bind, Torch


def ones(value=1.0, shape=1):
    return np.full(shape, value, np.float32)


def two_weights(params):
    stepper = so.bind(so.SGD(1.0, momentum=0.5), params, device="numpy")
    stepper.step([ones(100), ones()])
    return stepper


@pytest.mark.parametrize(
    ("change", "position"),
    [(lambda ws: ws.pop(0), 0), (list.reverse, 0), (lambda ws: ws.insert(0, ones(0)), 2)],
)
def test_state_goes_with_its_array_in_a_list(change, position):
    stepper = two_weights(weights := [ones(0), w := ones(0)])
    change(weights)
    stepper.step({position: ones()})
    assert w == -2.5
    assert stepper.read(f"{position}/sgd/momentum_buffer") == 1.5


def test_state_and_micro_batches_go_with_a_renamed_array():
    stepper = two_weights(params := {"a": ones(0), "b": (w := ones(0))})
    stepper.accumulate({"a": ones(50), "b": ones(3)})
    del params["a"]
    params["c"] = params.pop("b")
    stepper.step({"c": ones()})
    assert w == -3.5


def test_an_unclear_change_of_a_list_is_refused():
    stepper = two_weights(weights := [ones(0), ones(0)])
    weights[:] = [weights[1].copy()]
    with pytest.raises(so.InputError, match="Bind a dict"):
        stepper.step([ones()])
    assert weights[0] == -1


def test_settings_by_position_do_not_pass_to_another_array():
    rule, weights = so.SGD(1.0), [ones(0), w := ones(0)]
    rule.configure(0, frozen=True)
    stepper = so.bind(rule, weights, device="numpy")
    del weights[0]
    with pytest.raises(so.InputError, match="different settings"):
        stepper.step([ones()])
    del rule.groups[0]
    stepper.step([ones()])
    assert w == -1


def test_a_bound_array_cannot_be_moved_or_reshaped_in_place():
    w, base = ones(0, (4, 4)), ones(0, 8)
    stepper = so.bind(so.SGD(1.0), [w, base[:4]])
    stepper.step(grads := [ones(shape=(4, 4)), ones(shape=4)])
    for array in (w, base):
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize((3000, 1000), refcheck=False)
    w.resize((2, 8), refcheck=False)
    with pytest.raises(so.InputError, match=r"had shape \(4, 4\)"):
        stepper.step(grads)
    assert (w == -1).all()


def test_separate_steppers_round_apart():
    weights = [np.ones(4096, ml_dtypes.bfloat16) for _ in range(2)]
    for w in weights:
        so.bind(so.SGD(1.0), [w], device="numpy").step([ones(2**-9, 4096)])
    assert 0.45 < (weights[0] == weights[1]).mean() < 0.55


def test_gradients_that_alternate_between_dense_and_sparse_build_nothing(backend):
    table = ones(0, (3, 2))
    stepper, graphs = so.bind(so.SGD(1.0, momentum=0.5), [table], **backend), set()
    for _ in range(2):
        stepper.step([so.SparseRows([1], ones(shape=(1, 2)))])
        stepper.step([ones(shape=(3, 2))])
        graphs.add(stepper.graph)
    assert len(graphs) == 1
    assert table[:, 0].tolist() == [-2.5, -6.125, -2.5]


class ColumnSums(so.Optimizer):
    """Keeps its state in a variable of its own making."""

    naming = so.Option(None)

    def make(self, weight, grad, graph):
        name = self.naming and self.naming.format(weight.name)
        total = graph.zeros((1, weight.shape[1]), name=name)
        new = graph.update(total, total + so.sum(grad, axis=0, keepdims=True))
        return graph.update(weight, weight - new)


@pytest.mark.parametrize("naming", [None, "{}/columns", "columns of {}"])
@pytest.mark.parametrize("front", [Bind, Torch])
def test_a_rules_own_variables_are_saved_and_kept(front, naming, tmp_path):
    def start():
        weights = [ones(0, (1, 2)), ones(0, (1, 2))]
        return weights, front(ColumnSums(1.0, naming=naming), weights, device="numpy")

    (_, first), (weights, run) = start(), start()
    first.step([ones(100, (1, 2)), ones(1, (1, 2))])
    first.save(tmp_path / "saved")
    run.load(tmp_path / "saved")
    kept, added = weights[1], ones(0, (1, 2))
    if front is Bind:
        del weights[0]
        run.read("0")
        weights.append(added)
    else:
        run.params[:] = [run.params[1], torch.from_numpy(added)]
        del run.optimizer.param_groups[0]["params"][0]
        run.optimizer.add_param_group({"params": run.params[1:]})
    run.step([ones(1, (1, 2))] * 2)
    assert (kept.tolist(), added.tolist()) == ([[-3, -3]], [[-1, -1]])


@pytest.mark.parametrize("front", [Bind, Torch])
def test_a_rule_that_makes_an_input_is_refused(front):
    class Fed(so.Optimizer):
        def make(self, weight, grad, graph):
            return graph.update(weight, weight - graph.input((), name="loss") * grad)

    with pytest.raises(so.GraphError, match=r"makes the input 'loss'.*so\.Hyper"):
        front(Fed(1.0), [ones()]).step([ones()])
