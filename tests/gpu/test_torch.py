"""symopt.torch on the path that GPU tensors take."""

import copy
import io
import signal
from functools import partial

import pytest
import torch

import symopt as so
import symopt.torch
from symopt.runtime.backends.triton.launcher import TritonLauncher
from symopt.torch import places
from tests.closeness import assert_same_change
from tests.gpu.streams import captured, never_waiting
from tests.gpu.twins import Twins
from tests.optimizers.table import TABLE

DROP_INS = ["ASGD", "SGD", "Adadelta", "Adagrad", "Adam", "Adamax", "RAdam", "RMSprop", "Rprop"]


def clipped():
    return so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(0.1), so.AdamW(0.05))


def generic(twins, make, **keywords):
    """The evaluator is the reference."""
    return (
        symopt.torch.Optimizer(twins.ours, make(), **twins.keywords, **keywords),
        symopt.torch.Optimizer(twins.theirs, make(), device="numpy", **keywords),
    )


def drop_in(twins, name, **keywords):
    ours = getattr(symopt.torch, name)(twins.ours, **twins.keywords, **keywords)
    return ours, getattr(torch.optim, name)(twins.theirs, **keywords)


def stored(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", TABLE)
def test_every_rule_matches_the_evaluator(place, name):
    twins = Twins(place, [(3, 2)])
    twins.train(*generic(twins, TABLE[name].make))
    twins.assert_agree()


@pytest.mark.parametrize("make", [partial(so.Adafactor, 0.1), partial(so.Prodigy, d0=0.02)])
def test_rules_with_sums_of_their_own_match_the_evaluator(place, make):
    twins = Twins(place, [(3, 2)])
    twins.train(*generic(twins, make))
    twins.assert_agree()


@pytest.mark.parametrize("name", ["AdamW", "NAdam", *DROP_INS])
def test_state_passes_to_torch_and_back(place, thorough, name):
    if name in DROP_INS:
        thorough()
    twins = Twins(place)
    ours, theirs = drop_in(twins, name, lr=0.1)
    twins.train(ours, theirs)
    from_ours, from_theirs = stored(ours.state_dict()), stored(theirs.state_dict())
    for entry in from_ours["state"].values():
        assert (entry["step"].dtype, entry["step"].device.type) == (torch.float32, "cpu")
    ours, theirs = drop_in(twins, name)
    ours.load_state_dict(from_theirs)
    theirs.load_state_dict(from_ours)
    twins.train(ours, theirs, steps=1)
    twins.assert_agree()


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (torch.bfloat16, {"state_dtype": "8bit"}),
        (torch.float16, {"state_dtype": "bfloat16", "rounding": "kahan"}),
    ],
)
def test_narrow_state_has_the_bits_of_other_back_ends_and_passes_to_them(place, dtype, storage):
    twins = Twins(place, [(4099,)], dtype)

    def make():
        return so.SGD(0.1, momentum=0.9, seed=1, **storage)

    ours, theirs = generic(twins, make, target="triton")
    twins.train(ours, theirs, steps=1)
    from_ours, from_theirs = stored(ours.state_dict()), stored(theirs.state_dict())
    ours.load_state_dict(from_theirs)
    theirs.load_state_dict(from_ours)
    twins.train(ours, theirs, steps=1)
    assert torch.equal(twins.ours[0].cpu(), twins.theirs[0])
    buffers = [each.state_dict()["state"][0]["momentum_buffer"].cpu() for each in (ours, theirs)]
    assert buffers[0].element_size() == (1 if "8bit" in storage.values() else 2)
    assert torch.equal(*buffers)


def test_sparse_gradients_match_torch_and_a_bad_index_changes_nothing(place):
    twins = Twins(place, [(6, 3)])
    ours, theirs = drop_in(twins, "SparseAdam", lr=0.1)
    twins.train(ours, theirs, rows=[4, 1, 4])
    twins.new_gradients(rows=[2, 6])
    with pytest.raises(so.InputError, match="Index 6 is outside the 6 rows"):
        ours.step()
        ours.state_dict()  # by which time a GPU has told
    twins.assert_agree()
    assert ours.state_dict()["state"][0]["step"] == 2


def test_a_run_of_edits(place):
    """Layouts, absent gradients, new groups, edited state and copies, beside torch."""
    twins = Twins(place, [(3, 4), (2, 6), (), (0,), (4,)])
    twins.ours[0].data = twins.ours[0].data.t().contiguous().t()
    twins.ours[1].data = twins.ours[1].data.repeat_interleave(2, 1)[:, ::2]
    ours = symopt.torch.AdamW(twins.ours[:-1], 0.1, **twins.keywords)
    theirs = torch.optim.AdamW(twins.theirs[:-1], 0.1)
    twins.train(ours, theirs, steps=1)
    twins.new_gradients()
    for optimizer, params in ((ours, twins.ours), (theirs, twins.theirs)):
        params[2].grad = None
        optimizer.add_param_group({"params": params[-1:], "lr": 0.3})
        optimizer.step()
        optimizer.state[params[0]]["step"].fill_(7)
        optimizer.state[params[0]]["exp_avg"].zero_()
        optimizer.state[params[1]]["exp_avg"] = torch.ones_like(params[1])
        optimizer.param_groups[0]["betas"] = (0.5, 0.9)
    twins.train(ours, theirs, steps=1)
    twins.ours, ours = copy.deepcopy((twins.ours, ours))
    twins.train(ours, theirs, steps=1)
    twins.assert_agree()


def test_averages_stand_in_and_masks_choose_rows(place):
    twins = Twins(place, [(3, 2)])
    pair = generic(twins, lambda: so.chain(so.SGD(0.1), so.EMA(0.5)))
    twins.train(*pair, steps=1)
    twins.new_gradients()
    for optimizer, (param,) in zip(pair, (twins.ours, twins.theirs), strict=True):
        optimizer.step(masks={param: torch.tensor([True, False, True], device=param.device)})
    with pair[0].rule.stages[-1].apply(pair[0]), pair[1].rule.stages[-1].apply(pair[1]):
        twins.assert_agree()
    twins.assert_agree()


def test_a_step_never_waits_and_a_report_is_read_when_asked_for(place):
    twins = Twins(place, [(5,)])
    ours, theirs = generic(twins, clipped)
    twins.train(ours, theirs, steps=1)
    for overflow in (True, False):
        twins.new_gradients()
        for optimizer, (param,) in ((ours, twins.ours), (theirs, twins.theirs)):
            optimizer.param_groups[0]["lr"] /= 2
            param.grad[0] += torch.inf if overflow else 0
        with never_waiting(place):
            ours.step()
        theirs.step()
        assert ours.report["skipped"] is overflow
    assert_same_change(ours.report["grad_norm"], theirs.report["grad_norm"], tolerance=1e-6)
    twins.assert_agree()
    with pytest.raises(AssertionError, match="waits"), never_waiting(place):
        _ = ours.report


def test_the_device_reads_grad_scalers_flags(place):
    twins = Twins(place, [(5,)])
    ours, theirs = drop_in(twins, "Adam", lr=0.1, eps=1.0, fused=True)
    scalers = [torch.amp.GradScaler(kind, init_scale=4) for kind in (place.type, "cpu")]
    for number, factor in enumerate((1, torch.inf, 2)):
        for scaler, optimizer, (w,) in zip(
            scalers, (ours, theirs), (twins.ours, twins.theirs), strict=True
        ):
            optimizer.zero_grad()
            scaler.scale((w * w).sum() * factor).backward()
            if number and optimizer is ours:
                with never_waiting(place):
                    scaler.step(optimizer)
            else:
                scaler.step(optimizer)
            scaler.update()
    twins.train(ours, theirs, steps=1)  # without a scaler
    twins.assert_agree()
    assert ours.state_dict()["state"][0]["step"] == 3


@pytest.mark.parametrize("rows", [None, [3, 0, 3]])
def test_a_replay_takes_the_next_step(place, rows):
    twins = Twins(place, [(4, 2)])
    rate = torch.tensor(0.5, device=place)
    name, keywords = ("SparseAdam", {}) if rows else ("AdamW", {"capturable": True})
    ours = getattr(symopt.torch, name)(twins.ours, rate, **keywords, **twins.keywords)
    theirs = getattr(torch.optim, name)(twins.theirs, 0.5)
    twins.train(ours, theirs, steps=1, rows=rows)
    twins.new_gradients(rows)
    replay, grad = captured(place, ours.step), twins.ours[0].grad
    theirs.step()
    twins.train(ours, theirs, steps=1, rows=rows)  # which points the tables elsewhere
    twins.ours[0].grad = grad
    twins.new_gradients(rows and [1, 2, 1], in_place=True)
    theirs.param_groups[0]["lr"] = float(rate.fill_(0.25))
    replay()
    theirs.step()
    twins.assert_agree()


def test_what_a_graph_cannot_repeat_is_refused(place):
    twins = Twins(place, [(2,)])
    ours, _ = generic(twins, lambda: so.SGD(lambda step: 0.1))
    twins.new_gradients()
    with pytest.raises(so.DeviceError, match="Take an ordinary step first"):
        captured(place, ours.step)
    ours.step()
    with pytest.raises(so.DeviceError, match="schedule is a Python function"):
        captured(place, ours.step)


def test_tensors_on_two_devices_share_one_norm(place, monkeypatch):
    twins = Twins(place)
    twins.ours[0].data = twins.ours[0].data.cpu()
    place_of = places.place_of
    monkeypatch.setattr(  # with no GPU, this alone tells the two apart
        places,
        "place_of",
        lambda tensor, *rest: (
            places.IN_HOST_MEMORY if tensor.ndim == 2 else place_of(tensor, *rest)
        ),
    )
    ours, theirs = generic(twins, clipped)
    twins.train(ours, theirs, steps=1)
    assert_same_change(ours.report["grad_norm"], theirs.report["grad_norm"], tolerance=1e-6)
    ours.load_state_dict(stored(theirs.state_dict()))
    twins.new_gradients()
    twins.ours[1].grad[0] = torch.nan
    ours.step()
    assert ours.report["skipped"]
    twins.train(ours, theirs, steps=1)
    twins.assert_agree()


def test_ctrl_c_between_launches_leaves_a_whole_step(place, monkeypatch):
    twins, calls = Twins(place, [(2,)]), TritonLauncher._calls
    ours, theirs = drop_in(twins, "Adam", lr=0.1)
    interrupt = partial(signal.raise_signal, signal.SIGINT)
    monkeypatch.setattr(TritonLauncher, "_calls", lambda *span: [interrupt, *calls(*span)])
    with pytest.raises(KeyboardInterrupt):
        twins.train(theirs, ours, steps=1)
    twins.assert_agree()
    assert ours.state[twins.ours[0]]["step"] == 1


@pytest.mark.parametrize("name", ["Muon", "SOAP", "Shampoo"])
def test_rules_on_matrices_match_the_evaluator(place, thorough, name):
    thorough()
    twins = Twins(place, [(3, 3)], torch.float64)
    twins.train(*generic(twins, partial(getattr(so, name), 0.1)), steps=3)
    ours = twins.ours[0].detach().cpu()
    assert_same_change(ours, twins.theirs[0], twins.before[0], steps=3, tolerance=1e-5)


def test_cpu_tensors_never_import_triton(python, thorough):
    thorough()
    python(
        """
        import sys
        sys.modules["triton"] = None
        import torch, symopt, symopt.torch
        weight = torch.nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        symopt.torch.SGD([weight], 1).step()
        assert not weight.any()
        try:
            symopt.torch.SGD([weight], 1, device="triton").step()
        except symopt.DeviceError as error:
            assert "need Triton" in str(error)
        else:
            sys.exit("no error")
        """
    )
