"""Faults that other optimizers have shipped, each in every front end that it could reach."""

import dataclasses
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import symopt as so
import symopt.torch
from symopt.codegen.target import as_target
from tests.closeness import assert_same_change
from tests.front_ends import Bind, DropIn, Execute, Torch
from tests.steps import count_builds

BF16 = ml_dtypes.bfloat16
RULE_FRONTS = [Execute, Bind, Torch]
every_front = pytest.mark.parametrize("front", [*RULE_FRONTS, DropIn])
rule_fronts = pytest.mark.parametrize("front", RULE_FRONTS)


def f32(values):
    return np.array(values, np.float32)


def close(actual, expected):
    assert_same_change(actual, expected, tolerance=1e-6)


@every_front
def test_strided_tensors_are_not_taken_for_packed(front):
    base, buffer = f32([[1, 2, 3], [4, 5, 6]]), f32(range(6))
    front(so.SGD(0.1), [base.T, buffer[::2]]).step([f32([[1, 2], [3, 4], [5, 6]]), f32([1, 2, 3])])
    close(base.T, [[0.9, 3.8], [1.7, 4.6], [2.5, 5.4]])
    close(buffer, [-0.1, 1, 1.8, 3, 3.7, 5])


@every_front
def test_vector_loop_and_tail_store_every_dtype(front):
    dtypes = (np.float32, np.float64, np.float16, BF16)
    weights = [np.ones(n, dtype) for n in (1, 7, 8, 9, 17, 64, 65) for dtype in dtypes]
    run = front(so.SGD(0.5, momentum=0.5), weights)
    for expected in (0.75, 0.375):
        run.step([np.full_like(w, 0.5) for w in weights])
        assert all((w == expected).all() for w in weights)


@pytest.mark.skipif(not os.environ.get("SYMOPT_TEST_HUGE"), reason="needs 9 GB: SYMOPT_TEST_HUGE=1")
@every_front
def test_more_than_two_billion_elements(front):
    weight = np.zeros(2**31 + 1, BF16)
    front(so.SGD(1.0), [weight]).step([np.ones_like(weight)])
    bits = weight.view(np.uint16)
    assert bits.min() == bits.max() == np.array(-1, BF16).view(np.uint16)


@rule_fronts
def test_tensors_beyond_the_largest_buffer(front, backends):
    capped = backends["gpu"] | {
        "target": dataclasses.replace(as_target("gpu"), largest_buffer=1024)
    }
    w = np.zeros(1000, np.float32)
    front(so.SGD(1.0), [w], **capped).step([np.ones_like(w)])
    assert_array_equal(w, -1)


@every_front
@pytest.mark.parametrize("lengths", [(4, 0), (0, 4), (0, 0)])
def test_an_empty_tensor_drops_no_update(front, lengths):
    weights = [np.ones(n, np.float32) for n in lengths]
    run = front(so.Adam(0.1), weights)
    run.step([np.ones_like(w) for w in weights])
    close(np.concatenate(weights), [0.9] * sum(lengths))
    assert run.state(0, "step") == run.state(1, "step") == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@every_front
def test_a_tied_weight_is_never_stepped_twice(front):
    w, ones = np.zeros(4, np.float32), np.ones(4, np.float32)
    if front is not DropIn:  # which updates two parameters in turn, as torch does
        with pytest.raises(so.InputError, match="shares memory"):
            front(so.SGD(0.1), [w[:3], w[1:]]).step([ones[:3], ones[:3]])
    assert not w.any()
    if issubclass(front, Torch):
        front(so.SGD(0.1), [w, w]).step([ones, ones])
        close(w, -0.1)
    else:
        with pytest.raises(so.InputError, match="shares memory"):
            front(so.SGD(0.1), [w, w]).step([ones, ones])
        assert not w.any()


@pytest.mark.parametrize("front", [Torch, DropIn])
def test_a_step_invalidates_a_stale_graph(front):
    run = front(so.SGD(0.1), [np.ones(3, np.float32), np.ones(3, np.float32)])
    for skipped in (False, False, True):  # the second step takes the fast path
        used, other = ((p * p).sum() for p in run.params)
        run.step([f32([1, 1, 1]), None if skipped else f32([1, 1, 1])])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            used.backward()
    other.backward()


@every_front
def test_a_write_on_the_host_reaches_the_device(front, backends):
    backend = {"device": "numpy"} if issubclass(front, Torch) else backends["gpu"]
    for options in ({}, backend):
        w = np.zeros(3, np.float32)
        run = front(so.SGD(0.1), [w], **options)
        run.step([np.ones_like(w)])
        w[:] = 5
        run.step([np.ones_like(w)])
        close(w, 4.9)


@every_front
@pytest.mark.parametrize(
    "rule", [so.Adam, so.Adagrad, so.RMSprop, so.Adadelta, so.Adamax, so.NAdam, so.RAdam]
)
def test_eps_survives_float16(front, rule):
    w = np.array([1, -2], np.float16)
    run = front(rule(), [w], device="cpu" if rule is so.Adam else "numpy")
    for _ in range(3):
        run.step([np.zeros_like(w)])
    assert_array_equal(w, [1, -2])
    slot = {so.Adagrad: "sum", so.RMSprop: "square_avg", so.Adadelta: "acc_delta"}
    assert np.isfinite(run.state(0, slot.get(rule, "exp_avg"))).all()


@every_front
@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master"])
def test_decay_survives_bfloat16(front, rounding):
    w, zeros = np.ones(4096, BF16), np.zeros(4096, BF16)
    run = front(so.AdamW(0.01, weight_decay=0.01, rounding=rounding), [w])
    for _ in range(1000):
        run.step([zeros])
    assert abs(w.astype(np.float64).mean() - 0.905) < 0.004


@every_front
def test_rounding_noise_is_fresh_and_repeatable(front, tmp_path):
    grads = [np.full(4096, 2**-9, BF16)] * 2

    def start(seed=0):
        weights = [np.ones(4096, BF16), np.ones(4096, BF16)]
        return weights, front(so.SGD(1.0, seed=seed), weights)

    (a, run), (b, resumed), (c, reseeded) = start(), start(), start(1)
    run.step(grads)
    reseeded.step(grads)
    first = np.array(a) != 1
    assert set(np.unique(a).tolist()) == {1, 1 - 2**-8}
    assert_allclose(first.mean(axis=1), 0.5, atol=0.04)
    assert 0.45 < (first[0] == first[1]).mean() < 0.55
    assert 0.45 < (a[0] == c[0]).mean() < 0.55
    run.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    before = np.array(a)
    run.step(grads)
    resumed.step(grads)
    assert 0.45 < ((np.array(a) != before) == first).mean() < 0.55
    assert_array_equal(np.array(a).view(np.uint16), np.array(b).view(np.uint16))


@every_front
def test_counts_keep_rising(front):
    w = f32([1])
    torch.set_default_dtype(torch.bfloat16)
    try:
        run = front(so.Adam(1e-3), [w])
        for _ in range(1000):
            run.step([f32([0.1])])
    finally:
        torch.set_default_dtype(torch.float32)
    assert run.state(0, "step") == 1000
    assert abs(w[0]) < 1e-4
    for start in (2**24, 2**24 - 2):
        run.set_state(0, "step", start)
        for taken in (1, 2, 3):
            run.step([f32([0.1])])
            assert run.state(0, "step").item() == start + taken


@every_front
def test_moments_never_turn_subnormal_and_the_callers_mode_stays(front):
    w = np.ones(64, np.float32)
    run = front(so.Adam(), [w])
    run.step([np.ones_like(w)])
    for _ in range(900):  # unflushed, the mean would now be 6.6e-43
        run.step([np.zeros_like(w)])
    assert not run.state(0, "exp_avg").view(np.uint32).any()
    assert (f32([1e-38]) / 100).view(np.uint32) > 0


@every_front
@pytest.mark.parametrize(
    ("rule", "after"), [(so.Adam, (0.9, 0.01, 1e-5)), (so.AdamW, (0.99, 0, 0))]
)
def test_adam_and_adamw_decay_differently(front, rule, after):
    w = f32([1])
    run = front(rule(0.1, weight_decay=0.1), [w])
    run.step([f32([0])])
    assert_allclose(np.ravel([w, run.state(0, "exp_avg"), run.state(0, "exp_avg_sq")]), after, 1e-6)


@every_front
def test_each_tensor_has_its_own_count(front):
    a, b, one = f32([0]), f32([0]), f32([1])
    run = front(so.Adam(0.1), [a, b])
    for grad in (None, None, one):
        run.step([one, grad])
    close([a, b], [[-0.3], [-0.1]])
    assert (run.state(0, "step"), run.state(1, "step")) == (3, 1)


@rule_fronts
def test_an_overflow_changes_nothing_and_is_reported(front):
    w = f32([1])
    run = front(so.chain(so.Unscale(8.0), so.SkipNonFinite(), so.SGD(0.1, momentum=0.9)), [w])
    assert run.step([f32([np.inf])])["skipped"]
    assert (w, run.state(0, "momentum_buffer"), run.state(0, "step")) == (1, 0, 0)
    assert not run.step([f32([8])])["skipped"]
    close([w, run.state(0, "momentum_buffer")], [[0.9], [1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_overflow_under_grad_scaler(dtype):
    w = torch.ones(1, dtype=dtype, requires_grad=True)
    optimizer = symopt.torch.SGD([w], 0.125, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for factor, expected in ((torch.inf, 1), (1, 0.875)):
        optimizer.zero_grad()
        scaler.scale((w.float() * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (w.item(), scaler.get_scale(), bool(optimizer.state)) == (expected, 4, factor == 1)
    assert optimizer.state[w]["momentum_buffer"] == 1


@rule_fronts
def test_the_global_norm_spans_groups_and_dtypes(front):
    weights = [f32([0]), np.zeros(1)]
    rule = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(0.5))
    rule.configure("0", lr=1.0)
    rule.configure("1", lr_mult=2.0)
    close(front(rule, weights).step([f32([3]), np.array([4.0])])["grad_norm"], 5)
    close(weights, [[-0.6], [-0.8]])


def test_the_global_norm_spans_torchs_groups():
    a, b = torch.zeros(1), torch.zeros(1, dtype=torch.float64)
    rule = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1.0))
    optimizer = symopt.torch.Optimizer([{"params": [a]}, {"params": [b]}], rule)
    a.grad, b.grad = torch.full_like(a, 3), torch.full_like(b, 4)
    optimizer.step()
    close([a.item(), b.item(), optimizer.report["grad_norm"]], [-0.6, -0.8, 5])


@every_front
def test_repeated_rows_are_summed_first(front):
    table = np.zeros((3, 1), np.float32)
    run = front(so.Adagrad(0.1), [table], sparse=True)
    run.step([so.SparseRows(np.array([1, 1]), f32([[1], [2]]))])
    close([table, run.state(0, "sum")], [[[0], [-0.1], [0]], [[0], [9], [0]]])


@rule_fronts
def test_repeated_rows_are_summed_first_row_wise(front):
    table = np.zeros((3, 2), np.float32)
    run = front(so.RowWiseAdagrad(0.1), [table], sparse=True)
    run.step([so.SparseRows(np.array([1, 1]), f32([[1, 2], [2, 2]]))])
    close(run.state(0, "sum").ravel(), [0, 12.5, 0])
    close(table, np.array([[0, 0], [-0.3, -0.4], [0, 0]]) / (12.5**0.5 + 1e-5))


@every_front
def test_a_sparse_gradient_with_no_entries(front):
    table = np.ones((5, 1), np.float32)
    run = front(so.Adagrad(0.1), [table], sparse=True)
    run.step([so.SparseRows(np.zeros(0, np.int64), np.zeros((0, 1), np.float32))])
    assert (table == 1).all()
    assert not run.state(0, "sum").any()


def test_a_batch_of_padding_only():
    embedding = torch.nn.Embedding(5, 1, padding_idx=0, sparse=True)
    before, optimizer = embedding.weight.clone(), symopt.torch.SparseAdam(embedding.parameters())
    embedding(torch.tensor([0, 0])).sum().backward()
    optimizer.step()
    assert torch.equal(embedding.weight, before)
    assert not optimizer.state[embedding.weight]["exp_avg"].any()


@every_front
def test_bad_sparse_gradients_raise_before_any_write(front, backends):
    on_torch = issubclass(front, Torch)
    for backend in [{}] if on_torch else backends.values():
        table = np.zeros((3, 3), np.float32)
        run = front(so.Adagrad(0.1), [table], sparse=True, **backend)
        for bad in (3, -1, 2**32):
            with pytest.raises(so.InputError, match=f"Index {bad} at position 1"):
                run.step([so.SparseRows(np.array([0, bad]), np.ones((2, 3), np.float32))])
        if not on_torch:  # torch cannot make such a tensor
            with pytest.raises(so.InputError, match=r"needs shape \(2, 3\)"):
                run.step([so.SparseRows(np.array([0, 2]), np.ones(2, np.float32))])
        assert not table.any()


@every_front
def test_loading_does_not_cast_state_to_the_weights_dtype(front, tmp_path):
    a, b, grads = np.ones(40, BF16), np.zeros(40, BF16), [np.full(40, 0.123, BF16)]
    straight, resumed = front(so.AdamW(0.01), [a]), front(so.AdamW(0.01), [b])
    for _ in range(3):
        straight.step(grads)
    straight.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    for _ in range(3):
        straight.step(grads)
        resumed.step(grads)
    assert_array_equal(a.view(np.uint16), b.view(np.uint16))
    assert resumed.state(0, "exp_avg_sq").dtype == np.float32
    assert_array_equal(straight.state(0, "exp_avg_sq"), resumed.state(0, "exp_avg_sq"))


@pytest.mark.parametrize("front", [Bind, Torch, DropIn])
def test_a_group_added_later_gets_state(front):
    weights, added, rule = [f32([1])], f32([1]), so.Adagrad(0.1)
    run = front(rule, weights)
    run.step([f32([2])])
    if front is Bind:
        weights.append(added)
        rule.configure("1", lr=0.5)
    else:
        run.params.append(torch.from_numpy(added))
        run.optimizer.add_param_group({"params": run.params[1:], "lr": 0.5})
    run.step([f32([1]), f32([1])])
    close([added, run.state(1, "sum"), run.state(0, "sum")], [[0.5], [1], [5]])


@every_front
def test_a_schedule_builds_nothing_and_takes_effect(front):
    w, rule = np.ones(5, np.float32), so.AdamW(0.1, weight_decay=0.0)
    theirs = torch.ones(5)
    reference = torch.optim.AdamW([theirs], 0.1, weight_decay=0.0)
    run, rng = front(rule, [w]), np.random.default_rng(0)
    driven = [reference, run.optimizer] if issubclass(front, Torch) else [reference]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=101) for o in driven]
    for step in range(100):
        for optimizer in driven:
            optimizer.param_groups[0]["weight_decay"] = 0.1 * (step >= 50)
        if len(driven) == 1:
            rule.set(**{k: reference.param_groups[0][k] for k in ("lr", "betas", "weight_decay")})
        theirs.grad = torch.from_numpy(rng.standard_normal(5, np.float32))
        run.step([theirs.grad.numpy()])
        reference.step()
        for scheduler in schedulers:
            scheduler.step()
        if step == 0:
            builds = count_builds()
    assert count_builds() == builds
    assert_same_change(w, theirs, before=1, steps=10)


FORKING = """
import os, signal, numpy as np, torch, symopt as so, symopt.torch
from tests.front_ends import Bind, DropIn, Execute, Torch

environment, threads = dict(os.environ), torch.get_num_threads()
weights = [np.zeros(1 << 22, np.float32) for _ in range(4)]
fronts = (Execute, Bind, Torch, DropIn)
runs = [front(so.Adam(1.0), [w], device="host") for front, w in zip(fronts, weights)]
grads = [np.ones(1 << 22, np.float32)]
for _ in range(2):
    for run in runs:
        run.step(grads)
    assert sum(torch.utils.data.DataLoader(range(4), num_workers=2)) == 6
assert np.allclose(weights, -2)
environment.setdefault("TORCHINDUCTOR_CACHE_DIR", os.environ.get("TORCHINDUCTOR_CACHE_DIR"))
assert environment.items() >= os.environ.items(), os.environ.items() - environment.items()
assert torch.get_num_threads() == threads
if not os.fork():
    signal.alarm(10)
    for run in runs:
        run.step(grads)
    os._exit(not np.allclose(weights, -3))
assert os.wait()[1] == 0
"""


def test_forking_never_hangs_and_the_process_is_left_as_it_was(pytestconfig):
    subprocess.run(
        [sys.executable, "-c", FORKING], check=True, timeout=120, cwd=pytestconfig.rootpath
    )
