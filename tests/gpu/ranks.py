"""What each rank runs for test_ranks.py: FSDP2 and DDP beside one process with torch's AdamW."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import symopt as so
import symopt.torch
from tests.closeness import assert_same_change
from tests.gpu.streams import never_waiting

RANK, MEETING, KIND = int(sys.argv[1]), sys.argv[2], sys.argv[3]
PLACE = torch.device("cpu") if KIND == "cpu" else torch.device(KIND, RANK)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))  # uneven and empty shards


def backward(model, step, rows, place):
    data = torch.randn(6, 5, generator=torch.Generator().manual_seed(step))[rows].to(place)
    model.zero_grad()
    (model(data[:, :4]) - data[:, 4:]).square().mean().backward()


def optimizer_of(model):
    rule = so.chain(so.ClipByGlobalNorm(0.1), so.AdamW(0.05, eps=0.01))
    return symopt.torch.Optimizer(model.parameters(), rule, device="triton")


if KIND != "cpu":
    torch.accelerator.set_device_index(RANK)
dist.init_process_group(
    dist.get_default_backend_for_device(PLACE), MEETING, rank=RANK, world_size=2
)
alone = network()
reference = torch.optim.AdamW(alone.parameters(), 0.05, eps=0.01)
for step in range(3):
    backward(alone, step, slice(None), "cpu")
    norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    reference.step()

mesh, own = init_device_mesh(KIND, (2,)), slice(3 * RANK, 3 * RANK + 3)
for wrap in (lambda model: fully_shard(model, mesh=mesh), nn.parallel.DistributedDataParallel):
    model = wrap(network().to(PLACE))
    optimizer = optimizer_of(model)
    backward(model, 0, own, PLACE)
    optimizer.step()
    backward(model, 1, own, PLACE)
    with never_waiting(PLACE):
        optimizer.step()
    weights, state = get_state_dict(model, optimizer)
    optimizer = optimizer_of(model)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    backward(model, 2, own, PLACE)
    optimizer.step()
    whole = [getattr(p, "full_tensor", p.detach)().cpu() for p in model.parameters()]
    assert_same_change(whole, list(alone.parameters()), list(network().parameters()), steps=3)
    assert_same_change(optimizer.report["grad_norm"], norm, tolerance=1e-5)
dist.destroy_process_group()
