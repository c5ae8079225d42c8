"""A compiled step, and its reference implementation in NumPy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from symopt.codegen.program import Program
from symopt.errors import InputError, StructureError
from symopt.graph.evaluate import evaluate
from symopt.graph.node import Node
from symopt.graph.settings import Setting
from symopt.graph.step import Step
from symopt.runtime.feeds import check_indices, checked_feed, feed_on_host, in_order
from symopt.runtime.overlap import Spans

if TYPE_CHECKING:
    from symopt.runtime.profile import Profile
    from symopt.runtime.runtime import Runtime


class Executable(ABC):
    """One step of a graph on a runtime's variables."""

    def __init__(self, runtime: Runtime, step: Step) -> None:
        self.runtime = runtime
        self.step = step
        self._store = runtime.store
        self._structure_revision = Setting.structure_revision
        self._store_revision = -1
        self._written = Spans({})
        self._batch_size = 0

    @cached_property
    def program(self) -> Program:
        """The kernels, their source and their cost."""
        return Program(self.step, self.runtime.target)

    def execute(self, feeds: Mapping[Any, Any] | None = None) -> list[Any]:
        """Run the step, and return the outputs. If it raises, nothing has changed.

        `feeds` maps each input, or its name, to an array, or to None to skip what needs it.
        """
        feeds = {} if feeds is None else feeds
        inputs = self.step.inputs
        if type(feeds) is dict and list(feeds) == inputs:
            return self.run(list(feeds.values()))
        return self.run(in_order(self.step, feeds))

    def run(self, values: list[Any]) -> list[Any]:
        """`execute`, with one value for each of `step.inputs`, in that order."""
        if len(values) != len(self.step.inputs):
            raise InputError(
                f"This step has {len(self.step.inputs)} inputs, but was given {len(values)}."
            )
        self.runtime.device.check_process()
        with self.runtime.lock:
            self._check_ready()
            if self.step.batch_axes and (size := self.step.batch_size(values)) != self._batch_size:
                self._resize(size)
            return self._run(values)

    def profile(self, feeds: Mapping[Any, Any] | None = None, *, steps: int = 5) -> Profile:
        """Take `steps` real steps, and give each kernel's time and share of measured bandwidth."""
        from symopt.runtime.profile import profile

        return profile(self, {} if feeds is None else feeds, steps)

    @abstractmethod
    def _run(self, values: list[Any]) -> list[Any]: ...

    def _resize(self, batch_size: int) -> None:
        self._batch_size = batch_size

    def _checked(self, node: Node, value: Any) -> Any:
        checked = checked_feed(node, value, self._batch_size)
        if checked is not None and node in self.step.index_limits:
            limit, counted = self.step.index_limits[node]
            check_indices(checked, limit, f"{counted}, in {node.name!r}")
        if self._written:
            self._written.refuse_overlap(node, checked)
        return checked

    def _check_ready(self) -> None:
        if self._structure_revision != Setting.structure_revision:
            revision = Setting.structure_revision
            self.step.graph.check_assumptions()
            self._structure_revision = revision
        if self.runtime.originals and self.step.assignments:
            raise StructureError(
                "The weights are swapped for their averages: restore them before the next step."
            )
        if self._store_revision != self._store.revision:
            self._follow_store()
            self._store_revision = self._store.revision

    def _follow_store(self) -> None:
        attached = self._store.attached
        used = {node: attached[node] for node in self.step.variables if node in attached}
        written = {node: array for node, array in used.items() if node in self.step.assignments}
        for node, array in written.items():
            if not getattr(array.flags, "writeable", True):
                raise InputError(f"{node!r} is read-only, so it cannot be updated in place.")
        self._written = Spans(written)
        for node, array in used.items():
            self._written.refuse_overlap(node, array)


class ReferenceExecutable(Executable):
    def __init__(self, runtime: Runtime, step: Step) -> None:
        super().__init__(runtime, step)
        if any(node.tensor.duplicates == "sequential" for node in step.inputs):
            _ = self.program  # lowering refuses the uses that have no meaning for such an input

    def _run(self, values: list[Any]) -> list[Any]:
        feeds = {
            node: feed_on_host(node, self._checked(node, value))
            for node, value in zip(self.step.inputs, values, strict=True)
        }
        updated, outputs = evaluate(self.step, self._store.read, feeds)
        try:
            self._commit(updated)
        except KeyboardInterrupt:
            self._commit(updated)
            raise
        return outputs

    def _commit(self, updated: dict[Node, Any]) -> None:
        for variable, value in updated.items():
            self._store.write(variable, value)
