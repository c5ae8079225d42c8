"""All that a compiled step depends on in a weight and its gradient."""

from typing import Any, NamedTuple

import numpy as np

from symopt.binding.layout import Order
from symopt.graph.node import DType, Shape
from symopt.graph.ranks import Spread
from symopt.graph.sparse import SparseRows


class GradientForm(NamedTuple):
    dtype: DType
    sparse: tuple[str, str] | None = None  # what is done about duplicates, and unlisted rows
    mask: Shape | None = None
    terms: int = 1  # dense gradients that are added up
    outer: bool = False  # an `Outer`, and with `sparse` its rows as a second input


class WeightSpec(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    order: Order | None
    form: GradientForm
    spread: Spread | None = None

    def dense_form(self, dtype: DType, masked: bool, terms: int = 1) -> GradientForm:
        """The form for a dense gradient: the present one if it can take it.

        A masked form takes it with every row marked, and a sparse one as `all_rows`, so gradients
        that alternate build nothing.
        """
        is_sparse = self.form.sparse and not self.form.outer
        if is_sparse and (dtype, masked, terms) == (self.form.dtype, False, 1):
            return self.form
        masked = masked or self.form.mask is not None
        return GradientForm(dtype, None, self.shape[:1] if masked else None, terms)

    def all_rows(self, dense: Any) -> SparseRows:
        return SparseRows(np.arange(self.shape[0]), dense)
