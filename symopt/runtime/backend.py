"""What a back end provides: a device with memory, which builds steps that can be run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from typing import Any

from symopt.codegen.target import Target
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.program import Program
from symopt.runtime.memory import Memory
from symopt.runtime.overlap import Spans
from symopt.runtime.store import Store

Timings = dict[str, list[float]]  # by kernel, the seconds of each launch
Check = Callable[[int, Any], Any]  # from a position and what was fed there, to the checked input


class Runner(ABC):
    """A step that a device has built. Back ends with kernels derive theirs from `Launcher`."""

    takes_addresses = False
    sorted_inputs: Container[int] = ()  # the positions for which an address will not do

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def run(self, addresses: bytes, others: Mapping[int, Any]) -> list[Any]:
        """Take the step on checked inputs, and return its outputs.

        `addresses` has an int64 for each input, which is 0 for one that is absent or among
        `others`. Unless it `takes_addresses`, all are among `others`. It may return before the
        device is done; whatever the device does next comes after the step.
        """

    def check_and_run(
        self, addresses: bytes, others: Mapping[int, Any], check: Check, written: Spans
    ) -> list[Any]:
        """`run`, with `others` as they were fed. A back end may do the work of `check` faster."""
        return self.run(addresses, others and {k: check(k, value) for k, value in others.items()})

    @abstractmethod
    def relocate(self) -> None:
        """Called before the first step, and after variables have moved in the store."""

    @abstractmethod
    def resize(self, batch_size: int) -> None: ...

    @abstractmethod
    def timed(self) -> AbstractContextManager[Timings]:
        """Within it, steps wait after each launch and record its time."""


class Device(ABC):
    queue: Any = None  # the pyopencl queue, on an OpenCL device
    runs_kernels = True
    thread_limit: int | None = None  # may change between steps
    # Of the device and its driver, if it must pass a self-check before its first use.
    fingerprint: str | None = None
    bandwidth: float | None = None  # in bytes a second, once a profile has measured it

    def __init__(self, name: str, target: Target, memory: Memory) -> None:
        self.name = name
        self.target = target
        self.memory = memory

    @property
    def threads(self) -> int:
        """How many a large step would use on a CPU."""
        return 1

    @abstractmethod
    def build(self, step: Step, store: Store) -> Runner: ...

    def wait(self) -> None:  # noqa: B027
        """Return when every step and copy that was started is done."""

    def resident(self, array: Array) -> Any:
        """`array`, or a copy of it, where kernels use it in place."""
        return array
