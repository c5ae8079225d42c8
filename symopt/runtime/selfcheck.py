"""A small step of each kind against the evaluator, for devices that no test has met."""

from contextlib import suppress

import numpy as np

from symopt.errors import DeviceError
from symopt.graph import functions, reductions
from symopt.graph.coding import BFLOAT16
from symopt.graph.evaluate import evaluate
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.sparse import SparseRows
from symopt.graph.step import Step, select_step
from symopt.graph.tensor import Array
from symopt.runtime.backend import Device
from symopt.runtime.overlap import Spans
from symopt.runtime.process import cache_folder
from symopt.runtime.store import Store

_TOLERANCE = 1e-4  # of the largest change in a tensor

_passed: set[str] = set()


def require_self_check(device: Device, fingerprint: str) -> None:
    """A pass is remembered under the fingerprint of the device and its driver."""
    record = cache_folder() / f"{fingerprint}.checked"
    with suppress(OSError):
        if fingerprint in _passed or record.exists():
            return
    if fault := self_check(device):
        raise DeviceError(
            f"{device.name} fails symopt's self-check: {fault}. Update its driver, or use "
            "device='host' or 'cpu'."
        )
    _passed.add(fingerprint)
    with suppress(OSError):
        record.touch()


def self_check(device: Device) -> str | None:
    """What the device gets wrong, if anything."""
    step, feeds = _example()
    store = Store(step.graph, device.memory)
    store.ensure(step.variables)
    before = {node: store.read(node) for node in step.variables}
    expected, _ = evaluate(step, before.__getitem__, feeds)
    runner = device.build(step, store)
    runner.relocate()
    others = dict(enumerate(map(feeds.get, step.inputs)))
    runner.check_and_run(bytes(8 * len(feeds)), others, lambda _, value: value, Spans({}))
    for node, right in expected.items():
        start, wanted, got = (a.astype(float) for a in (before[node], right, store.read(node)))
        error = np.abs(got - wanted).max() / np.abs(wanted - start).max()
        if not error <= _TOLERANCE:
            return f"{node.name} differs from the NumPy evaluator by {error:.1e} of its change"
    return None


def _example() -> tuple[Step, dict[Node, Array | SparseRows]]:
    graph, rng = Graph(), np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, np.float32)

    dense = graph.variable(normal(20_011), name="a step scaled by a norm")
    table = graph.variable(normal(50, 19), name="a step on sparse rows")
    matrix = graph.variable(normal(37, 70), name="a matrix product")
    even = graph.variable(normal(68, 72), name="a matrix product in whole vectors")
    narrow = graph.zeros(35, BFLOAT16, name="a step in bfloat16")
    grad, rows = graph.input(dense.shape), graph.sparse_input(table.shape)
    left, right, whole = graph.input((37, 9)), graph.input((9, 70)), graph.input(35)
    tall, wide = graph.input((68, 40)), graph.input((40, 72))
    norm = functions.sqrt(reductions.mean(grad * grad))
    updates = [
        graph.update(dense, dense - grad / (functions.sqrt(grad * grad + 1) * norm)),
        graph.update(table, table - rows / (reductions.row_mean(rows * rows) + 1)),
        graph.update(matrix, matrix - left @ right),
        graph.update(even, even - tall @ wide),
        graph.update(narrow, narrow - whole),
    ]
    feeds: dict[Node, Array | SparseRows] = {
        node: normal(*node.shape) for node in (grad, left, right, tall, wide)
    }
    feeds[rows] = SparseRows(rng.integers(50, size=40), normal(40, 19))
    feeds[whole] = np.arange(35, dtype=np.float32)  # which bfloat16 holds exactly
    return select_step(graph, updates), feeds
