"""Where the time of a real step goes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symopt.codegen.cost import Cost
from symopt.errors import InputError
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array
from symopt.runtime.backend import Device, Runner
from symopt.runtime.bandwidth import measure_bandwidth
from symopt.runtime.feeds import checked_feed, on_host
from symopt.runtime.process import interrupt_deferred


class Timing(NamedTuple):
    seconds: float  # the median over the steps
    bytes_moved: int
    launches: int
    share: float  # of the measured bandwidth; above 1 when the data stays in a cache


@dataclass(frozen=True, repr=False)
class Profile:
    device: str
    bandwidth: float  # bytes in a second
    kernels: dict[str, Timing]
    step: Timing  # all of `execute`, with the host's work and any copies

    def __repr__(self) -> str:
        lines = [
            f"{self.device}: measured bandwidth {self.bandwidth / 1e9:.1f} GB/s",
            f"{'kernel':<14}{'launches':>9}{'ms':>11}{'GB/s':>9}{'share':>8}",
        ]
        for name, each in (*self.kernels.items(), ("whole step", self.step)):
            rate = each.share * self.bandwidth / 1e9
            lines.append(
                f"{name:<14}{each.launches:>9}{each.seconds * 1e3:>11.3f}{rate:>9.1f}"
                f"{each.share:>8.0%}"
            )
        return "\n".join(lines)


def profile(
    device: Device,
    runner: Runner,
    run: Callable[[list[Any]], object],
    values: list[Any],
    steps: int,
) -> Profile:
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps must be a whole number from 1, not {steps!r}.")
    program, step = runner.program, runner.program.step
    batch = step.batch_size(values)
    rows = {
        node.name: _different_rows(checked_feed(node, value, batch))
        for node, value in zip(step.inputs, values, strict=True)
        if node.tensor.duplicates or node in step.index_limits
    }
    bandwidth = device.bandwidth = device.bandwidth or measure_bandwidth(device)
    wholes, parts = [], []
    for _ in range(steps):
        with interrupt_deferred(), runner.timed() as launches:
            start = time.perf_counter()
            run(values)
            device.wait()
            wholes.append(time.perf_counter() - start)
        parts.append(launches)

    def timing(cost: Cost, seconds: list[float], launches: int) -> Timing:
        median = float(np.median(seconds))
        share = cost.bytes_moved / median / bandwidth if median else 0.0
        return Timing(median, cost.bytes_moved, launches, share)

    kernels = {
        name: timing(cost, [sum(each[name]) for each in parts], len(parts[-1][name]))
        for name, cost in program.kernel_costs(rows, batch).items()
    }
    whole = timing(program.cost_for(rows, batch), wholes, sum(map(len, parts[-1].values())))
    return Profile(device.name, bandwidth, kernels, whole)


def _different_rows(fed: Any) -> int:
    indices = fed.indices if isinstance(fed, SparseRows) else fed
    return 0 if indices is None else len(np.unique(on_host(indices)))


def resident(device: Device, array: Array) -> Any:
    """`array` where the device's kernels read it without a copy, so that a timing holds none."""
    return device.resident(array)
