"""Hoisting: the scalar arithmetic that runs on the host, in batches of equal structure."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from symopt.codegen.passes.dataflow import postorder, value_args
from symopt.graph.node import INT64, DType, Node, Tier
from symopt.graph.step import Step

HOST_LEAVES = frozenset({"const", "hyper", "variable", "present", "batch", "readback"})

Destination = Literal["scalars", "variables", "outputs", "predicates"]


class HostInstruction(NamedTuple):
    """One of `HOST_LEAVES`, `cast`, `call`, `check`, or an elementwise operation."""

    op: str
    args: tuple[int, ...]
    attr: Hashable
    dtype: DType


@dataclass(eq=False)
class HostBatch:
    """The same arithmetic for several members, which differ in their leaves."""

    # Results go to fields of a kernel's scalars table, to host variables, to the caller, or
    # to the predicates of library calls.
    destination: Destination
    kernel: int | None
    instructions: tuple[HostInstruction, ...]
    results: tuple[int, ...]
    # Each member is a row of that table, a variable, or a position among outputs or calls.
    members: list[int | Node] = field(default_factory=list)
    leaves: list[list[Node]] = field(default_factory=list)  # for each member, in order of use

    @cached_property
    def late(self) -> bool:
        """Whether it needs a value from the device, and so runs after the kernels."""
        return any(instruction.op == "readback" for instruction in self.instructions)


class HostProgram:
    def __init__(self, step: Step) -> None:
        self._batches: dict[Hashable, HostBatch] = {}
        self.readbacks: dict[Node, None] = {}  # device scalars that the host needs
        for variable, new in step.assignments.items():
            if variable.tier is Tier.HOST:
                self._add("variables", None, variable, [new])
        for position, output in enumerate(step.outputs):
            if not output.shape:
                self._add("outputs", None, position, [output])

    @property
    def batches(self) -> list[HostBatch]:
        return list(self._batches.values())

    def add_scalars(self, kernel: int, rows: Iterable[Sequence[Node]]) -> None:
        for row, fields in enumerate(rows):
            if fields:
                self._add("scalars", kernel, row, fields)

    def add_predicate(self, call: int, predicate: Node) -> None:
        self._add("predicates", None, call, [predicate])

    def _add(
        self,
        destination: Destination,
        kernel: int | None,
        member: int | Node,
        roots: Sequence[Node],
    ) -> None:
        instructions: list[HostInstruction] = []
        leaves = []
        index: dict[Node, int] = {}
        for node in postorder(roots, _operands):
            args = tuple([index[arg] for arg in _operands(node)])
            if node.op in ("carry", "when"):
                index[node] = args[0]
                continue
            op = _RENAMED.get(node.op, node.op) if _on_host(node) else "readback"
            if op in HOST_LEAVES:
                leaves.append(node)
            if op == "readback":
                self.readbacks[node] = None
            attr = node.function if op in ("call", "check") else None
            index[node] = len(instructions)
            instructions.append(HostInstruction(op, args, attr, node.dtype))
        key = (destination, kernel, tuple(instructions), tuple([index[root] for root in roots]))
        batch = self._batches.get(key)
        if batch is None:
            batch = self._batches[key] = HostBatch(*key)
        batch.members.append(member)
        batch.leaves.append(leaves)


_RENAMED = {"size": "const", "assign": "where"}


def _on_host(node: Node) -> bool:
    """The host also combines flags and counts, so that one readback serves every tensor."""
    if node.tier is Tier.HOST or node.dtype == INT64 or node.op in ("and", "carry", "when", "cast"):
        return True
    return node.op == "assign" and node.assignment.variable.tier is Tier.HOST


def _operands(node: Node) -> tuple[Node, ...]:
    return value_args(node) if _on_host(node) else ()
