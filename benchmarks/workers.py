"""Rows with several workers: threads that average gradients, and ranks under FSDP2."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import symopt as so
from benchmarks.fronts import torch_optimizer
from benchmarks.limit import limit_step
from benchmarks.models import MODELS
from benchmarks.peers import FUSED, torch_step
from benchmarks.recipes import RECIPES
from benchmarks.row import LIMIT, SYMOPT, Outcome, Row, Setup, Target
from benchmarks.tensors import Tensors
from benchmarks.timing import Step, race, seconds

_WORKERS, _RANKS = 4, 2
_STOP = -1


def averaging_row(shapes: str, *targets: Target) -> Row:
    def measure(setup: Setup) -> Outcome:
        tensors = Tensors(shapes, setup)
        contenders = {
            SYMOPT: partial(_averaged_step, tensors),
            FUSED: partial(_summed_step, tensors),
            LIMIT: partial(limit_step, ((4 * _WORKERS, 12),), tensors.elements, setup),
        }
        return race(contenders, setup)

    return Row(f"average of {_WORKERS} threads + AdamW, {shapes}", measure, targets)


def _averaged_step(tensors: Tensors) -> Step:
    setup = tensors.setup
    reducer = so.LocalAllReduce(
        so.AdamW(), tensors.weights(), _WORKERS, device=setup.device, threads=setup.threads
    )
    grads = [tensors.weights() for _ in range(_WORKERS)]
    pool = ThreadPoolExecutor(_WORKERS)
    return lambda: list(pool.map(reducer.step, range(_WORKERS), grads))


def _summed_step(tensors: Tensors) -> Step:
    update = torch_step(FUSED, RECIPES["AdamW"], tensors.params)
    total = [param.grad for param in tensors.params if param.grad is not None]
    others = [[grad.clone() for grad in total] for _ in range(_WORKERS - 1)]

    def step() -> None:
        for grads in others:
            torch._foreach_add_(total, grads)
        update()

    return step


def sharded_row(model: str, *targets: Target) -> Row:
    def measure(setup: Setup) -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            run = partial(_run_rank, "MLP 235k" if setup.quick else model, setup, Path(folder))
            context = multiprocessing.get_context("forkserver")
            context.Process(target=run, args=(1,), daemon=True).start()
            return run(0)

    return Row(f"clip + AdamW, {model}, FSDP2 on {_RANKS} ranks", measure, targets)


def _run_rank(name: str, setup: Setup, folder: Path, rank: int) -> Outcome:
    """Rank 0 holds the race, and tells the other whose step comes next."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    threads = max(1, setup.threads // _RANKS)
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(_RANKS)}  # as torchrun does
    os.environ |= {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(threads)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), _RANKS, rank)
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    fully_shard(model, mesh=init_device_mesh("cpu", (_RANKS,)))
    model(batch).square().mean().backward()
    recipe, params = RECIPES["clip + AdamW"], list[torch.Tensor](model.parameters())
    steps = [torch_optimizer(recipe, params).step, torch_step(FUSED, recipe, params)]

    def agreed(number: int) -> int:
        message = torch.tensor(number)
        dist.all_reduce(message)  # which also starts the ranks together
        return int(message)

    def timed(number: int) -> Step:
        return lambda: {"step": seconds(steps[agreed(number)])}

    outcome = Outcome()
    if rank == 0:
        outcome = race({SYMOPT: partial(timed, 0), FUSED: partial(timed, 1)}, setup)
        agreed(_STOP)
    else:
        while (number := agreed(0)) != _STOP:
            steps[number]()
    dist.destroy_process_group()
    return outcome
