"""The lists and dicts of arrays that users give to `so.bind`, and the forms of their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symopt.binding.layout import memory_order
from symopt.binding.names import Names
from symopt.binding.options import Options
from symopt.binding.specs import GradientForm, WeightSpec
from symopt.errors import InputError, near_matches
from symopt.graph.coding import BFLOAT16, FLOAT16
from symopt.graph.node import FLOAT32, FLOAT64, DType
from symopt.graph.outer import Outer
from symopt.graph.sparse import SparseRows
from symopt.nesting import descendants, is_container
from symopt.runtime.feeds import is_device_array

FLOATS = (FLOAT32, FLOAT64, BFLOAT16, FLOAT16)


def named_arrays(params: Any) -> dict[str, Any]:
    """By their paths: a dict's arrays are named by their keys, and a list's by their positions."""
    if not isinstance(params, Mapping | Sequence) or isinstance(params, str):
        raise InputError(
            f"bind takes a list or a dict of arrays, such as [w] or {{'w': w}}, not "
            f"{type(params).__name__}. For a torch model, use symopt.torch."
        )
    named: dict[str, Any] = {}
    taken = set()
    for name, array in descendants(params):
        if name in taken:
            raise InputError(f"Two weights are named {name!r}.")
        taken.add(name)
        if name and is_container(array):
            continue
        if not (isinstance(array, np.ndarray) or is_device_array(array)) or np.ma.isMA(array):
            advice = " Use symopt.torch." if type(array).__module__.startswith("torch") else ""
            raise InputError(
                f"The weight {name!r} is a {type(array).__name__}, which cannot be updated in "
                f"place: pass a NumPy or pyopencl array.{advice}"
            )
        if array.dtype not in FLOATS:
            raise InputError(
                f"The weight {name!r} has dtype {array.dtype}; weights are float32, float64, "
                "bfloat16 or float16, in this machine's byte order."
            )
        if not getattr(array.flags, "writeable", True):
            raise InputError(f"The weight {name!r} is read-only, so it cannot be updated in place.")
        named[name] = array
    return named


def spec_of(name: str, array: Any, form: GradientForm | None) -> WeightSpec:
    order = memory_order(array.shape, array.strides, array.dtype.itemsize)
    return WeightSpec(name, array.shape, array.dtype, order, form or GradientForm(array.dtype))


def one_for_each(names: list[str], given: Any, what: str = "gradients") -> list[Any]:
    """A value for each name, from a list of all of them or a dict of some."""
    if isinstance(names, Names) and len(names.lengths) > 1:
        return names.gathered(given, what)
    if isinstance(given, Mapping):
        if list(given) == names:
            return list(given.values())
        values = dict.fromkeys(names)
        for key, value in given.items():
            if str(key) not in values:
                raise InputError(f"There is no weight {key!r}. {near_matches(key, names)}")
            values[str(key)] = value
        return list(values.values())
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise InputError(f"The {what} must be a list or a dict, not {type(given).__name__}.")
    if len(given) != len(names):
        raise InputError(
            f"Got {len(given)} {what} for {len(names)} weights. Give None to skip a weight."
        )
    return list(given)


def form_of(
    spec: WeightSpec, grad: Any, mask: Any, options: Options, terms: int = 1
) -> GradientForm:
    """The form that takes `grad`. What no form takes is left for the runtime to refuse."""
    if grad is None:
        return spec.form
    if isinstance(grad, Outer):
        if len(spec.shape) != 2:
            raise InputError(f"{spec.name!r} has shape {spec.shape}, but an Outer is a matrix.")
        has_rows = grad.rows is not None or (spec.form.outer and spec.form.sparse)
        rows = ("sum", "zero") if has_rows else None
        masked = mask is not None or spec.form.mask is not None
        return GradientForm(
            dtype_of(spec, grad.right), rows, spec.shape[:1] if masked else None, outer=True
        )
    if not isinstance(grad, SparseRows):
        return spec.dense_form(dtype_of(spec, grad), mask is not None, terms)
    if mask is not None:
        raise InputError(f"{spec.name!r} has both SparseRows and a mask: give one of them.")
    return GradientForm(dtype_of(spec, grad.values), options.sparse_modes(spec.name))


def feeds_for(spec: WeightSpec, form: GradientForm, terms: list[Any]) -> list[Any]:
    """A value for each input that `form` has for the gradient."""
    first = terms[0]
    if first is None:
        return [None] * (form.terms + (form.outer and form.sparse is not None))
    if form.outer and form.sparse:
        none = SparseRows([], np.zeros((0, spec.shape[1]), form.dtype))
        return [Outer(first.left, first.right), none if first.rows is None else first.rows]
    return [spec.all_rows(first)] if form.sparse and not isinstance(first, SparseRows) else terms


def dtype_of(spec: WeightSpec, values: Any) -> DType:
    """Lists and single numbers take the weight's dtype, or float32 if that is narrower."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and np.dtype(dtype.type) in FLOATS and spec.shape:
        return np.dtype(dtype.type)
    return FLOAT64 if spec.dtype == FLOAT64 else FLOAT32
