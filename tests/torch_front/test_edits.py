"""What real programs do to an optimizer's parameters, groups and state, with the right values."""

import copy
import gc
import importlib
import pickle
import tracemalloc
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import symopt as so
import symopt.torch
from tests.closeness import assert_same_change
from tests.torch_front.test_dropins import through_a_file


def step(optimizer, value=1.0, times=1):
    for _ in range(times):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.full_like(param, value)
        optimizer.step()


@pytest.mark.parametrize("count_dtype", [torch.float32, torch.int64])
def test_hogwild_workers_share_their_state_and_their_count(count_dtype):
    w = torch.zeros(3)
    shared = {"step": torch.zeros((), dtype=count_dtype), "exp_avg": w + 0, "exp_avg_sq": w + 0}
    workers = [symopt.torch.Adam([w], 0.1) for _ in range(2)]
    for worker in workers:
        worker.state[w] = {key: value.share_memory_() for key, value in shared.items()}
    for worker in workers * 3:
        step(worker)
    assert_same_change(w, -0.6)
    assert shared["step"] == 6
    assert all(worker.state[w][key] is shared[key] for worker in workers for key in shared)


def test_shared_state_that_would_have_to_be_copied_is_refused():
    w = torch.zeros(3, dtype=torch.bfloat16)
    optimizer = symopt.torch.SGD([w], 0.1, momentum=0.9)
    optimizer.state[w]["momentum_buffer"] = torch.zeros_like(w).share_memory_()
    with pytest.raises(so.InputError, match="Share it after the first step"):
        step(optimizer)
    assert not w.any()


def test_a_parameter_is_judged_when_it_has_a_gradient():
    w, never = (nn.Parameter(torch.empty(2, device="meta")) for _ in range(2))
    optimizer = symopt.torch.SGD([w, never], 0.1)
    optimizer.step()
    torch.utils.swap_tensors(w, nn.Parameter(torch.ones(2)))
    w.grad = torch.ones(2)
    optimizer.step()
    with pytest.raises(so.InputError, match=r"'1' is on the device 'meta'.* use torch\.optim"):
        step(optimizer)
    assert_same_change(w, 0.9, 1)


@pytest.mark.parametrize(
    "make", [symopt.torch.SGD, lambda p, lr: symopt.torch.Optimizer(p, so.SGD(lr))]
)
def test_a_scheduler_may_take_the_rate_below_zero(make):
    optimizer = make([w := torch.zeros(1)], 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 2)
    for _ in range(4):
        step(optimizer)
        scheduler.step()
    assert_same_change(w, -0.1)


def test_a_wrapper_may_replace_the_state_and_keep_its_own_keys_there():
    optimizer = symopt.torch.SGD([w := torch.ones(1)], 0.1, momentum=0.9)
    optimizer.__setstate__({"state": defaultdict(dict)})
    kept = optimizer.state[w]["old_p"] = w.clone()
    step(optimizer)
    assert_same_change(w, 0.9, 1)
    assert optimizer.state[w]["old_p"] is kept


@pytest.mark.parametrize("front", ["drop-in", "generic", "bind"])
def test_a_dropped_optimizer_frees_its_state_at_once(front):
    w, ema = torch.zeros(1 << 21), so.EMA()
    w.grad, rule = torch.ones_like(w), so.chain(so.ClipByGlobalNorm(1.0), so.Adam(), ema)

    def use():
        if front == "bind":
            (optimizer := so.bind(rule, [w.numpy()])).step([w.grad.numpy()])
        else:
            optimizer = (
                symopt.torch.Optimizer([w], rule) if front == "generic" else symopt.torch.Adam([w])
            )
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
        if front != "drop-in":
            with ema.apply(optimizer):
                pass
        return tracemalloc.get_traced_memory()[0]

    use()
    gc.disable()
    tracemalloc.start()
    try:
        assert use() > 2 * w.nbytes
        assert tracemalloc.get_traced_memory()[0] < w.nbytes / 2
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_loader_that_drops_the_weights_behind_averages_is_refused(tmp_path):
    from torch.distributed import checkpoint

    ema, w = so.EMA(0.5), torch.zeros(1)
    optimizer = symopt.torch.Optimizer([w], so.chain(so.SGD(0.1), ema), device="numpy")
    step(optimizer, times=2)
    with ema.apply(optimizer):
        checkpoint.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    loaded = copy.deepcopy(optimizer.state_dict())
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    with pytest.raises(so.InputError, match="dcp_to_torch_save"):
        optimizer.load_state_dict(loaded)
    assert optimizer.state[w]["global_step"] == 2


@pytest.mark.parametrize("way", ["model first", "optimizer first", "pickle", "edited"])
def test_a_checkpoint_inside_apply_resumes_from_the_weights(way):
    def start():
        ema, w = so.EMA(0.5), torch.zeros(1)
        return w, ema, symopt.torch.Optimizer([w], so.chain(so.SGD(0.1), ema), device="numpy")

    w, ema, optimizer = start()
    step(optimizer, times=2)
    with ema.apply(optimizer):
        (average, saved), pickled = (
            through_a_file([w, optimizer.state_dict()]),
            pickle.dumps(optimizer),
        )
    assert_same_change(average, -0.15)
    w, _, optimizer = start()
    if way == "pickle":
        optimizer = pickle.loads(pickled)
        (w,) = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
    elif way == "optimizer first":
        optimizer.load_state_dict(saved)
        w.copy_(average)
    else:
        w.copy_(average)
        optimizer.load_state_dict(saved)
    if way != "optimizer first":
        assert_same_change(w, -0.2)  # in time for the forward pass
    if way == "edited":
        w.fill_(1)
    step(optimizer)
    assert_same_change(w, 0.9 if way == "edited" else -0.3)
    assert not any("averaging" in key for key in optimizer.state_dict()["state"][0])


def test_separate_optimizers_round_apart_unless_they_have_one_seed():
    def start(**options):
        w = torch.ones(4096, dtype=torch.bfloat16)
        return w, symopt.torch.SGD([w], 1.0, **options)

    runs = [start(), start(), start(seed=3), start(seed=3)]
    for _, optimizer in runs:
        step(optimizer, 2**-9)
    assert 0.45 < (runs[0][0] == runs[1][0]).float().mean() < 0.55
    assert torch.equal(runs[2][0], runs[3][0])
    (w, optimizer), (twin, resumed) = runs[1], start()
    twin.copy_(w)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    step(optimizer, 2**-9)
    step(resumed, 2**-9)
    assert torch.equal(w, twin)


def test_parameters_that_come_to_share_memory():
    def run(make):
        base = torch.ones(4)
        a, b = torch.ones(3), torch.ones(3)
        optimizer = make([a, b])
        step(optimizer)
        a.data, b.data = base[:3], base[1:]
        step(optimizer, 2.0, times=2)
        return base

    ours, theirs = (
        run(lambda p, m=m: m.AdamW(p, 0.1, weight_decay=1.0)) for m in (symopt.torch, torch.optim)
    )
    assert_same_change(ours, theirs, 1)
    with pytest.raises(so.InputError, match="use one Parameter in both places"):
        run(lambda params: symopt.torch.Optimizer(params, so.SGD(), device="numpy"))


@pytest.mark.parametrize("setting", ["capturable", "fused", "foreach", "differentiable"])
def test_a_checkpoint_may_have_the_settings_of_another_machine(setting):
    w = torch.zeros(2)
    step(theirs := torch.optim.Adam([w], 0.1))
    saved = theirs.state_dict()
    saved["param_groups"][0] |= {setting: True, "lr": torch.tensor(0.1)}
    (ours := symopt.torch.Adam([w])).load_state_dict(saved)
    step(ours)
    assert_same_change(w, -0.2)


@pytest.mark.parametrize("value", [None, "1e-3", float("nan"), so.Warmup(0.1, 5)])
def test_a_rate_that_is_no_number_is_refused(value):
    optimizer = symopt.torch.Adam([w := torch.zeros(1)], 0.1)
    optimizer.param_groups[0]["lr"] = value
    with pytest.raises(so.SettingError, match="lr"):
        step(optimizer)
    assert not w.any() and not optimizer.state


def test_a_group_from_a_config_file_under_any_rule():
    group = {"params": [w := torch.zeros(1)], "lr": np.float32(0.5), "momentum": False}
    group |= {"lr_mult": None, "frozen": 0, "weight_decay": None, "maximize": np.True_}
    step(symopt.torch.Optimizer([group], so.SGD(), device="numpy"))
    assert w == 0.5


def test_a_group_cannot_set_another_stage():
    rule, w = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1.0)), torch.zeros(1)
    with pytest.raises(so.SettingError, match=r"rule\.max_norm = "):
        symopt.torch.Optimizer([{"params": [w], "max_norm": 0.01}], rule)
    step(optimizer := symopt.torch.Optimizer([w], rule, device="numpy"), 0.5)
    optimizer.param_groups[0]["max_norm"] = 0.01
    with pytest.raises(so.SettingError, match="belongs to ClipByGlobalNorm"):
        step(optimizer)
    assert w == -0.5


def narrow(state_dtype):
    w = torch.zeros(64, 64)
    step(optimizer := symopt.torch.SGD([w], 1.0, momentum=0.5, state_dtype=state_dtype))
    return w, optimizer, optimizer.state[w]


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.__setitem__(slice(3), 0),
        lambda m: m.data.index_fill_(0, torch.tensor([3]), 0),
        lambda m: m.mul_(2),
        lambda m: m[:3].zero_(),
        lambda m: m.copy_(torch.tensor(1)),
        lambda m: torch.cat([m, m.new_zeros(64)]),
        lambda m: m.norm(),
    ],
)
def test_8bit_codes_are_not_taken_for_values(edit):
    w, optimizer, _ = narrow("8bit")
    for each in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        with pytest.raises(so.InputError, match="set state_dtype to 'float32'"):
            edit(next(iter(each.state.values()))["momentum_buffer"])
    step(optimizer)
    assert (w == -2.5).all()


@pytest.mark.parametrize("state_dtype", ["8bit", "bfloat16"])
def test_narrow_state_may_be_zeroed_replaced_or_grown(state_dtype):
    w, optimizer, entry = narrow(state_dtype)
    entry["momentum_buffer"].zero_()
    step(optimizer)
    entry["momentum_buffer"] = torch.full_like(w, 2.0)
    step(optimizer)
    assert (w == -4).all()
    optimizer.param_groups[0]["state_dtype"] = "float32"
    optimizer.state_dict()
    entry["momentum_buffer"][0] = 0
    entry["momentum_buffer"] = torch.cat([entry["momentum_buffer"], torch.zeros(1, 64)])
    w.grad, w.data = None, torch.zeros(65, 64)
    optimizer.param_groups[0]["state_dtype"] = state_dtype
    step(optimizer)
    assert w[:, 0].tolist() == [-1, *[-2] * 63, -1]
    assert entry["momentum_buffer"].element_size() < 4


def test_a_coding_given_as_text_still_loads():
    w, optimizer, entry = narrow("8bit")
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0]["momentum_buffer/coding"] = (
        f"8bit/{entry['momentum_buffer/coding'] // 10}/signed"
    )
    optimizer.load_state_dict(saved)
    step(optimizer)
    assert (w == -2.5).all()


@pytest.mark.parametrize(
    "change", [lambda m: m.resize_(2, 2), lambda m: m.t_(), lambda m: m.resize_(3, 2)]
)
def test_state_that_changes_its_shape_in_place_is_refused(change):
    optimizer = symopt.torch.SGD([w := torch.zeros(2, 3)], 1.0, momentum=0.5)
    step(optimizer, times=2)
    change(optimizer.state[w]["momentum_buffer"])
    with pytest.raises(so.InputError, match=r"needs shape \(2, 3\)"):
        step(optimizer)
    assert (w == -2.5).all()


class Wrapper(torch.Tensor):
    """As the weights of torchao are: no memory of its own, and every operation passed on."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = func(*inner_args, **kwargs)
        return (
            args[0]
            if func.__name__.split(".")[0].endswith("_")
            else tree_map_only(torch.Tensor, cls, result)
        )


def test_wrapper_subclasses_get_torchs_result():
    def run(module):
        params = [nn.Parameter(Wrapper(torch.ones(3))), nn.Parameter(torch.ones(3))]
        optimizer = module.AdamW(params, 0.1)
        for value in (1.0, -2.0, 3.0):
            params[0].grad, params[1].grad = (Wrapper(torch.full((3,), value)) for _ in range(2))
            optimizer.step()
            params[0].inner.mul_(0.5)
        return [params[0].inner, params[1]]

    assert_same_change(run(symopt.torch), run(torch.optim), 1)


def test_nothing_is_made_on_torchs_default_device():
    w, table = torch.zeros(3, 2), torch.zeros(3, 2)
    w.grad, table.grad, mask = torch.ones(3, 2), torch.eye(3, 2).to_sparse(), torch.arange(3) > 0
    dense, sparse = symopt.torch.SGD([w], 1.0), symopt.torch.SparseAdam([table], 1.0)
    with torch.device("meta"):
        dense.step(masks={w: mask})
        dense.step()
        sparse.step()
        sparse.load_state_dict(sparse.state_dict())
        sparse.step()
    assert w[:, 0].tolist() == [-1, -2, -2]
    assert_same_change(table, -2 * torch.eye(3, 2))


def test_a_table_whose_gradient_alternates_is_bound_twice_at_most():
    def run(module):
        optimizer = module.Adagrad([table := torch.zeros(4, 2)], 0.1)
        bindings = set()
        for turn in range(6):
            table.grad = (
                torch.eye(4, 2).to_sparse(1) if turn % 2 else torch.full((4, 2), turn + 1.0)
            )
            optimizer.step()
            bindings.add(getattr(optimizer, "_binding", None))
        assert len(bindings) <= 2
        return table

    assert_same_change(run(symopt.torch), run(torch.optim))


def test_an_old_torch_is_refused_at_import(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    with pytest.raises(ImportError, match=r"needs torch 2\.6 or newer, but 2\.5\.1"):
        importlib.reload(symopt.torch.version)


def test_optimizers_pickled_by_the_first_release_carry_on():
    """The file has them and their state_dicts after two steps, and their weights after three."""
    pickled, saved, expected = pickle.loads(Path(__file__).with_name("pickled_v1.pkl").read_bytes())
    for is_loaded in (False, True):
        runs = zip(pickle.loads(pickled), pickle.loads(saved), expected, strict=True)
        for optimizer, state_dict, after in runs:
            if is_loaded:
                optimizer.load_state_dict(state_dict)
            (w,) = optimizer.param_groups[0]["params"]
            before, w.grad = w.clone(), torch.linspace(-1, 1, w.numel()).view(w.shape)
            optimizer.step()
            assert_same_change(w, after, before)
