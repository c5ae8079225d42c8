"""Does narrow storage train as well as float32? Run `python -m benchmarks.quality`.

Each run is saved as it ends, and runs that are already saved are not repeated. It then
writes the table and the figure of docs/precision.md.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import torch

import symopt as so
from benchmarks import quality_report, quality_tasks
from benchmarks.quality_tasks import Task

Step = Callable[[float], None]  # takes the rate

RESULTS = Path(__file__).parent / "results" / "quality.json"
POINTS = 20  # of each training curve

STATE_MODES = ("float32", "8bit", "bfloat16", "bitsandbytes")
WEIGHT_MODES = ("stochastic", "kahan", "master", "nearest")
TASKS: dict[str, tuple[Callable[[int], Task], tuple[str, ...]]] = {
    "six_decades": (quality_tasks.six_decades, STATE_MODES),
    "from_scratch": (quality_tasks.from_scratch, STATE_MODES + WEIGHT_MODES),
    "distilgpt2": (quality_tasks.distilgpt2, STATE_MODES + WEIGHT_MODES),
}


def train(task: Task, mode: str, seed: int) -> dict[str, Any]:
    if mode in WEIGHT_MODES:
        task.model.bfloat16()
    params = [param for param in task.model.parameters() if param.requires_grad]
    step = _optimizer(params, mode, seed)
    losses = []
    for number in range(task.steps):
        task.model.zero_grad()
        loss = task.training_loss()
        torch.autograd.backward(loss)
        step(task.lr * min((number + 1) / 10, 1 - number / task.steps))
        losses.append(loss.item())
    with torch.no_grad():
        final = task.final_loss().item()
    span = task.steps // POINTS
    curve = [statistics.fmean(losses[k : k + span]) for k in range(0, task.steps, span)]
    return {"final": float(f"{final:.6g}"), "curve": [float(f"{x:.5g}") for x in curve]}


def _optimizer(params: list[torch.nn.Parameter], mode: str, seed: int) -> Step:
    if mode == "float32":
        return _peer(torch.optim.AdamW(params, fused=True))
    if mode == "bitsandbytes":
        import bitsandbytes

        return _peer(bitsandbytes.optim.AdamW8bit(params))
    option = "rounding" if mode in WEIGHT_MODES else "state_dtype"
    return _symopt(params, so.AdamW(seed=seed, **{option: mode}))


def _peer(optimizer: torch.optim.Optimizer) -> Step:
    def step(lr: float) -> None:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()

    return step


def _symopt(params: list[torch.nn.Parameter], optimizer: so.Optimizer) -> Step:
    graph = so.Graph()
    arrays = [_as_numpy(param) for param in params]
    weights = [graph.zeros(array.shape, array.dtype) for array in arrays]
    grads = [graph.input(array.shape, array.dtype) for array in arrays]
    updates = optimizer.make_multiple(weights, grads, graph)
    runtime = so.Runtime(graph, "cpu", threads=torch.get_num_threads())
    for weight, array in zip(weights, arrays, strict=True):
        runtime.attach(weight, array)
    executable = runtime.compile(updates)

    def step(lr: float) -> None:
        optimizer.lr = lr
        executable.execute({g: _as_numpy(p.grad) for g, p in zip(grads, params, strict=True)})

    return step


def _as_numpy(tensor: Any) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="*", choices=STATE_MODES + WEIGHT_MODES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--again", action="store_true", help="repeat runs that are saved")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for name in options.tasks:
        make_task, modes = TASKS[name]
        for mode in (mode for mode in options.modes or modes if mode in modes):
            for seed in quality_report.SEEDS:
                key = f"{name}/{mode}/{seed}"
                if options.again or key not in results:
                    results[key] = train(make_task(seed), mode, seed)
                    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in results.items())
                    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
                print(key, results[key]["final"], flush=True)
    quality_report.write(results)


if __name__ == "__main__":
    main()
