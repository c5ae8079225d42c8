"""The memory limit: moving the bytes of a step, with no arithmetic."""

import math

import torch

from benchmarks.peers import synchronized
from benchmarks.recipes import Passes
from benchmarks.row import Setup
from benchmarks.tensors import torch_device
from benchmarks.timing import Step
from symopt.runtime.bandwidth import Traffic
from symopt.runtime.devices import open_device

# Far beyond any cache, so a longer run would only take proportionally longer.
_MOST_ELEMENTS = 1 << 27


def limit_step(passes: Passes, elements: int, setup: Setup, least_elements: int = 1) -> Step:
    """`least_elements` keeps the streams out of the cache, for steps that miss it."""
    if setup.on_gpu:
        return _copy_step(elements * sum(read + 2 * updated for read, updated in passes), setup)
    device = open_device(setup.device, setup.threads, None)
    moved = min(max(elements, least_elements), _MOST_ELEMENTS)
    parts = []
    for read, updated in passes:
        halves = round(read / 2), round(updated / 2)
        common = math.gcd(*halves)
        traffic = Traffic(device, -(-moved * common // 2), *(n // common for n in halves))
        parts.append((traffic, elements * (read + 2 * updated) / traffic.bytes))
    return lambda: {"step": sum(traffic.run() * share for traffic, share in parts)}


def _copy_step(traffic: float, setup: Setup) -> Step:
    source = torch.ones(math.ceil(traffic / 8), device=torch_device(setup))
    target = torch.empty_like(source)
    return synchronized(lambda: target.copy_(source), source)
