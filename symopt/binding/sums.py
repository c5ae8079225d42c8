"""Gradients that come in parts: from several workers, or from several micro-batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from symopt.binding.arrays import dtype_of, form_of
from symopt.binding.options import Options
from symopt.binding.specs import GradientForm, WeightSpec
from symopt.errors import InputError
from symopt.graph.functions import where
from symopt.graph.graph import Graph
from symopt.graph.node import FLOAT32, FLOAT64, DType
from symopt.graph.outer import Outer, formed, most_tokens
from symopt.graph.settings import Setting
from symopt.graph.sparse import SparseRows
from symopt.runtime.feeds import checked_feed, feed_on_host
from symopt.runtime.profile import resident


def summands(spec: WeightSpec, terms: list[Any], given: list[Any]) -> list[Any]:
    """Several workers' gradients as one list of rows, or as dense arrays with none missing."""
    if all(isinstance(term, Outer) for term in given):
        return [_joined_factors([_checked_factors(spec, term) for term in given])]
    terms = [formed(_checked_factors(spec, x)) if isinstance(x, Outer) else x for x in terms]
    given = [term for term in terms if term is not None]
    sparse = [term for term in given if isinstance(term, SparseRows)]
    if sparse and len(sparse) < len(given):
        raise _mixed_error(spec)
    if sparse:
        return [_joined_rows([_checked_rows(spec, rows) for rows in sparse])]
    if len(given) == len(terms):
        return terms
    zeros = np.zeros(spec.shape, dtype_of(spec, given[0]))
    return [zeros if term is None else term for term in terms]


def _checked_rows(spec: WeightSpec, rows: SparseRows) -> SparseRows:
    """`rows` on the host, with flat indices that are in range."""
    dtype = dtype_of(spec, rows.values)
    node = Graph().sparse_input(spec.shape, dtype, f"gradient of {spec.name}")
    checked: SparseRows = feed_on_host(node, checked_feed(node, rows))
    return checked


def _joined_rows(parts: Sequence[SparseRows]) -> SparseRows:
    """The sum of checked sparse gradients: a step adds the rows that repeat, in this order."""
    indices = np.concatenate([part.indices for part in parts], dtype=np.int64, casting="unsafe")
    dtype = _common({part.values.dtype for part in parts})
    return SparseRows(indices, np.concatenate([part.values for part in parts], dtype=dtype))


def _checked_factors(spec: WeightSpec, outer: Outer) -> Outer:
    form = form_of(spec, outer, None, Options())
    node = Graph().outer_input(spec.shape, form.dtype, f"gradient of {spec.name}")
    checked = feed_on_host(node, checked_feed(node, Outer(outer.left, outer.right)))
    rows = None if outer.rows is None else _checked_rows(spec, outer.rows)
    return Outer(checked.left, checked.right, rows)


def _joined_factors(parts: Sequence[Outer]) -> Outer:
    """A sum of products is one product with all of their tokens. It is a copy."""
    dtype = _common({part.left.dtype for part in parts})
    sides = ([part.left for part in parts], [part.right for part in parts])
    left, right = (np.concatenate(side, dtype=dtype) for side in sides)
    rows = [part.rows for part in parts if part.rows is not None]
    return Outer(left, right, _joined_rows(rows) if rows else None)


def _common(dtypes: set[DType]) -> DType:
    return dtypes.pop() if len(dtypes) == 1 else FLOAT64 if FLOAT64 in dtypes else FLOAT32


def _mixed_error(spec: WeightSpec) -> InputError:
    return InputError(f"The gradient of {spec.name!r} is SparseRows in some parts only.")


class Accumulator:
    """Sums of micro-batches. Dense ones are added in float32 or float64, in one compiled pass."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.count = 0
        self._sums: dict[str, Any] = {}  # kept from step to step, as memory to use again
        self._filled: set[str] = set()
        self._rows: dict[str, list[SparseRows]] = {}
        self._factors: dict[str, Outer] = {}
        self._forms: dict[str, GradientForm] = {}
        self._is_first: dict[str, Setting] = {}
        self._step: Any = None

    def add(self, specs: list[WeightSpec], grads: list[Any]) -> None:
        rows, dense, factors = {}, {}, dict(self._factors)
        for spec, grad in zip(specs, grads, strict=True):
            if grad is not None and (isinstance(grad, Outer) or spec.name in factors):
                grad = self._with_factors(spec, grad, factors.pop(spec.name, None))
            if isinstance(grad, Outer):
                factors[spec.name] = grad
            elif isinstance(grad, SparseRows):
                checked = _checked_rows(spec, grad)
                rows[spec.name] = SparseRows(checked.indices.copy(), checked.values.copy())
            elif grad is not None:
                dense[spec] = grad
            if (
                spec.name in (self._filled if spec.name in rows else self._rows)
                and grad is not None
            ):
                raise _mixed_error(spec)
        self._add_dense(specs, dense)
        self._filled.update(spec.name for spec in dense)
        for name, part in rows.items():
            self._rows.setdefault(name, []).append(part)
        self._factors = factors
        self.count += 1

    def _with_factors(self, spec: WeightSpec, grad: Any, earlier: Outer | None) -> Any:
        """The sum stays a pair of factors for as long as they are smaller than their product."""
        if isinstance(grad, SparseRows):
            raise _mixed_error(spec)
        if isinstance(grad, Outer):
            total = _joined_factors([*filter(None, [earlier]), _checked_factors(spec, grad)])
            is_thin = len(total.left) <= most_tokens(*spec.shape) and spec.name not in self._filled
            return total if is_thin else formed(total)
        assert earlier is not None
        node = Graph().input(spec.shape, dtype_of(spec, grad), f"gradient of {spec.name}")
        return formed(earlier) + feed_on_host(node, checked_feed(node, grad))

    def totals(self, names: list[str]) -> list[Any]:
        rows = {name: _joined_rows(parts) for name, parts in self._rows.items()} | self._factors
        return [self._sums[name] if name in self._filled else rows.get(name) for name in names]

    def rename(self, former: Mapping[str, str]) -> None:
        """Keep only the sums of these weights, each given with the name that it had."""

        def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: values[old] for name, old in former.items() if old in values}

        filled = {name for name, old in former.items() if old in self._filled}
        vars(self).update(
            _sums=renamed(self._sums),
            _rows=renamed(self._rows),
            _factors=renamed(self._factors),
            _filled=filled,
            _forms={},
        )

    def clear(self) -> None:
        vars(self).update(count=0, _filled=set(), _rows={}, _factors={})

    @contextmanager
    def cleared_if_interrupted(self) -> Iterator[None]:
        """After Ctrl-C there is no telling whether a micro-batch was added, or a step taken."""
        try:
            yield
        except KeyboardInterrupt:
            self.clear()
            raise

    def _add_dense(self, specs: list[WeightSpec], dense: dict[WeightSpec, Any]) -> None:
        if not dense:
            return
        forms = {spec.name: GradientForm(dtype_of(spec, grad)) for spec, grad in dense.items()}
        if not forms.items() <= self._forms.items():
            self._build(specs, self._forms | forms)
        by_name = {spec.name: grad for spec, grad in dense.items()}
        for name, flag in self._is_first.items():
            flag.assign(float(name not in self._filled))
        self._step.run([by_name.get(name) for name in self._forms])

    def _build(self, specs: list[WeightSpec], forms: dict[str, GradientForm]) -> None:
        graph, by_name = Graph(), {spec.name: spec for spec in specs}
        forms = {name: form for name, form in forms.items() if name in by_name}
        runtime = self._options.runtime(graph)
        is_first, updates = {name: Setting(name, 1.0) for name in forms}, []
        for name, form in forms.items():
            spec = by_name[name]
            dtype = FLOAT64 if spec.dtype == FLOAT64 else FLOAT32
            if name not in self._sums:
                self._sums[name] = resident(runtime.device, np.zeros(spec.shape, dtype))
            total = graph.zeros(spec.shape, self._sums[name].dtype, f"sum for {name}")
            grad = graph.input(spec.shape, form.dtype, f"gradient of {name}")
            runtime.attach(total, self._sums[name])
            updates.append(
                graph.update(total, where(graph.hyper(is_first[name]) > 0, grad, total + grad))
            )
        vars(self).update(_step=runtime.compile(updates), _forms=forms, _is_first=is_first)
