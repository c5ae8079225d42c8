"""Clipping and AdamW as one step on a model that FSDP2 shards, with a distributed checkpoint.

torchrun --nproc-per-node 2 examples/fsdp_torchrun.py --checkpoint saved
torchrun --nproc-per-node 3 examples/fsdp_torchrun.py --checkpoint saved   # carries on
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import symopt as so
import symopt.torch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and save to")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    teacher = torch.randn(32, 1) / 4
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
    rule = so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(1.0), so.AdamW(3e-3))
    optimizer = symopt.torch.Optimizer(model.parameters(), rule)

    def snapshot(step):
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": state, "step": step}

    first = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        saved = snapshot(first)
        dcp.load(saved, checkpoint_id=arguments.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    for step in range(first, first + arguments.steps):
        batch = torch.randn(64, 32, generator=torch.Generator().manual_seed(step * ranks + rank))
        loss = nn.functional.mse_loss(model(batch), torch.sin(batch @ teacher))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            norm = optimizer.report["grad_norm"]
            print(f"step {step:4}  loss {loss.item():.4f}  norm over all ranks {norm:.4f}")

    if arguments.checkpoint:
        dcp.save(snapshot(first + arguments.steps), checkpoint_id=arguments.checkpoint)
    dist.barrier()  # gloo aborts if Python exits while its threads still hold a message
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
