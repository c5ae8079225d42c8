"""Weights in nested dicts, lists and tuples step as the same weights in a flat dict do."""

import numpy as np
import pytest

import symopt as so

PATHS = ["blocks/0/w", "blocks/0/b", "blocks/2/0", "head/w"]


def arrays(seed):
    values = np.random.default_rng(seed).standard_normal((4, 3, 2)).astype(np.float32)
    return dict(zip(PATHS, map(np.array, values), strict=True))


def nested(flat):
    w, b, inner, head = flat.values()
    return {"blocks": [{"w": w, "b": b}, (), (inner,)], "head": {"w": head}}


def bound(rule=None, **options):
    flat = arrays(0)
    return flat, so.bind(rule or so.SGD(1.0, momentum=0.5), nested(flat), device="numpy", **options)


def test_nested_weights_step_and_resume_as_flat_ones(tmp_path):
    rules = so.AdamW(0.1), so.AdamW(0.1)
    rules[0].configure({"blocks": [{"w": False, "b": True}, (), (np.True_,)]}, lr=0.5)
    rules[0].configure({"head": nested(arrays(0))["head"]}, weight_decay=1.0)
    rules[1].configure(["blocks/0/b", "blocks/2/0"], lr=0.5)
    rules[1].configure("head/w", weight_decay=1.0)
    (ours, tree), theirs = bound(rules[0]), arrays(0)
    flat, mask = so.bind(rules[1], theirs, device="numpy"), np.array([True, False, True])
    tree.accumulate(nested(arrays(1)))
    tree.step(nested(arrays(2)), masks={"head": {"w": mask}})
    flat.accumulate(arrays(1))
    flat.step(arrays(2), masks={"head/w": mask})
    flat.save(tmp_path / "flat")
    np.testing.assert_equal(ours, theirs)
    tree.load(tmp_path / "flat")
    grad = arrays(3)["head/w"]
    tree.step({"blocks": [{"b": grad.tolist()}, None, None], "head/w": grad})
    flat.step({"blocks/0/b": grad, "head/w": grad})
    np.testing.assert_equal(ours, theirs)
    assert not np.array_equal(ours["head/w"], arrays(0)["head/w"])


def test_sparse_rows_and_their_modes_are_nested_too():
    flat, stepper = bound(so.SGD(1.0, weight_decay=1.0), unlisted={"head": {"w": "zero"}})
    stepper.step({"head": {"w": so.SparseRows([1], np.ones((1, 2), np.float32))}})
    np.testing.assert_allclose(flat["head/w"], [[0, 0], [-1, -1], [0, 0]], atol=1e-6)


def test_changes_deep_in_the_tree_are_seen_and_state_follows_its_array():
    _, stepper = bound()
    stepper.step(nested(arrays(1)))
    stepper.params["head"]["w"] = new = np.zeros((3, 2), np.float32)
    stepper.step({"head/w": np.zeros_like(new)})
    np.testing.assert_array_equal(new, -0.5 * arrays(1)["head/w"])
    del stepper.params["blocks"][:2]
    moved = stepper.read("blocks/0/0/sgd/momentum_buffer")
    np.testing.assert_array_equal(moved, arrays(1)["blocks/2/0"])


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (list(arrays(1).values()), "nested as the weights are: a dict, not a list of 4"),
        ({"blocks": [None]}, "under 'blocks' .* a list of 3"),
        ({"head": np.ones((3, 2), np.float32)}, "under 'head' .* not a ndarray"),
        ({"head": {"v": 1}}, "no weight 'head/v'.*head/w"),
        ({"head": {"w": 1}, "head/w": 1}, "'head/w' twice"),
    ],
)
def test_gradients_that_are_nested_otherwise_are_refused(grads, message):
    flat, stepper = bound()
    with pytest.raises(so.InputError, match=message):
        stepper.step(grads)
    np.testing.assert_equal(flat, arrays(0))


def test_two_weights_with_one_path_are_refused():
    with pytest.raises(so.InputError, match="Two weights are named 'a/b'"):
        so.bind(so.SGD(1.0), {"a": {"b": np.ones(2)}, "a/b": np.ones(2)})


def test_the_further_inputs_of_a_rule_are_nested_too():
    class Scaled(so.Optimizer):
        def make(self, weight, grad, graph):
            return graph.update(weight, grad * graph.step_input(weight, "scale"))

    flat, stepper = bound(Scaled(1.0))
    stepper.step(nested(arrays(1)), inputs={"scale": nested(arrays(2))})
    np.testing.assert_equal(flat, {path: arrays(1)[path] * arrays(2)[path] for path in PATHS})
