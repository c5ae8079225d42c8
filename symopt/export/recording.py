"""check.bin: a few steps of the NumPy evaluator, in the order that example.c reads them.

Inputs are short patterns that repeat, and results are samples, so a large model's file is small.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from symopt.errors import ExportError
from symopt.export.layout import Entry, Layout, initial
from symopt.graph.coding import NARROW, decode
from symopt.graph.evaluate import evaluate
from symopt.graph.lengths import length_at, shape_at
from symopt.graph.node import BOOL, FLOAT32, FLOAT64, INT64
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array

MOST_CHECKED_BYTES = 2 << 30  # of variables; the evaluator needs about three times that
_PERIOD = 1021  # a prime, so that no two nearby rows are alike
_SAMPLES = 1024
_NOISE_MARGIN = 16
_MOST_ROWS = 256
_BATCH_SIZES = (5, 19, 2)
_SAMPLE = np.dtype([("index", "<u8"), ("expected", "<f8"), ("tolerance", "<f8")])


def refuse_too_large(layout: Layout) -> None:
    size = sum(entry.bytes for entry in layout.variables)
    if size > MOST_CHECKED_BYTES:
        raise ExportError(
            f"The variables take {size:,} bytes, and the evaluator checks at most "
            f"{MOST_CHECKED_BYTES:,}. Export with check_steps=0 (--check-steps 0)."
        )


def recording(layout: Layout, steps: int) -> Iterator[bytes]:
    yield _numbers(steps)
    if not steps:
        return
    step, rng = layout.program.step, np.random.default_rng(0)
    state = {node: initial(node) for node in step.variables}
    # A gradient that cancels to zero, as a shift before a softmax does, is all rounding error.
    # A twin whose numbers differ in their last bits shows how much of a result is that.
    has_products = any(node.op == "product" for node in step.nodes)
    twin = {node: _nudged(value, rng) for node, value in state.items() if has_products}
    narrow = any(entry.dtype in NARROW for entry in layout.variables)
    wide = all(entry.node.precision == FLOAT64 for entry in layout.variables + layout.inputs)
    judge = _Judge(rng, narrow, wide)
    for number in range(steps):
        batch = _BATCH_SIZES[number % len(_BATCH_SIZES)] if step.batch_axes else 0
        yield _numbers(batch)
        feeds = {}
        for entry in layout.inputs:
            feeds[entry.node], record = _feed(entry, batch, rng)
            yield record
        updated, outputs = evaluate(step, state.__getitem__, feeds)
        state |= updated
        twin_outputs = outputs
        if twin:
            nudged = {node: _nudged(value, rng) for node, value in feeds.items()}
            updated, twin_outputs = evaluate(step, twin.__getitem__, nudged)
            twin |= updated
        for output, twin_output in zip(outputs, twin_outputs, strict=True):
            assert output is not None and twin_output is not None
            yield judge.samples(output, np.zeros_like(output), twin_output)
    for node in (entry.node for entry in layout.variables):
        final = decode(node, state.pop(node))
        other = decode(node, twin.pop(node)) if node in twin else final
        yield judge.samples(final, decode(node, initial(node)), other)


def _nudged(value: Any, rng: np.random.Generator) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype not in (FLOAT32, FLOAT64):
        return value
    ulps = rng.integers(-2, 3, value.shape, np.int8)
    return np.asarray(value + value * ulps * np.finfo(value.dtype).eps, value.dtype)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def _feed(entry: Entry, batch: int, rng: np.random.Generator) -> tuple[Any, bytes]:
    shape, sparse = shape_at(entry.node.shape, batch), entry.node.tensor.duplicates is not None
    if sparse:
        shape = (min(-(-shape[0] * 2 // 3), _MOST_ROWS), *shape[1:])
    period = min(math.prod(shape), _PERIOD)
    if entry.dtype == INT64:
        pattern = rng.integers(entry.limit[0] if entry.limit else 2, size=period)
    else:
        normal = rng.standard_normal(period)
        pattern = np.asarray(normal > 0 if entry.dtype == BOOL else normal).astype(entry.dtype)
    values = np.resize(pattern, shape)
    record = _numbers(values.nbytes, pattern.nbytes) + pattern.tobytes()
    if not sparse:
        return values, record
    indices = rng.integers(max(length_at(entry.node.shape[0], batch), 1), size=len(values))
    indices[-1:] = indices[:1]  # one row is always repeated
    return SparseRows(indices, values), record + _numbers(len(indices)) + indices.tobytes()


class _Judge:
    """Tolerances follow how far the steps moved a tensor, so that a wrong update cannot hide."""

    def __init__(self, rng: np.random.Generator, narrow: bool, wide: bool) -> None:
        self._rng = rng
        self._of_value, self._of_change = (1e-14, 1e-11) if wide else (1e-6, 1e-4)
        # A sum in another order can flip a sign or, far more often, a narrow value's rounding.
        self._one_miss_in = 50 if narrow else 1000

    def samples(self, final: Array, first: Array, twin: Array) -> bytes:
        final, first = final.reshape(-1), first.reshape(-1)
        indices = np.arange(min(final.size, _SAMPLES))
        if final.size > _SAMPLES:
            changed = np.flatnonzero(final != first)
            some = self._rng.choice(changed, min(changed.size, _SAMPLES // 2), replace=False)
            others = self._rng.integers(final.size, size=_SAMPLES - some.size - 2)
            indices = np.concatenate([[0, final.size - 1], some, others])
        samples = np.zeros(len(indices), _SAMPLE)
        samples["index"], samples["expected"] = indices, final[indices]
        if final.dtype.kind == "f":
            with np.errstate(all="ignore"):
                size, change, noise = (
                    np.nan_to_num(np.abs(samples["expected"] - each), posinf=0)
                    for each in (0, first[indices], twin.reshape(-1)[indices])
                )
            floor = np.finfo(final.dtype).tiny + (
                _NOISE_MARGIN * np.median(noise) if noise.size else 0
            )
            largest = change.max(initial=0)
            samples["tolerance"] = self._of_value * size + self._of_change * largest + floor
        return _numbers(len(samples), len(samples) // self._one_miss_in) + samples.tobytes()
