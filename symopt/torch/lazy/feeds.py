"""Factors in the form that a step takes them."""

from typing import Any

from symopt.binding.specs import GradientForm
from symopt.graph.outer import Outer
from symopt.graph.sparse import SparseRows
from symopt.torch.lazy.gradient import LazyGradient
from symopt.torch.tensors import FLOATS

# The gradient is that of a dense table: rows that were not looked up step on zero.
_AS_DENSE = ("sum", "zero")


def lazy_form(grad: Any) -> GradientForm | None:
    """The form that takes `grad` without writing it out, if it is still factors."""
    if not isinstance(grad, LazyGradient) or (factors := grad.factors) is None:
        return None
    rows = None if factors.rows is None else _AS_DENSE
    return GradientForm(FLOATS[factors.dtype], rows, outer=factors.product is not None)


def lazy_feeds(grad: Any) -> list[Any]:
    """A value for each input of its `lazy_form`."""
    pairs = (Outer, grad.factors.product), (SparseRows, grad.factors.rows)
    return [kind(pair[0].numpy(), pair[1].numpy()) for kind, pair in pairs if pair is not None]
