"""Any optimizer on arrays that the caller owns, updated in place."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from symopt.binding.arrays import feeds_for, form_of, one_for_each
from symopt.binding.options import Options
from symopt.binding.sums import summands
from symopt.binding.weights import BoundWeights
from symopt.codegen.target import Target
from symopt.errors import InputError, StructureError
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.settings import Setting
from symopt.graph.tensor import Array
from symopt.optimizers.base import Optimizer, require_optimizer
from symopt.program import Program
from symopt.runtime.checkpoint import PathLike
from symopt.runtime.feeds import checked_feed
from symopt.runtime.runtime import Runtime

Tensors = Sequence[Any] | Mapping[Any, Any]
Inputs = Mapping[str, Any] | None


class Stepper:
    """An optimizer joined to your arrays, with its state. `bind` makes it."""

    def __init__(self, optimizer: Optimizer, params: Tensors, options: Options) -> None:
        require_optimizer("The first argument of bind", optimizer)
        self._bound = BoundWeights(optimizer, params, options)
        one_for_each(self._bound.names, dict.fromkeys(options.named_tables()))
        self._accumulator = self._bound.accumulator
        self._parts = Setting("The number of gradients in a mean", 1.0)
        self._plain_step: object = None  # the step, once it has run on one gradient for each weight
        self._lock = threading.RLock()

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that was bound. Its hyperparameters may be assigned between steps."""
        return self._bound.optimizer

    @property
    def params(self) -> Tensors:
        """The list or dict that was bound. Steps update whichever arrays it then holds."""
        params: Tensors = self._bound.params
        return params

    def step(
        self, grads: Tensors | None = None, *, masks: Tensors | None = None, inputs: Inputs = None
    ) -> dict[str, Any]:
        """Update the weights, and return what the rules expose, such as "grad_norm".

        `grads` is a list, or a dict that may leave weights out. Each is an array, `SparseRows`,
        `Outer`, or None to skip it. `masks` gives some weights a boolean for each row to update.
        After `accumulate`, the step is on the mean of the micro-batches, `grads` among them.
        `inputs` has, by name, what the rule takes beside gradients: one value, or like `grads`.
        """
        bound = self._bound
        with self._lock:
            bound.refresh()
            if grads is None or self._accumulator.count:
                return self._step_on_accumulated(grads, masks, inputs)
            values = one_for_each(bound.names, grads)
            if bound.step is self._plain_step and masks is None:
                try:
                    return bound.step.run(values, inputs)
                except InputError:
                    pass  # nothing has changed, and the gradients may only need another step
            return self._step([values], masks, 1, inputs)

    def step_on_mean(
        self, parts: Sequence[Tensors], *, masks: Tensors | None = None, inputs: Inputs = None
    ) -> dict[str, Any]:
        """Step on the mean of several sets of gradients, added in order within the update's pass.

        A gradient that only some of the sets have counts as zero in the others.
        """
        if not isinstance(parts, Sequence) or not parts:
            raise InputError("step_on_mean takes a list with each worker's gradients.")
        with self._lock:
            self._refuse_midway("step_on_mean")
            self._bound.refresh()
            sets = [one_for_each(self._bound.names, grads) for grads in parts]
            return self._step(sets, masks, len(parts), inputs)

    def accumulate(self, grads: Tensors) -> None:
        """Add a micro-batch's gradients to those that the next `step` takes the mean of."""
        bound = self._bound
        with self._lock, self._accumulator.cleared_if_interrupted():
            bound.refresh()
            self._accumulator.add(bound.step.specs, one_for_each(bound.names, grads))

    def discard(self) -> None:
        """Forget the micro-batches that were accumulated."""
        with self._lock:
            self._accumulator.clear()

    def save(self, path: PathLike) -> None:
        """Write weights, state and hyperparameters to one safetensors file, atomically."""
        with self._lock:
            self._refuse_midway("save")
            self._bound.refresh()
            self._bound.save(path)

    def load(self, path: PathLike) -> None:
        """Resume from what `save` wrote. If it raises, nothing has changed."""
        with self._lock:
            self._bound.refresh()
            self._bound.load(path)
            self._accumulator.clear()

    @property
    def runtime(self) -> Runtime:
        """The runtime of the present graph. A change of structure replaces it."""
        with self._lock:
            self._bound.refresh()
            return self._bound.step.runtime

    @property
    def graph(self) -> Graph:
        """The graph of the present step. Its `variables` are the weights and their state."""
        return self.runtime.graph

    @property
    def program(self) -> Program:
        """The kernels and their cost, for gradients like the last ones."""
        with self._lock:
            self._bound.refresh()
            return self._bound.step.executable.program

    def read(self, name: str) -> Array:
        """A copy of a weight, or of its state `weight/stage/slot`."""
        with self._lock:
            return self.runtime.read(name)

    def write(self, name: str, value: Any) -> None:
        """Replace the value of a weight, or of its state `weight/stage/slot`."""
        with self._lock:
            self.runtime.write(name, value)

    def substitute(self, values: Mapping[Node, Node]) -> None:
        with self._lock:
            self.runtime.substitute(values)

    def restore(self) -> None:
        with self._lock:
            self.runtime.restore()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stepper cannot be pickled or copied: use its save and load.")

    def _refuse_midway(self, action: str) -> None:
        if self._accumulator.count:
            raise StructureError(
                f"Cannot {action} while {self._accumulator.count} micro-batches are accumulated: "
                "call step or discard first."
            )

    def _step_on_accumulated(
        self, grads: Tensors | None, masks: Tensors | None, inputs: Inputs
    ) -> dict[str, Any]:
        accumulator, bound = self._accumulator, self._bound
        if grads is not None:
            # A sum cannot be undone, so what would refuse the step must do so first.
            if bound.step.runtime.originals:
                raise StructureError("The weights are swapped for their averages: restore them.")
            parts = zip(bound.step.specs, one_for_each(bound.names, grads), strict=True)
            for (spec, grad), mask in zip(parts, self._masks(masks), strict=True):
                if mask is not None:
                    form_of(spec, grad, mask, bound.options)
                    checked_feed(Graph().input(spec.shape[:1], bool, f"mask of {spec.name}"), mask)
            pairs = zip(bound.step.weights, one_for_each(bound.names, grads), strict=True)
            bound.step.further_feeds(inputs, {w for w, grad in pairs if grad is not None})
            self.accumulate(grads)
        if not accumulator.count:
            raise InputError("step needs gradients, unless some were given to accumulate.")
        with accumulator.cleared_if_interrupted():
            report = self._step([accumulator.totals(bound.names)], masks, accumulator.count, inputs)
            accumulator.clear()
        return report

    def _masks(self, masks: Tensors | None) -> list[Any]:
        names = self._bound.names
        return [None] * len(names) if masks is None else one_for_each(names, masks, "masks")

    def _step(
        self, parts: list[list[Any]], masks: Tensors | None, count: int, inputs: Inputs
    ) -> dict[str, Any]:
        """The general step: finds the form of each gradient, and the step for them."""
        bound = self._bound
        specs = []
        values: list[Any] = []
        for spec, mask, *terms in zip(bound.step.specs, self._masks(masks), *parts, strict=True):
            given = [term for term in terms if term is not None]
            if len(terms) > 1 and given:
                terms = summands(spec, terms, given)
            form = form_of(spec, terms[0], mask, bound.options, len(terms))
            specs.append(spec if form == spec.form else spec._replace(form=form))
            values += feeds_for(spec, form, terms)
            if form.mask is not None:
                values.append(np.ones(form.mask, bool) if mask is None else mask)
        divisor = self._parts if count > 1 else bound.step.parts
        if specs != bound.step.specs or divisor is not bound.step.parts:
            bound.rebuild(specs, divisor)
        self._plain_step = None
        self._parts.assign(float(count))
        report = bound.step.run(values, inputs)
        if count == 1 and len(values) == len(specs):
            self._plain_step = bound.step
        return report


def bind(
    optimizer: Optimizer,
    params: Tensors,
    *,
    device: Any = None,
    threads: int | None = None,
    target: Target | str | None = None,
    duplicates: str | Mapping[Any, str] = "sum",
    unlisted: str | Mapping[Any, str] = "skip",
    report: str | Iterable[str] = (),
) -> Stepper:
    """Prepare to update `params`, a list or a dict of NumPy or pyopencl arrays, in place.

    Dicts, lists and tuples may be nested. Each array is named by its path, as in "blocks/0/w".
    NumPy arrays are stepped on the CPU and pyopencl arrays on their own queue, unless `device`
    says otherwise; it, `threads` and `target` are those of `Runtime`. `duplicates` and `unlisted`
    are those of `Graph.sparse_input`, for all tables or by name. `report` names values that a rule
    exposes for each weight, which `step` then returns as well.
    """
    options = Options.checked(device, threads, target, report, duplicates, unlisted)
    return Stepper(optimizer, params, options)
