"""The memory that a program needs beside its variables and inputs."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from symopt.codegen.passes.body import Place
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.library_calls import LibraryCall
from symopt.codegen.passes.workspace import Work, Workspace, shared_slots, size_in_bytes
from symopt.graph.lengths import length_at
from symopt.graph.node import Node

READBACK_BYTES = 8


class Region(NamedTuple):
    """Memory with one address. Partial results and readbacks each share a region."""

    kind: Literal[
        "variable", "input", "keys", "output", "temporary", "snapshot", "reductions", "readbacks",
        "left", "tokens",
    ]  # fmt: skip
    node: Node | None = None
    part: int = 0


REDUCTIONS = Region("reductions")
READBACKS = Region("readbacks")


class Scratch:
    """`sizes` are in bytes, and may be `Batched`."""

    def __init__(
        self,
        kernels: list[Kernel],
        calls: list[LibraryCall],
        workspace: Workspace,
        term_of: dict[Node, tuple[Node, int]],
        readbacks: Iterable[Node],
        exchanges: Iterable[Node],
    ) -> None:
        self.readbacks = {node: k * READBACK_BYTES for k, node in enumerate(readbacks)}
        self.sizes = {READBACKS: len(self.readbacks) * READBACK_BYTES, REDUCTIONS: 0}
        self._temporaries: dict[Place, tuple[Region, int]] = {}
        self._place_temporaries([*(b for k in kernels for b in k.bindings), *calls], workspace)
        self._offsets: dict[Place, int] = {}
        chunks: dict[Node, dict[Place, int]] = {}  # the partial results of each reduction or total
        for kernel in kernels:
            for binding in kernel.bindings:
                for store in kernel.body.stores:
                    place = binding.places[store.operand]
                    if place.kind == "partials":
                        chunks.setdefault(place.node, {})[place] = kernel.partials(binding)
                    elif place.kind == "output":
                        self.sizes[self.locate(place)[0]] = size_in_bytes(place.node)
        for node, counts in chunks.items():
            self._reserve(Place("partials", node), 0)
            for place in sorted(counts, key=lambda place: place.position or 0):
                self._offsets[place] = self.sizes[REDUCTIONS]
                self.sizes[REDUCTIONS] += counts[place] * node.dtype.itemsize
        for binding in (b for kernel in kernels if kernel.combines for b in kernel.bindings):
            node = binding.places[0].node
            if node in term_of:
                binding.places[0] = place = Place("partials", *term_of[node])
                binding.size = chunks[place.node][place]
            else:
                binding.size = sum(chunks[node].values())
            self._reserve(Place("reduced", node), node.dtype.itemsize)
        for node in exchanges:
            self._reserve(Place("reduced", node), node.dtype.itemsize)

    def sizes_at(self, batch: int) -> dict[Region, int]:
        return {region: length_at(size, batch) for region, size in self.sizes.items()}

    def locate(self, place: Place) -> tuple[Region, int]:
        """The region that holds `place`, and the offset there in bytes."""
        if place.kind == "partials" or place.kind == "reduced":
            return REDUCTIONS, self._offsets[place]
        if place.kind == "readback":
            return READBACKS, self.readbacks[place.node]
        if place.kind == "scales":
            return Region("variable", place.node, place.position or 0), place.node.size
        if place.kind == "part":
            is_input = place.node.op == "input"
            return Region("input" if is_input else "variable", place.node, place.position or 0), 0
        if place.kind == "temporary" or place.kind == "snapshot":
            return self._temporaries[place]
        return Region(place.kind, place.node), 0

    def _place_temporaries(self, works: list[Work], workspace: Workspace) -> None:
        slots, sizes = shared_slots(works, workspace.offsets)
        self.sizes |= {_region_of(slot): size for slot, size in sizes.items()}
        self._temporaries |= {p: (_region_of(slot), 0) for p, slot in slots.items()}
        if workspace.offsets:
            region = _region_of(next(iter(workspace.offsets)))
            self.sizes[region] = workspace.size
            self._temporaries |= {p: (region, offset) for p, offset in workspace.offsets.items()}

    def _reserve(self, place: Place, size: int) -> None:
        self._offsets[place] = self.sizes[REDUCTIONS] + -self.sizes[REDUCTIONS] % 16
        self.sizes[REDUCTIONS] = self._offsets[place] + size


def _region_of(slot: Place) -> Region:
    return Region("snapshot" if slot.kind == "snapshot" else "temporary", slot.node)
