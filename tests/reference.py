"""Compares a device with the NumPy evaluator."""

from unittest import mock

import numpy as np

import symopt as so
import symopt.graph.evaluate as evaluate
from symopt.graph.indexing import index_limits
from symopt.graph.lengths import shape_at
from symopt.graph.operations import OPERATIONS
from tests.closeness import assert_within, outside, spacing

RELATIVE_ERROR = 32  # of a change, in last bits: 4e-6 in float32
MOST_REPEATS = 32
CORRECTLY_ROUNDED = {"add", "sub", "mul"}
SUMS = {"total", "reduce", "row_reduce", "product", "scatter"}
EXACT = {"neg", "abs", "sign", "floor", "ceil", "mod", "maximum", "minimum", "where"}
EXACT |= {op for op, operation in OPERATIONS.items() if operation.kind in ("test", "logic")}


def random_feeds(graph, rng, batch=5):
    feeds, limits = {}, index_limits(list(graph.nodes.values()))
    for node in graph.inputs.values():
        shape = shape_at(node.shape, batch)
        if node in limits:
            feeds[node] = rng.integers(0, limits[node][0], shape)
            continue
        if node.tensor.duplicates:
            indices = rng.integers(0, max(shape[0], 1), (shape[0] * 2 + 2) // 3)
            shape = indices.shape + shape[1:]
        values = rng.standard_normal(shape)
        values = values > 0 if node.dtype == bool else values.astype(node.tensor.storage)
        feeds[node] = (
            so.SparseRows(indices, values) if node.tensor.duplicates else np.asarray(values)
        )
    return feeds


def assert_matches_evaluator(
    graph, updates, outputs=(), *, feeds=None, steps=2, close=None, **backend
):
    """Returns the executable that was checked. `close` replaces the usual comparison."""
    rng = np.random.default_rng(0)
    feeds = feeds or [random_feeds(graph, rng) for _ in range(steps)]
    return assert_steps_match(so.Runtime(graph, **backend), updates, outputs, feeds, close)


def assert_steps_match(runtime, updates, outputs, feeds, close=None):
    """The evaluator starts each step from the device's values, so that errors do not add up."""
    reference = so.Runtime(runtime.graph, "numpy")
    step, evaluated = runtime.compile(updates, outputs), reference.compile(updates, outputs)
    for number, fed in enumerate(feeds):
        expected = ExpectedStep(evaluated, fed)
        actual = results_of(runtime, runtime.graph, step.execute(fed))
        if close is None:
            expected.assert_matches(actual, f"step {number}, ")
        else:
            for name, value in actual.items():
                close(value, expected.results[name], name)
        for variable in runtime.graph.variables.values():
            reference.store.write(variable, runtime.store.read(variable))
    return step


def results_of(holder, graph, outputs=()):
    """Every variable of a runtime or a stepper, and the outputs of its step, by name."""
    results = {name: holder.read(name) for name in graph.variables}
    return results | {f"output {position}": value for position, value in enumerate(outputs)}


class ExpectedStep:
    """One step of the evaluator, and how far a correct device may be from it.

    Each element may be off by a small share of its own change, and by one rounding. More is
    allowed only to an element that is shown to need it: one that moves as far when the evaluator
    repeats the step with an error of a few last bits in every operation. That happens where terms
    cancel, and where a value lies on the border between two narrow codes.
    """

    def __init__(self, executable, fed):
        self._executable, self._fed, self._runtime = executable, fed, executable.runtime
        self._variables = self._runtime.graph.variables
        self._stored = {node: self._runtime.store.read(node) for node in self._variables.values()}
        self._before = results_of(self._runtime, self._runtime.graph)
        self.results = self._run()

    def assert_matches(self, actual, what="", same_noise=True):
        """With other rounding noise, any narrow value may have the neighbouring code."""
        pending = {}
        for name, expected in self.results.items():
            assert (actual[name] is None) == (expected is None), what + name
            if expected is None:
                continue
            value = actual[name]
            assert (value.dtype, value.shape) == (expected.dtype, expected.shape), what + name
            if expected.dtype.kind in "bi":
                np.testing.assert_array_equal(value, expected, what + name)
            elif value.tobytes() != expected.tobytes():
                pair = value.astype(np.float64), expected.astype(np.float64)
                pending[name] = (*pair, self._allowed(name, pair[1], same_noise))
        rng = np.random.default_rng(0)
        for _ in range(MOST_REPEATS):
            pending = {name: each for name, each in pending.items() if outside(*each).any()}
            if not pending:
                return
            with _rounding_errors(rng), np.errstate(invalid="ignore"):
                shaken = self._run()
                for name, (value, expected, allowed) in pending.items():
                    pending[name] = value, expected, np.fmax(allowed, abs(shaken[name] - expected))
        for name, each in pending.items():
            assert_within(*each, what + name)

    def _run(self):
        for variable, stored in self._stored.items():
            self._runtime.store.write(variable, stored)
        return results_of(self._runtime, self._runtime.graph, self._executable.execute(self._fed))

    def _allowed(self, name, expected, same_noise):
        variable, wide = self._variables.get(name), self.results[name].dtype == np.float64
        is_weight = variable is not None and variable.tensor.role in ("weight", "master")
        with np.errstate(invalid="ignore"):
            change = abs(expected - self._before[name] if is_weight else expected)
        dtype = np.dtype("float64" if wide else "float32")
        allowed = RELATIVE_ERROR * np.finfo(dtype).eps * change + spacing(expected, dtype)
        if variable is not None and not same_noise:
            storage = variable.tensor.storage
            allowed += 0.3 * abs(expected) if storage == np.uint8 else spacing(expected, storage)
        return np.maximum(allowed, np.finfo(dtype).tiny)  # devices may flush subnormals


def _rounding_errors(rng):
    """Makes the evaluator err at random in each operation that rounds."""
    compute = evaluate._compute

    def shaken(value, last_bits):
        value = np.asarray(value)
        if value.dtype not in (np.float32, np.float64):
            return value
        error = last_bits * np.finfo(value.dtype).eps * rng.standard_normal(value.shape)
        return (value * (1 + error)).astype(value.dtype)

    def compute_roughly(node, args, *others):
        if node.op not in SUMS and (node.op not in OPERATIONS or node.op in EXACT):
            return compute(node, args, *others)
        if node.op in CORRECTLY_ROUNDED:
            return shaken(compute(node, args, *others), 1)
        last_bits = 12 if node.op in SUMS else 3
        return shaken(compute(node, [shaken(arg, last_bits) for arg in args], *others), last_bits)

    return mock.patch.object(evaluate, "_compute", compute_roughly)


def state_of(runtime):
    """Every variable, bit for bit."""
    return {name: runtime.read(name).tobytes() for name in runtime.graph.variables}
