"""Lowering: from the updates of a graph to kernels, their tables and the host's arithmetic."""

from __future__ import annotations

from functools import cached_property

from symopt.codegen.cost import Cost, RowCounts, kernel_costs, program_cost
from symopt.codegen.passes.body import Binding, Body, Place, combine, extract
from symopt.codegen.passes.copies import Copies
from symopt.codegen.passes.fusion import Fusion, too_many_kernels
from symopt.codegen.passes.hoisting import HostProgram
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.library_calls import library_calls
from symopt.codegen.passes.parts import with_parts
from symopt.codegen.passes.scratch import Scratch
from symopt.codegen.passes.verify import verify
from symopt.codegen.passes.workspace import take_turns
from symopt.codegen.source import source_of
from symopt.codegen.target import Target
from symopt.errors import DeviceError
from symopt.graph.collector import without_collection
from symopt.graph.limits import MOST_KERNELS
from symopt.graph.node import FLOAT64, INT64, Node, Tier
from symopt.graph.step import Step


class LoweredStep:
    """Kernels in launch order, each walking a table of tensors."""

    @without_collection
    def __init__(self, step: Step, target: Target) -> None:
        self.step = step
        self.target = target
        self.host, fusion = _fused(step.without_copies)
        copies = Copies(step.repeats)
        if not copies.can_copy(fusion.passes):
            (self.host, fusion), copies = _fused(step), Copies([])
        passes = [extract(each, fusion.term_of) for each in fusion.passes]
        if largest := target.largest_buffer:
            passes = [(with_parts(*each, largest), each[1]) for each in passes]
        passes = copies.add_passes(fusion.passes, passes, step)
        passes += [combine(node, fusion.flow.ready[node] - 1) for node in fusion.combined]
        self._note_counts([binding for _, binding in passes])
        calls = library_calls(fusion)
        workspace = take_turns(passes, calls, fusion, target)
        self.calls = sorted(calls, key=lambda call: call.stage)
        self.kernels = _batch(passes, target)
        self.scratch = Scratch(
            self.kernels, calls, workspace, fusion.term_of, self.host.readbacks, fusion.exchanges
        )
        # By the stage that needs them: the host gets these from other processes before it starts.
        self.exchanges: dict[int, list[Node]] = {}
        for node in fusion.exchanges:
            self.exchanges.setdefault(fusion.flow.ready[node], []).append(node)
        copies.add_arithmetic(self.host, self.kernels)
        for number, call in enumerate(self.calls):
            self.host.add_predicate(number, call.predicate)
        verify(self.kernels, calls)
        if not target.fp64:
            self._refuse_float64()

    @cached_property
    def functions(self) -> list[Kernel]:
        """The kernels that are compiled, each with the bindings of all its launches."""
        return list(dict.fromkeys(kernel.function for kernel in self.kernels))

    @cached_property
    def source(self) -> str:
        """The kernels' source in the target's language: OpenCL C 1.2, C or Triton."""
        return source_of(self.functions, self.target)

    @cached_property
    def cost(self) -> Cost:
        """What one step does, with every row of each sparse gradient listed, and a batch of 1."""
        return self.cost_for(None)

    def cost_for(self, rows: RowCounts = None, batch: int = 1) -> Cost:
        """What one step does when each sparse gradient lists this many different rows."""
        return program_cost(self.step, self.kernels, self.calls, self.scratch, rows, batch)

    def kernel_costs(self, rows: RowCounts = None, batch: int = 1) -> dict[str, Cost]:
        """The cost of each kernel, by name."""
        return kernel_costs(self.step, self.kernels, self.scratch, rows, batch)

    def _note_counts(self, bindings: list[Binding]) -> None:
        """A weight's count goes to the device beside the corrections that come from it."""
        counts = {
            variable.tensor.owner: new.args[1]
            for variable, new in self.step.assignments.items()
            if variable.dtype == INT64
            and variable.tensor.role == "step"
            and new.args[1].tier is Tier.HOST
        }
        last = max((binding.stage for binding in bindings), default=0)
        for binding in bindings:
            weights = (place.node for place in binding.places if place.kind == "variable")
            if binding.stage == last:
                binding.count = next((counts[node] for node in weights if node in counts), None)

    def _refuse_float64(self) -> None:
        for kernel in self.kernels:
            if any(each.dtype == FLOAT64 for each in kernel.body.instructions):
                places: list[Place] = kernel.bindings[0].places
                raise DeviceError(
                    f"This device has no float64, which the work on {places[0].node!r} needs. "
                    "Use float32, or device='cpu'."
                )


def _fused(step: Step) -> tuple[HostProgram, Fusion]:
    host = HostProgram(step)
    return host, Fusion(step, host.readbacks)


def _batch(passes: list[tuple[Body, Binding]], target: Target) -> list[Kernel]:
    batches: dict[tuple[int, Body], list[Binding]] = {}
    for body, binding in sorted(passes, key=lambda each: each[1].stage):
        batches.setdefault((binding.stage, body), []).append(binding)
    kernels = [
        Kernel(number, body, bindings, target)
        for number, ((_, body), bindings) in enumerate(batches.items())
    ]
    alike: dict[tuple[Body, bool], list[Kernel]] = {}
    for kernel in kernels:
        alike.setdefault((kernel.body, kernel.combines), []).append(kernel)
    if len(alike) > MOST_KERNELS:
        raise too_many_kernels(len(alike))
    for same in (same for same in alike.values() if len(same) > 1):
        bindings = [binding for kernel in same for binding in kernel.bindings]
        shared = Kernel(same[0].number, same[0].body, bindings, target)
        for kernel in same:
            kernel.shared = shared
    return kernels
