import copy
import gc
import os
import signal
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import symopt as so
from tests.closeness import assert_same_change
from tests.steps import count_builds

BF16 = ml_dtypes.bfloat16


def normal(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def adam_by_hand(w, grads, lr=0.1):
    w, m, v = w.astype(np.float64), 0, 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g.astype(np.float64), 0.999 * v + 0.001 * g.astype(np.float64) ** 2
        w = w - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


def close(actual, expected, before=0):
    assert_same_change(actual, expected, before, steps=4, tolerance=1e-5)


def laid_out(array, order, step=1, misalign=0):
    """The same values, with axes in `order`, gaps or a reversal, and any alignment."""
    shape = [array.shape[axis] * abs(step) for axis in order]
    raw = np.zeros(np.prod(shape, dtype=int) * array.itemsize + misalign, np.uint8)
    base = raw[misalign:].view(array.dtype).reshape(shape)
    view = base[(slice(None, None, step),) * array.ndim + (...,)].transpose(np.argsort(order))
    view[...] = array
    return view


@st.composite
def shapes_with_layouts(draw):
    shape = tuple(draw(st.lists(st.integers(0, 5), max_size=3)))
    layout = st.tuples(
        st.permutations(range(len(shape))), st.sampled_from([1, 1, 2, -1]), st.integers(0, 3)
    )
    return shape, draw(layout), draw(st.lists(layout, min_size=2, max_size=2))


@settings(max_examples=40)
@given(shapes_with_layouts())
def test_any_layout_gives_the_clean_result(backend, case):
    shape, layout, grad_layouts = case
    start, grads = normal(shape), [normal(shape, 1), normal(shape, 2)]
    w = laid_out(start, *layout)
    stepper = so.bind(so.Adam(0.1), [w], **backend)
    for grad, grad_layout in zip(grads, grad_layouts, strict=True):
        stepper.step([laid_out(grad, *grad_layout)])
    close(w, adam_by_hand(start, grads), start)
    close(stepper.read("0/adam/exp_avg"), 0.09 * grads[0] + 0.1 * grads[1])
    assert_array_equal(stepper.read("0"), w)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_dense_array_is_not_copied(order):
    w, grad = (laid_out(np.ones((64, 64, 64), np.float32), order) for _ in range(2))
    stepper = so.bind(so.SGD(0.5), [w])
    tracemalloc.start()
    try:
        stepper.program  # noqa: B018
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        stepper.step([grad])
        assert tracemalloc.get_traced_memory()[1] - before < w.nbytes / 4
    finally:
        tracemalloc.stop()
    assert not stepper.runtime.store.staged
    assert (w == 0.5).all()


def test_a_rule_on_rows_sees_the_rows_of_a_transposed_array():
    clean, grad = normal((4, 6)), normal((4, 6), 1)
    transposed = np.asfortranarray(clean)
    for w in (clean, transposed):
        so.bind(so.RowWiseAdagrad(0.1), [w]).step([grad])
    assert_array_equal(clean, transposed)


def test_a_subset_steps_by_name_and_builds_nothing():
    params = {"a": normal(3), "b": normal(4), 7: normal(2)}
    start, stepper = copy.deepcopy(params), so.bind(so.Adam(0.1), params)
    grads = {name: normal(w.shape, 1) for name, w in params.items()}
    stepper.step({"b": grads["b"]})
    builds = count_builds()
    stepper.step({7: grads[7], "b": grads["b"], "a": None})
    stepper.step({})
    for name, count in (("a", 0), ("b", 2), (7, 1)):
        close(params[name], adam_by_hand(start[name], [grads[name]] * count), start[name])
    assert count_builds() == builds


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (np.zeros((2, 2)), "a list or a dict of arrays"),
        ([[1.0]], "'0/0' is a float"),
        ({"w": np.zeros(2, int)}, "'w' has dtype int64"),
        ({"w": np.zeros(2, ">f4")}, "byte order"),
        ({"w": np.broadcast_to(0.0, 2)}, "'w' is read-only"),
        ({"w": np.lib.stride_tricks.as_strided(np.zeros(2), (2, 2), (0, 8))}, "share one place"),
        ({1: np.zeros(2), "1": np.zeros(2)}, "Two weights are named '1'"),
    ],
)
def test_bad_weights_are_refused_at_once(params, message):
    with pytest.raises(so.InputError, match=message):
        so.bind(so.SGD(), params)


def test_bad_gradients_change_nothing():
    params = {"first": normal(3), "second": normal((2, 2))}
    before, good = copy.deepcopy(params), normal(3, 1)
    stepper = so.bind(so.Adam(0.1), params)
    stepper.step({})
    for grads, message in (
        ([good], "1 gradients for 2 weights"),
        (good, "a list or a dict"),
        (None, "needs gradients"),
        ({"first": good, "secnod": good}, "Did you mean 'second'"),
        ([good, good], r"gradient of second' needs shape \(2, 2\)"),
        ([good, np.ones((2, 2), int)], "gradient of second' needs dtype float32"),
        ([good, params["second"]], "shares memory"),
    ):
        with pytest.raises(so.InputError, match=message):
            stepper.step(grads)
    params["second"].flags.writeable = False
    with pytest.raises(so.InputError, match="'second' is read-only"):
        stepper.step({"first": good})
    params["second"].flags.writeable = True
    np.testing.assert_equal(params, before)
    assert stepper.read("first/adam/step") == 0


@pytest.mark.parametrize("count", [2, 20])
def test_a_gradient_may_border_on_a_weight_but_not_reach_into_it(count):
    memory = np.ones(4 * count + 8, np.float32)
    stepper = so.bind(so.SGD(0.5), list(memory[4:-4].reshape(count, 4)))
    others = [np.zeros(4, np.float32)] * (count - 1)
    for start in (1, len(memory) - 5):
        with pytest.raises(so.InputError, match="shares memory"):
            stepper.step([memory[start : start + 4], *others])
    for border in (memory[:4], memory[-4:]):
        stepper.step([border, *others])
    assert not memory[4:8].any()


def test_a_replaced_array_is_followed_with_its_state():
    start, grad = normal((2, 3)), normal((2, 3), 1)
    params = {"w": start.copy()}
    stepper = so.bind(so.Adam(0.1), params)
    for replace in (np.copy, np.asfortranarray, lambda w: w.astype(np.float64), np.copy):
        old = params["w"]
        params["w"], kept = replace(old), old.copy()
        stepper.step({"w": grad})
        assert_array_equal(old, kept)
    close(params["w"], adam_by_hand(start, [grad] * 4), start)
    params["w"] = normal(5)
    with pytest.raises(so.InputError, match="had shape"):
        stepper.step({})


def test_the_stepper_keeps_its_arrays_alive():
    stepper = so.bind(so.SGD(0.5), [np.ones(1 << 20, np.float32)])
    gc.collect()
    stepper.step([np.ones(1 << 20, np.float32)])
    assert (stepper.params[0] == 0.5).all()


def test_a_change_of_structure_keeps_state(backend):
    w, one, rule = np.zeros(3, np.float32), np.ones(3, np.float32), so.SGD(1.0)
    stepper, group, seen = so.bind(rule, [w], **backend), rule.configure("0"), []
    for change in ({}, {"momentum": 0.5}, {}, {"frozen": True}, {"frozen": False}):
        group.set(**change)
        stepper.step([one])
        seen.append(w[0])
    assert seen == [-1, -2, -3.5, -3.5, -5.25]


def test_state_is_converted_when_its_storage_changes():
    w, grad, rule = normal(4096), normal(4096, 1), so.Adam(0.1)
    stepper = so.bind(rule, [w], device="numpy")
    stepper.step([grad])
    for state_dtype, size in (("8bit", 1), ("bfloat16", 2), ("float32", 4)):
        rule.state_dtype = state_dtype
        assert stepper.graph.variables["0/adam/exp_avg"].tensor.storage.itemsize == size
        assert_allclose(stepper.read("0/adam/exp_avg"), 0.1 * grad, rtol=0.07, atol=1e-3)
    assert stepper.read("0/adam/step") == 1


def test_the_offload_step_is_one_pass_after_the_norm():
    start, grads = normal(500, dtype=BF16), [normal(500, k, BF16) * BF16(64) for k in (1, 2, 3)]
    w, rule = start.copy(), so.Adam(0.1, rounding="master")
    stepper = so.bind(so.chain(so.Unscale(64.0), so.ClipByGlobalNorm(1.0), rule), [w])
    for grad in grads:
        stepper.step([grad])
    wide = [grad.astype(np.float64) for grad in grads]
    master = stepper.read("0/storage/master")
    close(master, adam_by_hand(start, [g / np.linalg.norm(g) for g in wide]), start)
    assert_array_equal(w, master.astype(BF16))
    assert stepper.program.cost.bytes_written < 500 * (2 + 4 + 4 + 4) + 100


def test_gradients_may_have_another_dtype_and_change_it():
    start = normal(20)
    grads = [normal(20, 1, dtype) for dtype in (BF16, np.float16, np.float64, ">f4")]
    w = start.copy()
    stepper = so.bind(so.Adam(0.1), [w], device="numpy")
    for grad in grads:
        stepper.step([grad])
    close(w, adam_by_hand(start, grads), start)


def test_dense_sparse_and_masked_gradients_share_state_and_a_norm(backend):
    start, bias = normal((5, 3)), np.zeros(1, np.float32)
    table, values = np.asfortranarray(start), normal((2, 2, 3), 1)
    rule = so.chain(so.ClipByGlobalNorm(1e6), so.Adagrad(0.1))
    stepper, dense = so.bind(rule, [table, bias], **backend), np.zeros_like(start)
    indices = np.array([[3, 1], [3, 0]], np.int32)
    np.add.at(dense, indices, values)
    noisy, mask = np.where(dense == 0, np.nan, dense), dense.any(axis=1)
    rows, two = so.SparseRows(indices, values), np.full(1, 2, np.float32)
    for grad, masks in ((dense, None), (rows, None), (noisy, [mask, None]), (dense, None)):
        report = stepper.step([grad, two], masks=masks)
        close(report["grad_norm"], np.sqrt(np.square(dense).sum() + 4))
    close(table, start - 0.1 * np.sign(dense) * sum(k**-0.5 for k in (1, 2, 3, 4)), start)


def test_options_for_duplicates_and_unlisted_rows():
    params = {name: np.zeros((2, 1), np.float32) for name in "abc"}
    modes = {"duplicates": {"b": "sequential"}, "unlisted": {"c": "zero"}}
    stepper = so.bind(so.SGD(1.0, momentum=0.5), params, device="numpy", **modes)
    for indices in ([0, 0], [1, 1]):
        stepper.step(dict.fromkeys(params, so.SparseRows(indices, [[1.0], [1.0]])))
    assert [w.ravel().tolist() for w in params.values()] == [[-2, -2], [-2.5, -2.5], [-3, -2]]
    with pytest.raises(so.GraphError, match="duplicates is 'sum' or 'sequential'"):
        so.bind(so.SGD(), params, duplicates="add")
    with pytest.raises(so.InputError, match="no weight 'd'"):
        so.bind(so.SGD(), params, unlisted={"d": "zero"})


def test_a_mapped_table_past_four_gigabytes(tmp_path):
    rows = 2**26 + 1  # of a file with holes, most of which is never touched
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 32))
    stepper = so.bind(so.RowWiseAdagrad(0.5, eps=0.0), [table])
    stepper.step([so.SparseRows(np.array([rows - 1, 0]), np.ones((2, 32), np.float32))])
    table.flush()
    reopened = np.memmap(tmp_path / "table", np.float32, "r", shape=(rows, 32))
    assert_array_equal(reopened[[0, 1, -2, -1]].mean(axis=1), [-0.5, 0, 0, -0.5])
    (tmp_path / "table").unlink()


@pytest.mark.parametrize("order", ["C", "F"])
def test_pyopencl_arrays_step_on_their_own_queue(backends, order):
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(so.Runtime(so.Graph(), **backends["gpu"]).queue.context)
    start, grad = normal((4, 5)), normal((4, 5), 1)
    for rule in (so.Adam(0.1), so.RowWiseAdagrad(0.1)):
        w, expected = pyopencl.array.to_device(queue, start.copy(order)), start.copy()
        stepper = so.bind(rule, [w], target="gpu")
        reference = so.bind(rule, [expected], device="numpy")
        for grad_order in "CF":
            stepper.step([pyopencl.array.to_device(queue, grad.copy(grad_order))])
            reference.step([grad])
        assert stepper.runtime.queue is queue
        close(w.get(), expected, start)
        close(stepper.read("0"), expected, start)


def test_averages_stand_in_and_values_are_reported():
    start, grad = normal((2, 3)), normal((2, 3), 1)
    w, ema = np.asfortranarray(start), so.EMA(0.5)
    stepper = so.bind(so.chain(so.Adagrad(1.0), ema), {"w": w}, report="update")
    close(stepper.step([grad])["update"]["w"], -np.sign(grad))
    first = w.copy()
    stepper.step([grad])
    second = w.copy()
    with ema.apply(stepper):
        close(w, (first + second) / 2, start)
        stepper.optimizer.configure("w", lr=0.5)
        with pytest.raises(so.StructureError, match="restore"):
            stepper.step([grad])
    assert_array_equal(w, second)


def test_micro_batches_are_averaged(backend):
    params = {"w": normal((2, 3)), "late": normal(2), "table": normal((4, 2)), "idle": normal(2)}
    expected, start = copy.deepcopy(params), copy.deepcopy(params)
    stepper = so.bind(so.Adam(0.1), params, **backend)
    reference = so.bind(so.Adam(0.1), expected, device="numpy")
    for count in (3, 2, 1):
        batches = [normal((2, 3), 10 * count + k) for k in range(count)]
        values = np.ones((1, 2), np.float32)
        for k, batch in enumerate(batches):
            grads = {"w": batch, "late": batch[:, 0] if k == 0 else None}
            grads["table"] = so.SparseRows([k], values)
            stepper.accumulate(grads) if k < count - 1 else stepper.step(grads)
            values += 1  # the caller may use its memory again
        rows = np.arange(1, count + 1, dtype=np.float32).repeat(2).reshape(-1, 2) / count
        table = so.SparseRows(np.arange(count), rows)
        reference.step([np.mean(batches, axis=0), batches[0][:, 0] / count, table, None])
        for name in ("w", "late", "table", "idle"):
            close(params[name], expected[name], start[name])
            close(stepper.read(f"{name}/adam/exp_avg"), reference.read(f"{name}/adam/exp_avg"))


def test_a_refused_micro_batch_is_not_counted(tmp_path):
    w = np.zeros(2, BF16)
    stepper = so.bind(so.SGD(1.0, rounding="master"), [w], device="numpy")
    stepper.accumulate([np.full(2, 256, BF16)])
    for bad, message in (([normal(3)], "needs shape"), ([so.SparseRows([0], [1.0])], "some parts")):
        with pytest.raises(so.InputError, match=message):
            stepper.accumulate(bad)
    with pytest.raises(so.StructureError, match="1 micro-batches"):
        stepper.save(tmp_path / "saved")
    stepper.accumulate([np.ones(2, BF16)])
    stepper.step()
    assert_array_equal(stepper.read("0/storage/master"), -128.5)  # a bfloat16 sum would be 256


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_leaves_a_whole_step_or_none():
    weights = [np.zeros(1 << 18, np.float32), np.zeros(1 << 19, np.float32)[::2], np.zeros(3)]
    grads = [np.ones(w.shape, w.dtype) for w in weights]
    stepper = so.bind(so.SGD(1.0), weights)
    stepper.step(grads)
    for attempt in range(30):
        timer = threading.Timer(attempt * 1e-4, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                stepper.step(grads)
        assert all((w == -stepper.read("sgd/global_step")).all() for w in weights)


def test_the_weights_of_a_list_are_configured_by_position():
    params, optimizer = [np.zeros(1), np.zeros(1), np.zeros(1)], so.SGD(1.0)
    optimizer.configure(0, lr_mult=2)
    optimizer.configure([2], frozen=True)
    so.bind(optimizer, params, device="numpy").step([np.ones(1)] * 3)
    assert_array_equal(params, [[-2], [-1], [0]])


def test_copying_a_stepper_points_to_checkpoints():
    with pytest.raises(TypeError, match="save and load"):
        copy.deepcopy(so.bind(so.SGD(), [np.zeros(1)], device="numpy"))


def test_a_misspelt_group_can_be_removed_in_mid_training():
    w, optimizer = np.zeros(1), so.SGD(1.0, momentum=0.5)
    stepper = so.bind(optimizer, {"w": w}, device="numpy")
    stepper.step([np.ones(1)])
    optimizer.configure("W", lr_mult=2)
    optimizer.configure("w", lr_mult=2)
    with pytest.raises(so.SettingError, match=r"del rule\.groups\[-2\]"):
        stepper.step([np.ones(1)])
    del optimizer.groups[-2]
    stepper.step([np.ones(1)])
    assert w == -1 - 2 * 1.5
    del optimizer.groups[0]
    optimizer.configure("w", lr_mult=4)  # as many groups as before
    stepper.step([np.ones(1)])
    assert w == -4 - 4 * 1.75


def test_discarded_micro_batches_do_not_reach_the_next_step():
    weights = [np.zeros(2, np.float32)]
    stepper = so.bind(so.SGD(1.0), weights)
    stepper.accumulate([np.full(2, 100, np.float32)])
    stepper.discard()
    stepper.accumulate([np.ones(2, np.float32)])
    stepper.step([np.full(2, 3, np.float32)])
    assert weights[0].tolist() == [-2, -2]
