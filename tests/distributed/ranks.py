"""What each rank runs for test_ranks.py. Every scenario is compared with one process."""

import copy
import datetime
import io
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import symopt as so
import symopt.torch
from symopt.torch.chunks import Chunks
from symopt.torch.distributed import AllGather
from tests.closeness import assert_same_change

RANK, WORLD, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])


class Centred(so.Optimizer):
    """A user's rule with a maximum, a mean and a joint sum."""

    def make_multiple(self, weights, grads, graph):
        total = so.sum([abs(grad) for grad in grads])
        return [
            graph.update(w, w - self.hyper(w, graph).lr * (g - so.mean(g)) / (total + so.max(g)))
            for w, g in zip(weights, grads, strict=True)
        ]


def clipped():
    return so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(0.1), so.AdamW(0.05))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))  # uneven and empty shards


def sharded(model):
    return fully_shard(model, mesh=MESH)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def train(model, optimizer, steps, alone=False, after_backward=lambda: None):
    for step in steps:
        data = torch.randn(6, 5, generator=torch.Generator().manual_seed(step))
        data = (data if alone else data.chunk(WORLD)[RANK]).to(next(model.parameters()).dtype)
        optimizer.zero_grad()
        (model(data[:, :4]) - data[:, 4:]).square().mean().backward()
        after_backward()
        optimizer.step()
    return [whole(p).clone() for p in model.parameters()]


def alone(make, steps=range(3)):
    model = network()
    return train(model, make(model.parameters()), steps, alone=True)


def close(actual, expected, before=None):
    before = list(network().parameters()) if before is None else before
    assert_same_change(actual, expected, before, steps=3)


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def identical_on_all_ranks(tensors):
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, tensors)
    identical(everyone, [tensors] * WORLD)


def ddp_matches_torch():
    model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    optimizer = symopt.torch.AdamW(model.parameters(), 0.05)
    weights = train(model, optimizer, range(3))
    close(weights, alone(lambda params: torch.optim.AdamW(params, 0.05)))
    identical_on_all_ranks(weights)


def ddp_replicas_round_alike():
    if RANK == 0:  # a trial run of its own
        trial = network().bfloat16()
        train(trial, symopt.torch.AdamW(trial.parameters(), device="numpy"), [0], alone=True)
    model = nn.parallel.DistributedDataParallel(network().bfloat16())
    optimizer = symopt.torch.AdamW(model.parameters(), 1e-3)
    weights = train(model, optimizer, range(5))
    assert not torch.equal(weights[0], network().bfloat16()[0].weight)
    identical_on_all_ranks(weights)


def fsdp_matches_torch_with_one_message_a_stage():
    reference = network()
    clip = lambda: nn.utils.clip_grad_norm_(reference.parameters(), 0.1)  # noqa: E731
    theirs = torch.optim.AdamW(reference.parameters(), 0.05)
    expected = train(reference, theirs, range(3), True, clip)
    model, sizes, gather = sharded(network()), [], AllGather.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AllGather, "__call__", lambda s, v: sizes.append(len(v)) or gather(s, v))
        close(
            train(model, symopt.torch.Optimizer(model.parameters(), clipped()), range(3)), expected
        )
    assert len(sizes) == 3


def fsdp_reduces_across_shards():
    for rule in (so.LAMB(0.05), so.LARS(0.5), Centred(0.5), so.RowWiseAdagrad(0.05)):
        device = "cpu" if isinstance(rule, so.LAMB) else "numpy"
        model = sharded(network())
        optimizer = symopt.torch.Optimizer(model.parameters(), rule, device=device)
        expected = alone(lambda p, rule=rule: symopt.torch.Optimizer(p, rule, device="numpy"))
        close(train(model, optimizer, range(3)), expected)
    assert optimizer.state[model[0].weight]["sum"].shape == (5, 1)


def fsdp_gives_matrix_rules_whole_matrices():
    muon, often = so.chain(so.ClipByGlobalNorm(0.1), so.Muon(0.05)), {"precondition_frequency": 2}
    soap = so.SOAP(0.05, max_precondition_dim=4, precondition_frequency=1)
    for rule in (muon, so.Shampoo(0.05, matrix_eps=1e-3, **often), soap):
        expected = alone(lambda p, rule=rule: symopt.torch.Optimizer(p, rule, device="numpy"))
        model = sharded(network())
        device = None if WORLD == 2 and rule is not soap else "numpy"
        optimizer = symopt.torch.Optimizer(model.parameters(), rule, device=device)
        with mock.patch.object(Chunks, "collect", autospec=True, side_effect=Chunks.collect) as spy:
            weights = train(model, optimizer, range(3))
        for ours, theirs, first in zip(weights, expected, network().parameters(), strict=True):
            assert (ours - theirs).norm() < 1e-3 * (theirs - first).norm()
        if rule is muon:
            owners = [call.args[-1] for call in spy.call_args_list]
            assert sorted(owners) == sorted(3 * [k % WORLD for k in range(4)])


def fsdp_shares_out_the_factors_of_several_matrices():
    shapes, often = [(7, 7), (6, 6), (4, 2, 2), (5, 5)], {"precondition_frequency": 2}
    rule = so.SOAP(0.05, **often) if WORLD == 2 else so.Shampoo(0.05, matrix_eps=1e-3, **often)
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in shapes]
    whole = [start.clone() for start in starts]
    shards = [distribute_tensor(start.clone(), MESH, [Shard(0)]) for start in starts]
    reference = symopt.torch.Optimizer(whole, rule, device="numpy")
    optimizer = symopt.torch.Optimizer(shards, rule, device="host" if WORLD == 2 else "numpy")
    with mock.patch.object(Chunks, "collect", autospec=True, side_effect=Chunks.collect) as spy:
        for _ in range(4):
            for weight, shard in zip(whole, shards, strict=True):
                weight.grad = torch.randn_like(weight)
                shard.grad = distribute_tensor(weight.grad, MESH, [Shard(0)])
            reference.step()
            optimizer.step()
    for shard, weight, start in zip(shards, whole, starts, strict=True):
        assert (shard.full_tensor() - weight).norm() < 1e-3 * (weight - start).norm()
    owners = {call.args[-2:] for call in spy.call_args_list}
    assert owners == {(shape, k % WORLD) for k, shape in enumerate(shapes)}
    identical_on_all_ranks([optimizer.state[shard]["left"] for shard in shards])


def fsdp_gives_adafactor_and_prodigy_the_result_of_one_process():
    for make in (
        lambda params: symopt.torch.Optimizer(params, so.Prodigy(d0=0.02), device="numpy"),
        lambda params: symopt.torch.Adafactor(params, 0.1),
    ):
        model = sharded(network())
        optimizer = make(model.parameters())
        close(train(model, optimizer, range(3)), alone(make))
    entry = optimizer.state[model[0].weight]
    assert (entry["row_var"].shape, entry["col_var"].shape) == ((5, 1), (1, 4))
    identical_on_all_ranks([entry["col_var"], optimizer.state[model[2].weight]["col_var"]])

    torch.manual_seed(0)
    start, grad = torch.randn(2, 5, 2, 3, 4)
    kernel, expected = distribute_tensor(start.clone(), MESH, [Shard(0)]), start.clone()
    kernel.grad, expected.grad = distribute_tensor(grad, MESH, [Shard(0)]), grad
    symopt.torch.Adafactor([kernel], device="numpy").step()
    torch.optim.Adafactor([expected]).step()
    close([whole(kernel)], [expected], [start])


def an_overflow_on_one_rank_skips_the_step_on_all():
    for kind in ("fsdp", "zero"):
        if kind == "fsdp":
            model = sharded(network())
            outer = inner = symopt.torch.Optimizer(model.parameters(), clipped())
        else:
            model = nn.parallel.DistributedDataParallel(network())
            outer = ZeroRedundancyOptimizer(
                model.parameters(), symopt.torch.Optimizer, rule=clipped(), partitioned=True
            )
            inner = outer.optim

        def spoil(inner=inner):
            if RANK == 1:
                grad = inner.param_groups[0]["params"][0].grad
                getattr(grad, "_local_tensor", grad).view(-1)[0] = torch.inf

        before = train(model, outer, [0])
        identical(train(model, outer, [1], after_backward=spoil), before)
        assert inner.report["skipped"]
        assert all(entry["step"] == 1 for entry in inner.state.values())


def a_replicated_tensor_counts_once():
    placements = ([Shard(0)], [Shard(1)], [Replicate()])
    params = [distribute_tensor(torch.zeros(4, 4), MESH, each) for each in placements]
    params.append(torch.zeros(4, 4))
    for param in params:
        param.grad = torch.ones_like(param)
    rule = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1.0))
    optimizer = symopt.torch.Optimizer(params, rule, device="numpy")
    optimizer.step()
    assert optimizer.report["grad_norm"] == 8
    close([whole(param) for param in params], [torch.full((4, 4), -1 / 8)] * 4, 0)


def a_sharding_that_a_rule_cannot_honour_is_refused():
    columns = distribute_tensor(torch.zeros(4, 6), MESH, [Shard(1)])
    tiles = distribute_tensor(
        torch.zeros(4, 6), init_device_mesh("cpu", (WORLD, 1)), [Shard(0), Shard(1)]
    )
    flattened = torch.zeros(4)
    flattened._fsdp_flattened = True
    for param, rule in (
        (columns, so.RowWiseAdagrad()),
        (columns, so.Adafactor()),
        (tiles, Centred(1.0)),
        (tiles, so.Muon()),
        (flattened, so.Muon()),
        (flattened, so.LAMB()),
    ):
        param.grad = torch.ones_like(param)
        with pytest.raises(so.GraphError, match="shard"):
            symopt.torch.Optimizer([param], rule, device="numpy").step()
        assert not whole(param).any()
    optimizer = symopt.torch.Optimizer([tiles], clipped(), device="numpy")
    optimizer.step()
    assert optimizer.report["grad_norm"] == pytest.approx(24**0.5)


def zero_matches_one_process_and_resumes():
    for cls, options, make in (
        (symopt.torch.AdamW, {"lr": 0.05}, lambda p: torch.optim.AdamW(p, 0.05)),
        (
            symopt.torch.Optimizer,
            {"rule": clipped(), "partitioned": dist.group.WORLD},
            lambda p: symopt.torch.Optimizer(p, clipped()),
        ),
    ):

        def start(model, cls=cls, options=options):
            model = nn.parallel.DistributedDataParallel(model)
            zero = ZeroRedundancyOptimizer(
                model.parameters(), cls, parameters_as_bucket_view=True, **options
            )
            return model, zero

        model, zero = start(network())
        train(model, zero, range(2))
        zero.consolidate_state_dict(0)
        file = io.BytesIO()
        torch.save(zero.state_dict() if RANK == 0 else None, file)
        saved = [file.getvalue()]
        dist.broadcast_object_list(saved)
        resumed, other = start(copy.deepcopy(model.module))
        other.load_state_dict(torch.load(io.BytesIO(saved[0]), weights_only=True))
        weights = train(model, zero, [2])
        close(weights, alone(make))
        close(train(resumed, other, [2]), weights)
        identical_on_all_ranks(weights)


def zero_with_a_rank_that_has_no_parameters():
    weight = torch.zeros(4, requires_grad=True)
    rule = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1.0))
    with pytest.raises(so.SettingError, match="partitioned=True"):
        ZeroRedundancyOptimizer([weight], symopt.torch.Optimizer, rule=rule)
    zero = ZeroRedundancyOptimizer([weight], symopt.torch.Optimizer, rule=rule, partitioned=True)
    weight.grad = torch.ones(4)
    zero.step()
    assert zero.optim.report["grad_norm"] == 2
    close(weight.detach(), torch.full((4,), -0.5), 0)


def checkpoints_resume_exactly_on_any_number_of_ranks():
    def start(state_dtype):
        torch.manual_seed(0)
        layers = nn.Linear(4, 70), nn.Linear(70, 70), nn.Tanh(), nn.Linear(70, 1)
        model = sharded(nn.Sequential(*layers))
        rule = so.chain(so.AdamW(so.Warmup(0.01, 5), state_dtype=state_dtype), so.EMA(0.5))
        return model, symopt.torch.Optimizer(model.parameters(), rule, device="numpy")

    def states(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def resume(state_dtype, folder):
        model, optimizer = start(state_dtype)
        loaded = states(model, optimizer)
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        return model, optimizer

    def contents(model, optimizer):
        entries = states(model, optimizer)["optimizer"]["state"]
        return {name: {k: whole(v).clone() for k, v in e.items()} for name, e in entries.items()}

    for state_dtype in ("float32", "bfloat16", "8bit"):
        model, optimizer = start(state_dtype)
        train(model, optimizer, range(2))
        folder = FOLDER / f"{state_dtype}-{WORLD}"
        dcp.save(states(model, optimizer), checkpoint_id=folder)
        saved, after = contents(model, optimizer), train(model, optimizer, [2])
        identical(train(*resume(state_dtype, folder), [2]), after)
        if RANK == 0:
            torch.save([saved, after], folder / "expected")
        if WORLD == 3:
            saved, after = torch.load(FOLDER / f"{state_dtype}-2" / "expected")
            model, optimizer = resume(state_dtype, FOLDER / f"{state_dtype}-2")
            identical(contents(model, optimizer), saved)
            before = [whole(param).clone() for param in model.parameters()]
            close(train(model, optimizer, [2]), after, before)


def offloaded_state_is_the_memory_that_steps_update():
    """Under CPUOffloadPolicy the shards are on the CPU, and the mesh is on another device."""
    param = distribute_tensor(torch.zeros(6, 2), MESH, [Shard(0)])
    param.grad = torch.ones_like(param)
    for rule, key in ((so.SGD(momentum=0.5), "momentum_buffer"), (so.RowWiseAdagrad(), "sum")):
        optimizer = symopt.torch.Optimizer([param], rule, device="numpy")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(MESH), "device_type", "meta")
            optimizer.step()
            optimizer.step()
        state = optimizer.state_dict()["state"][0][key]
        assert state.device == torch.device("cpu")
        assert (whole(state) == (2 if key == "sum" else 1.5)).all()


def flattened_checkpoints_hold_8bit_state_and_a_schedule():
    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 70), nn.Linear(70, 70), nn.Linear(70, 1))
        rule = so.AdamW(so.Warmup(0.01, 5), state_dtype="8bit")
        return model, symopt.torch.Optimizer(model.parameters(), rule, device="numpy")

    (model, optimizer), (twin, resumed) = start(), start()
    train(model, optimizer, range(2), alone=True)
    folder = FOLDER / f"flat-{WORLD}"
    dcp.save(
        dict(zip("01", get_state_dict(model, optimizer, options=options), strict=True)),
        checkpoint_id=folder,
    )
    loaded = dict(zip("01", get_state_dict(twin, resumed, options=options), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        twin, resumed, model_state_dict=loaded["0"], optim_state_dict=loaded["1"], options=options
    )
    assert resumed.state[twin[1].weight]["exp_avg"].dtype == torch.uint8
    identical(train(twin, resumed, [2], alone=True), train(model, optimizer, [2], alone=True))


def averages_of_shards_are_not_saved_for_weights():
    model, ema = sharded(network()), so.EMA(0.5)
    rule = so.chain(so.SGD(0.1), ema)
    optimizer = symopt.torch.Optimizer(model.parameters(), rule, device="numpy")
    train(model, optimizer, range(2))
    with ema.apply(optimizer), pytest.raises(so.StructureError, match="before `apply`"):
        optimizer.state_dict()


SCENARIOS = [
    ddp_matches_torch,
    ddp_replicas_round_alike,
    fsdp_matches_torch_with_one_message_a_stage,
    fsdp_reduces_across_shards,
    fsdp_gives_matrix_rules_whole_matrices,
    fsdp_shares_out_the_factors_of_several_matrices,
    fsdp_gives_adafactor_and_prodigy_the_result_of_one_process,
    an_overflow_on_one_rank_skips_the_step_on_all,
    a_replicated_tensor_counts_once,
    a_sharding_that_a_rule_cannot_honour_is_refused,
    zero_matches_one_process_and_resumes,
    zero_with_a_rank_that_has_no_parameters,
    checkpoints_resume_exactly_on_any_number_of_ranks,
]
if WORLD == 2:
    SCENARIOS += [
        offloaded_state_is_the_memory_that_steps_update,
        flattened_checkpoints_hold_8bit_state_and_a_schedule,
        averages_of_shards_are_not_saved_for_weights,
    ]

torch.set_num_threads(1)
dist.init_process_group(
    "gloo",
    init_method=(FOLDER / f"meeting-{WORLD}").as_uri(),
    rank=RANK,
    world_size=WORLD,
    timeout=datetime.timedelta(seconds=120),
)
MESH = init_device_mesh("cpu", (WORLD,))
for scenario in SCENARIOS:
    scenario()
    print("passed", scenario.__name__, flush=True)
a_replicated_tensor_counts_once()  # a step's message is the last thing before an ordinary exit
