"""Programs that start AdamW in a new process, and print the seconds and memory that it takes.

The arguments are a program's name, the number of tensors and their size. `graph` imports no peer.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import symopt as so


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _peak_bytes() -> int:
    # getrusage would report the peak of the parent that this process was forked from.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak) * 1024


def from_empty_graph(count: int, size: int) -> dict[str, float]:
    grads = [np.full(size, 0.5, np.float32) for _ in range(count)]

    def first_step() -> None:
        graph = so.Graph()
        weights = [graph.zeros(size) for _ in grads]
        inputs = [graph.input(size) for _ in grads]
        updates = so.AdamW().make_multiple(weights, inputs, graph)
        so.Runtime(graph).compile(updates).execute(dict(zip(inputs, grads, strict=True)))

    return {"seconds": _seconds(first_step), "bytes": _peak_bytes()}


def _under_torch(contender: str, count: int, size: int) -> tuple[Any, list[Any]]:
    """The contender's class, and parameters with gradients. What torch imports late is imported."""
    import torch

    import symopt.torch

    params = [torch.zeros(size, requires_grad=True) for _ in range(count)]
    for param in params:
        param.grad = torch.full_like(param, 0.5)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    return (torch.optim if contender == "torch" else symopt.torch).AdamW, params


def one_optimizer(contender: str, count: int, size: int) -> dict[str, float]:
    """The state is loaded into a second optimizer, as when training resumes."""
    adamw, params = _under_torch(contender, count, size)
    before, made = _peak_bytes(), []
    first = _seconds(lambda: (made.append(adamw(params)), made[0].step()))
    grown, saved, resumed = _peak_bytes() - before, made[0].state_dict(), adamw(params)
    load = _seconds(lambda: resumed.load_state_dict(saved))
    return {"seconds": first, "load": load, "bytes": grown}


def one_for_each(contender: str, count: int, size: int) -> dict[str, float]:
    adamw, params = _under_torch(contender, count, size)
    optimizers = [adamw([param]) for param in params]
    return {"seconds": _seconds(lambda: [each.step() for each in optimizers])}


if __name__ == "__main__":
    program, *words = sys.argv[1:]
    run: Any = {"graph": from_empty_graph, "one": one_optimizer, "each": one_for_each}[program]
    print(json.dumps(run(*(int(word) if word.isdigit() else word for word in words))))
