"""Where everything is for a host that has no graph: numbered regions, arenas and values."""

import dataclasses
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symopt.codegen.arenas import packed
from symopt.codegen.passes.scratch import READBACKS, Region
from symopt.codegen.plan import LaunchPlan
from symopt.codegen.printers.text import exported_names
from symopt.codegen.program import LoweredStep
from symopt.export.hypers import hyperparameters
from symopt.graph.coding import encode, is_blocked, stored_bytes, stored_shape
from symopt.graph.evaluate import needed_inputs
from symopt.graph.graph import graph_of
from symopt.graph.lengths import is_batched, monomial
from symopt.graph.limits import MOST_ELEMENTS
from symopt.graph.node import FLOAT64, INT64, DType, Node, Tier, constant_value
from symopt.graph.tensor import Array

FORMAT = 1
_LARGEST_ARENA = 256 << 20  # any device with 1 GiB of memory must allow this in one buffer


@dataclass(frozen=True)
class Entry:
    """A variable, an input or an output. It is in a `region`, or on the host as a `value`."""

    name: str
    node: Node
    dtype: DType
    bytes: int  # of one row for a sparse input; may be `Batched`
    region: int | None = None
    value: int | None = None  # for an input: whether it was fed
    keys: int | None = None
    limit: tuple[int, str] | None = None  # of its indices, and what that counts
    needs: tuple[int, ...] = ()  # the inputs without which an output has no value


class Fill(NamedTuple):
    """Bytes of a variable that start as a repeated pattern."""

    region: int
    offset: int
    size: int
    pattern: bytes


class Plan:
    def __init__(self, program: LoweredStep) -> None:
        step = program.step
        self.program = program
        self.layout = LaunchPlan(program)
        self.regions: dict[Region, int] = {}
        self.values: list[Array] = []  # the host's scalars, as they start
        self._slots: dict[Hashable, int] = {}

        self.batch_size_value = self._add_value("batch", 0, INT64)
        self.readback_value = len(self.values)
        for node in program.scratch.readbacks:
            self._add_value(node, 0, node.dtype)
        self.hypers = hyperparameters(step)
        self.hyper_values = [
            None if each.value is None else self._add_value(each.cell, each.value, FLOAT64)
            for each in self.hypers
        ]
        # For each kernel and tensor: the region of each operand, and its offset there.
        self.operands = [
            [
                [(self._region(r), at) for r, at in map(program.scratch.locate, binding.places)]
                for binding in kernel.bindings
            ]
            for kernel in program.kernels
        ]
        self.readback_region = self._region(READBACKS)
        names = iter(exported_names(node.name for node in (*step.variables, *step.inputs)))
        variables = [self._variable(node, next(names)) for node in step.variables]
        self.variables = sorted(variables, key=lambda entry: entry.name.encode())
        self.inputs = [self._input(node, next(names)) for node in step.inputs]
        self.outputs = [self._output(node, k) for k, node in enumerate(step.outputs)]
        self.from_file = [entry for entry in self.variables if self._has_own_values(entry)]
        self.fills = [fill for entry in self.variables for fill in _fills(entry)]
        self._place()

    def leaf_value(self, op: str, node: Node) -> int:
        """The position of a leaf of the host's arithmetic among the values."""
        if op == "const":
            number = constant_value(node)
            key = (number.hex(), node.dtype)
            return self._slots[key] if key in self._slots else self._add_value(key, number, key[1])
        return self._slots[
            node.attr if op in ("hyper", "present") else op if op == "batch" else node
        ]

    def result_value(self, member: Node | int) -> int:
        """The position of a host variable, or of the scalar output with this number."""
        return self._slots[member]

    @property
    def largest_batch_size(self) -> int:
        """0 if nothing follows it. Up to this, no tensor passes the limit on elements."""
        sizes = {monomial(n.size) for n in self.program.step.nodes if is_batched(n.size)}
        limits = [int((MOST_ELEMENTS / factor) ** (1 / power)) for factor, power in sizes]
        return min(limits, default=MOST_ELEMENTS) if self.program.step.batch_axes else 0

    def _add_value(self, key: Hashable, value: Any, dtype: DType) -> int:
        with np.errstate(over="ignore"):
            self.values.append(np.array(value, dtype))
        self._slots[key] = len(self.values) - 1
        return self._slots[key]

    def _region(self, region: Region) -> int:
        return self.regions.setdefault(region, len(self.regions))

    def initial(self, variable: Node) -> Array:
        array = np.zeros(stored_shape(variable), variable.tensor.storage)
        graph_of(variable).write_initial(variable, array)
        return array

    def _has_own_values(self, entry: Entry) -> bool:
        return (
            entry.region is not None and entry.node.tensor.snapshot is not None and entry.bytes > 0
        )

    def _variable(self, node: Node, name: str) -> Entry:
        dtype = node.tensor.storage
        entry = Entry(name, node, dtype, stored_bytes(node))
        if node.tier is Tier.HOST:
            return dataclasses.replace(
                entry, value=self._add_value(node, self.initial(node), dtype)
            )
        return dataclasses.replace(entry, region=self._region(Region("variable", node)))

    def _input(self, node: Node, name: str) -> Entry:
        dtype, sparse = node.tensor.storage, node.tensor.duplicates is not None
        return Entry(
            name,
            node,
            dtype,
            math.prod(node.shape[sparse:]) * dtype.itemsize,
            self._region(Region("input", node)),
            self._add_value(node.tensor, False, np.dtype(bool)),
            self.regions.get(Region("keys", node)),
            (node.shape[0], "rows") if sparse else self.program.step.index_limits.get(node),
        )

    def _output(self, node: Node, position: int) -> Entry:
        needed = needed_inputs(node)
        needs = tuple(k for k, entry in enumerate(self.inputs) if entry.node.tensor in needed)
        size = node.size * node.dtype.itemsize
        entry = Entry(f"output {position}", node, node.dtype, size, needs=needs)
        if node.shape:
            return dataclasses.replace(entry, region=self._region(Region("output", node)))
        return dataclasses.replace(entry, value=self._add_value(position, 0, node.dtype))

    def _place(self) -> None:
        """Weights get arenas of their own, which a caller who attaches them never pays for."""
        weights: dict[int, int] = {}
        others: dict[int, int] = {}
        for entry in sorted(self.variables, key=lambda entry: entry.node.index):
            if entry.region is not None:
                (weights if entry.node.tensor.role == "weight" else others)[entry.region] = (
                    entry.bytes
                )
        scratch = self.program.scratch.sizes
        sizes = {number: scratch[r] for r, number in self.regions.items() if r in scratch}
        self.batched_regions = {number: size for number, size in sizes.items() if is_batched(size)}
        others |= {number: size for number, size in sizes.items() if not is_batched(size)}
        self.homes: dict[int, tuple[int, int, int]] = {}  # an arena, an offset and a size
        self.arenas: list[int] = []
        for each in (weights, others):
            numbers = iter(each)
            for placed in packed(list(each.values()), _LARGEST_ARENA):
                self.homes |= {next(numbers): (len(self.arenas), *block) for block in placed}
                self.arenas.append(sum(placed[-1]))


def _fills(entry: Entry) -> list[Fill]:
    node = entry.node
    if entry.region is None or not node.tensor.fill or not node.size:
        return []
    one = encode(
        dataclasses.replace(node, shape=(1,)), np.full(1, node.tensor.fill, FLOAT64)
    ).tobytes()
    if not is_blocked(node):
        return [Fill(entry.region, 0, entry.bytes, one)]
    codes, scales = node.size, entry.bytes - node.size
    return [Fill(entry.region, 0, codes, one[:1]), Fill(entry.region, codes, scales, one[1:])]
