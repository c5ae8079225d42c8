"""Gradients that come in parts: from several workers, or from several micro-batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from symopt.binding.arrays import dtype_of
from symopt.binding.plan import Form, Options, Slot
from symopt.errors import InputError
from symopt.graph.functions import where
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT32, FLOAT64
from symopt.graph.settings import Setting
from symopt.graph.sparse import SparseRows
from symopt.runtime.feeds import checked_feed, feed_on_host
from symopt.runtime.profile import resident


def summands(slot: Slot, terms: list[Any], given: list[Any]) -> list[Any]:
    """Several workers' gradients as one list of rows, or as dense arrays with none missing."""
    sparse = [term for term in given if isinstance(term, SparseRows)]
    if sparse and len(sparse) < len(given):
        raise _mixed_error(slot)
    if sparse:
        return [_joined_rows([_checked_rows(slot, rows) for rows in sparse])]
    if len(given) == len(terms):
        return terms
    zeros = np.zeros(slot.shape, dtype_of(slot, given[0]))
    return [zeros if term is None else term for term in terms]


def _checked_rows(slot: Slot, rows: SparseRows) -> SparseRows:
    """`rows` on the host, with flat indices that are in range."""
    dtype = dtype_of(slot, rows.values)
    node = Graph().sparse_input(slot.shape, dtype, f"gradient of {slot.name}")
    checked: SparseRows = feed_on_host(node, checked_feed(node, rows))
    return checked


def _joined_rows(parts: Sequence[SparseRows]) -> SparseRows:
    """The sum of checked sparse gradients: a step adds the rows that repeat, in this order."""
    indices = np.concatenate([part.indices for part in parts], dtype=np.int64, casting="unsafe")
    dtypes = {part.values.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT64 if FLOAT64 in dtypes else FLOAT32
    return SparseRows(indices, np.concatenate([part.values for part in parts], dtype=dtype))


def _mixed_error(slot: Slot) -> InputError:
    return InputError(f"The gradient of {slot.name!r} is SparseRows in some parts only.")


class Accumulator:
    """Sums of micro-batches. Dense ones are added in float32 or float64, in one compiled pass."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.count = 0
        self._sums: dict[str, Any] = {}  # kept from step to step, as memory to use again
        self._filled: set[str] = set()
        self._rows: dict[str, list[SparseRows]] = {}
        self._forms: dict[str, Form] = {}
        self._is_first: dict[str, Setting] = {}
        self._step: Any = None

    def add(self, slots: list[Slot], grads: list[Any]) -> None:
        rows, dense = {}, {}
        for slot, grad in zip(slots, grads, strict=True):
            if isinstance(grad, SparseRows):
                checked = _checked_rows(slot, grad)
                rows[slot.name] = SparseRows(checked.indices.copy(), checked.values.copy())
            elif grad is not None:
                dense[slot] = grad
            if (
                slot.name in (self._filled if slot.name in rows else self._rows)
                and grad is not None
            ):
                raise _mixed_error(slot)
        self._add_dense(slots, dense)
        self._filled.update(slot.name for slot in dense)
        for name, part in rows.items():
            self._rows.setdefault(name, []).append(part)
        self.count += 1

    def totals(self, names: list[str]) -> list[Any]:
        rows = {name: _joined_rows(parts) for name, parts in self._rows.items()}
        return [self._sums[name] if name in self._filled else rows.get(name) for name in names]

    def clear(self) -> None:
        vars(self).update(count=0, _filled=set(), _rows={})

    @contextmanager
    def cleared_if_interrupted(self) -> Iterator[None]:
        """After Ctrl-C there is no telling whether a micro-batch was added, or a step taken."""
        try:
            yield
        except KeyboardInterrupt:
            self.clear()
            raise

    def _add_dense(self, slots: list[Slot], dense: dict[Slot, Any]) -> None:
        if not dense:
            return
        forms = {slot.name: Form(dtype_of(slot, grad)) for slot, grad in dense.items()}
        if not forms.items() <= self._forms.items():
            self._build(slots, self._forms | forms)
        by_name = {slot.name: grad for slot, grad in dense.items()}
        for name, flag in self._is_first.items():
            flag.assign(float(name not in self._filled))
        self._step.run([by_name.get(name) for name in self._forms])

    def _build(self, slots: list[Slot], forms: dict[str, Form]) -> None:
        graph, by_name = Graph(), {slot.name: slot for slot in slots}
        forms = {name: form for name, form in forms.items() if name in by_name}
        runtime = self._options.runtime(graph)
        is_first, updates = {name: Setting(name, 1.0) for name in forms}, []
        for name, form in forms.items():
            slot = by_name[name]
            dtype = FLOAT64 if slot.dtype == FLOAT64 else FLOAT32
            if name not in self._sums:
                self._sums[name] = resident(runtime.device, np.zeros(slot.shape, dtype))
            total = graph.zeros(slot.shape, self._sums[name].dtype, f"sum for {name}")
            grad = graph.input(slot.shape, form.dtype, f"gradient of {name}")
            runtime.attach(total, self._sums[name])
            updates.append(
                graph.update(total, where(graph.hyper(is_first[name]) > 0, grad, total + grad))
            )
        vars(self).update(_step=runtime.compile(updates), _forms=forms, _is_first=is_first)
