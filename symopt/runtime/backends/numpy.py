"""The NumPy evaluator as a device. It is the reference for kernels, so it uses no launch plan."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

from symopt.codegen.target import Target, as_target
from symopt.errors import DeviceError
from symopt.graph.evaluate import evaluate
from symopt.graph.node import Node
from symopt.graph.step import Step
from symopt.program import Program
from symopt.runtime.backend import Device, Runner
from symopt.runtime.feeds import feed_on_host
from symopt.runtime.memory import HostMemory
from symopt.runtime.store import Store


class Evaluator(Device):
    runs_kernels = False

    def __init__(self, target: Target | str | None) -> None:
        super().__init__("NumPy evaluator", as_target(target or "cpu"), HostMemory())

    def build(self, step: Step, store: Store) -> Runner:
        return _Evaluation(step, self.target, store)


class _Evaluation(Runner):
    def __init__(self, step: Step, target: Target, store: Store) -> None:
        self._step, self._target, self._store = step, target, store
        if any(node.tensor.duplicates == "sequential" for node in step.inputs):
            _ = self.program  # lowering refuses the uses that have no meaning for such an input

    @cached_property
    def program(self) -> Program:
        return Program(self._step, self._target)

    def run(self, addresses: bytes, others: Mapping[int, Any]) -> list[Any]:
        feeds = {node: feed_on_host(node, others[k]) for k, node in enumerate(self._step.inputs)}
        updated, outputs = evaluate(self._step, self._store.read, feeds)
        try:
            self._commit(updated)
        except KeyboardInterrupt:
            self._commit(updated)
            raise
        return outputs

    def _commit(self, updated: dict[Node, Any]) -> None:
        for variable, value in updated.items():
            self._store.write(variable, value)

    def relocate(self) -> None:
        """Each step reads the store anew."""

    def resize(self, batch_size: int) -> None:
        """Each step takes the size from its inputs."""

    def timed(self) -> NoReturn:
        raise DeviceError("The NumPy evaluator runs no kernels: profile on another device.")
