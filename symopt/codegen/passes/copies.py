"""The passes and host arithmetic of weights that are alike, copied from those of their model."""

from itertools import repeat

from symopt.codegen.passes.body import Binding, Body, Place
from symopt.codegen.passes.fusion import Pass
from symopt.codegen.passes.hoisting import HostProgram
from symopt.codegen.passes.kernel import Kernel
from symopt.graph.node import Node
from symopt.graph.repeats import Repeat
from symopt.graph.step import Step


class Copies:
    """Completes what was lowered from `step.without_copies`."""

    def __init__(self, repeats: list[Repeat]) -> None:
        self._repeat_of = {node: each for each in repeats for node in each.counterparts}
        self._bindings: dict[Binding, tuple[Repeat, list[Binding]]] = {}  # by the model's

    def can_copy(self, passes: list[Pass]) -> bool:
        """Whether the passes of each model only store its variables, and nothing else does."""
        for each in passes:
            repeats = {self._repeat_of.get(result.node) for result in each.results}
            only_stores = all(result.kind == "variable" for result in each.results)
            if repeats != {None} and not (len(repeats) == 1 and only_stores and not each.product):
                return False
        return True

    def add_passes(
        self, passes: list[Pass], extracted: list[tuple[Body, Binding]], step: Step
    ) -> list[tuple[Body, Binding]]:
        """In the order that they would have if every weight had been lowered."""
        if not self._repeat_of:
            return extracted
        order = {variable: k for k, variable in enumerate(step.assignments)}
        ranked = []
        for each, (body, binding) in zip(passes, extracted, strict=True):
            kind, first = each.results[0][:2]
            ranked.append((order[first] if kind == "variable" else len(order), body, binding))
            if (found := self._repeat_of.get(first)) is not None:
                self._bindings[binding] = found, (copies := _copied(binding, found))
                ranked += zip(map(order.__getitem__, found.column(first)), repeat(body), copies)
        ranked.sort(key=lambda each: (each[2].stage, each[0]))
        return [each[1:] for each in ranked]

    def add_arithmetic(self, host: HostProgram, kernels: list[Kernel]) -> None:
        """Gives `host` the scalars tables of `kernels`, and the variables of the copies."""
        copies = {copy for _, each in self._bindings.values() for copy in each}
        for kernel in kernels:
            rows = zip(*(field.nodes for field in kernel.fields.values()), strict=True)
            pairs = zip(kernel.bindings, rows, strict=False)
            host.add_scalars(kernel.number, (() if each in copies else row for each, row in pairs))
        row_of = {each: row for kernel in kernels for row, each in enumerate(kernel.bindings)}
        for batch in host.batches if self._repeat_of else ():
            for member, leaves in list(zip(batch.members, batch.leaves, strict=True)):
                if isinstance(member, Node):
                    if (found := self._repeat_of.get(member)) is not None:
                        batch.members += found.column(member)
                        batch.leaves += found.rows(leaves)
                elif batch.kernel is not None:
                    model = kernels[batch.kernel].bindings[member]
                    if model in self._bindings:
                        found, bindings = self._bindings[model]
                        batch.members += map(row_of.__getitem__, bindings)
                        batch.leaves += found.rows(leaves)


def _copied(model: Binding, found: Repeat) -> list[Binding]:
    columns = [
        [Place(kind, node, position) for node in found.column(original)]
        for kind, original, position in model.places
    ]
    common = {
        name: value for name, value in vars(model).items() if name not in ("places", "scalars")
    }
    return [
        Binding(places=list(places), scalars=scalars, **common)
        for places, scalars in zip(
            zip(*columns, strict=True), found.rows(model.scalars), strict=True
        )
    ]
