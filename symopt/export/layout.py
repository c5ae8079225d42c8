"""What an export adds to the launch plan: names, first values, and a home for each region."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symopt.codegen.arenas import packed
from symopt.codegen.passes.scratch import Region
from symopt.codegen.plan import WORD, LaunchPlan, Output
from symopt.codegen.printers.text import exported_names
from symopt.codegen.program import LoweredStep
from symopt.export.hypers import hyperparameters
from symopt.graph.coding import encode, is_blocked, stored_bytes, stored_shape
from symopt.graph.graph import graph_of
from symopt.graph.lengths import is_batched, monomial
from symopt.graph.limits import MOST_ELEMENTS
from symopt.graph.node import FLOAT64, DType, Node
from symopt.graph.tensor import Array

FORMAT = 2
_LARGEST_ARENA = 256 << 20  # any device with 1 GiB of memory must allow this in one buffer


@dataclass(frozen=True)
class Entry:
    """A variable, an input or an output. It is in a `region`, or in the image at `value_at`."""

    name: str
    node: Node
    dtype: DType
    bytes: int  # of one row for a sparse input; may be `Batched`
    region: int | None = None
    value_at: int | None = None  # for an input: whether it was fed
    keys: int | None = None
    limit: tuple[int, str] | None = None  # of its indices, and what that counts
    needs: tuple[int, ...] = ()  # the inputs without which an output has no value


class Fill(NamedTuple):
    """Bytes of a variable that start as a repeated pattern."""

    region: int
    offset: int
    size: int
    pattern: bytes


class Layout:
    def __init__(self, program: LoweredStep) -> None:
        step = program.step
        self.program, self.is_host = program, program.target.kind == "host"
        self.plan = plan = LaunchPlan(program)
        self.regions = dict(plan.regions)  # which gains the variables that no kernel touches
        names = iter(exported_names(node.name for node in (*step.variables, *step.inputs)))
        variables = [self._variable(node, next(names)) for node in step.variables]
        self.variables = sorted(variables, key=lambda entry: entry.name.encode())
        self.inputs = [self._input(k, node, next(names)) for k, node in enumerate(step.inputs)]
        self.outputs = [_output(k, output) for k, output in enumerate(plan.outputs)]
        self.from_file = [entry for entry in self.variables if _has_own_values(entry)]
        self.fills = [fill for entry in self.variables for fill in _fills(entry)]
        self.batched_regions = {k: size for k, size in plan.scratch.items() if is_batched(size)}
        self.homes: dict[int, tuple[int, int, int]] = {}  # by region: an arena, an offset, a size
        self.arenas: list[int] = []
        self._pack()

        # A hyperparameter that the step was built on, but does not read, gets a word at the end.
        self.hypers = hyperparameters(step)
        numbers = {each.cell: each.value for each in self.hypers if each.value is not None}
        unread = [cell for cell in numbers if cell not in plan.hypers]
        self.hypers_at = plan.hypers | {c: plan.image.size + WORD * k for k, c in enumerate(unread)}
        self.image = np.pad(plan.image, (0, WORD * len(unread)))
        for cell, number in numbers.items():
            self.image.view(FLOAT64)[self.hypers_at[cell] // WORD] = number
        for node, at in plan.variables.items():
            np.ndarray((), node.dtype, self.image, at)[...] = initial(node)

    @property
    def largest_batch_size(self) -> int:
        """0 if nothing depends on it. Up to this, no tensor passes the limit on elements."""
        sizes = {monomial(n.size) for n in self.program.step.nodes if is_batched(n.size)}
        limits = [int((MOST_ELEMENTS / factor) ** (1 / power)) for factor, power in sizes]
        return min(limits, default=MOST_ELEMENTS) if self.program.step.batch_axes else 0

    def _variable(self, node: Node, name: str) -> Entry:
        region, at = None, self.plan.variables.get(node)
        if at is None:
            region = self.regions.setdefault(Region("variable", node), len(self.regions))
        return Entry(name, node, node.tensor.storage, stored_bytes(node), region, at)

    def _input(self, position: int, node: Node, name: str) -> Entry:
        dtype, sparse = node.tensor.storage, node.tensor.duplicates is not None
        return Entry(
            name,
            node,
            dtype,
            math.prod(node.shape[sparse:]) * dtype.itemsize,
            self.regions[Region("input", node)],
            self.plan.present_at + WORD * position,
            self.plan.keys.get(position),
            (node.shape[0], "rows") if sparse else self.program.step.index_limits.get(node),
        )

    def _pack(self) -> None:
        """Weights get arenas of their own, which a caller who attaches them never pays for."""
        weights: dict[int, int] = {}
        others: dict[int, int] = {}
        for entry in sorted(self.variables, key=lambda entry: entry.node.index):
            if entry.region is not None:
                sizes = weights if entry.node.tensor.role == "weight" else others
                sizes[entry.region] = entry.bytes
        others |= {k: size for k, size in self.plan.scratch.items() if not is_batched(size)}
        for sizes in (weights, others):
            regions = iter(sizes)
            for placed in packed(list(sizes.values()), _LARGEST_ARENA):
                self.homes |= {next(regions): (len(self.arenas), *block) for block in placed}
                self.arenas.append(sum(placed[-1]))


def initial(variable: Node) -> Array:
    array = np.zeros(stored_shape(variable), variable.tensor.storage)
    graph_of(variable).write_initial(variable, array)
    return array


def _has_own_values(entry: Entry) -> bool:
    return entry.region is not None and entry.node.tensor.snapshot is not None and entry.bytes > 0


def _output(position: int, output: Output) -> Entry:
    node, where = output.node, (output.region, output.value_at)
    size = node.size * node.dtype.itemsize
    return Entry(f"output {position}", node, node.dtype, size, *where, needs=tuple(output.needs))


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
