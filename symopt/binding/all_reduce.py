"""Several threads of one process that train one model."""

import operator
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, SupportsFloat, SupportsIndex

from symopt.binding.arrays import named_arrays
from symopt.binding.stepper import Stepper, Tensors, bind
from symopt.errors import InputError, SettingError, WorkerError
from symopt.optimizers.base import Optimizer
from symopt.runtime.feeds import on_host
from symopt.runtime.store import copy_into


@dataclass
class _Round:
    grads: dict[int, Tensors] = field(default_factory=dict)
    copies: list[dict[str, Any]] = field(default_factory=list)
    report: dict[str, Any] | None = None


class LocalAllReduce:
    """Each of `workers` threads hands in its gradients, and the rule runs once on their mean.

    The mean is taken in the workers' order, whichever arrives first. A worker waits at most
    `timeout` seconds for the others. After any failure every call raises, until `reset`.
    `options` are those of `bind`, whose result is `stepper`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        params: Tensors,
        workers: int,
        *,
        timeout: float = 600.0,
        **options: Any,
    ) -> None:
        if not isinstance(workers, SupportsIndex) or operator.index(workers) < 1:
            raise SettingError(f"workers must be a whole number from 1, not {workers!r}.")
        if not isinstance(timeout, SupportsFloat) or not float(timeout) > 0:
            raise SettingError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.stepper: Stepper = bind(optimizer, params, **options)
        self.workers, self.timeout = operator.index(workers), float(timeout)
        self._changed = threading.Condition()
        self._round = _Round()
        self._failure: tuple[str, BaseException | None] | None = None

    def step(self, worker: int, grads: Tensors, params: Tensors | None = None) -> dict[str, Any]:
        """Wait for all workers and for the update, and return what `Stepper.step` would.

        A worker that has its own copy of the weights passes it as `params`, to have it refreshed.
        """
        with self._changed, self.worker(worker):
            self._raise_failure()
            current = self._round
            if worker in current.grads:
                raise InputError(f"Worker {worker} arrived twice for one step.")
            if params is not None:
                current.copies.append(self._checked_copy(worker, params))
            current.grads[worker] = grads
            if len(current.grads) == self.workers:
                self._update(current)
            else:
                self._wait(current)
            return dict(current.report or {})

    @contextmanager
    def worker(self, worker: int) -> Iterator[None]:
        """A context for a worker's loop. If the loop raises, the others learn of it at once."""
        try:
            if worker not in range(self.workers):
                raise InputError(f"Workers are numbered 0 to {self.workers - 1}, not {worker!r}.")
            yield
        except WorkerError:
            raise
        except BaseException as error:
            self._fail(f"worker {worker} failed with {type(error).__name__}: {error}", error)
            raise

    def reset(self) -> None:
        """Allow steps again after a failure. The weights are those of the last whole step."""
        with self._changed:
            self._round, self._failure = _Round(), None
            self._changed.notify_all()

    def _update(self, current: _Round) -> None:
        report = self.stepper.step_on_mean([current.grads[k] for k in range(self.workers)])
        weights = named_arrays(self.stepper.params) if current.copies else {}
        for copy in current.copies:
            for name, array in copy.items():
                if array is not weights[name]:
                    copy_into(array, on_host(weights[name]))
        current.report, self._round = report, _Round()
        self._changed.notify_all()

    def _wait(self, current: _Round) -> None:
        deadline = time.monotonic() + self.timeout
        while current.report is None:
            self._raise_failure()
            if current is not self._round:
                raise WorkerError("No step was taken: the workers were reset.")
            left = deadline - time.monotonic()
            if left > 0:
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            else:
                absent = ", ".join(str(k) for k in range(self.workers) if k not in current.grads)
                self._fail(f"worker {absent} did not arrive within {self.timeout:g} seconds", None)

    def _checked_copy(self, worker: int, params: Tensors) -> dict[str, Any]:
        copy, weights = named_arrays(params), named_arrays(self.stepper.params)
        for name in {**weights, **copy}:
            ours, theirs = (
                (each[name].dtype.name, each[name].shape) if name in each else "missing"
                for each in (weights, copy)
            )
            if ours != theirs:
                raise InputError(
                    f"{name!r} is {ours}, but {theirs} in the copy of worker {worker}."
                )
        return copy

    def _fail(self, cause: str, error: BaseException | None) -> None:
        with self._changed:
            self._failure = self._failure or (cause, error)
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            cause, error = self._failure
            raise WorkerError(f"No step was taken: {cause.removesuffix('.')}.") from error
