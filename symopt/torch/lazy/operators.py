"""The operators that keep a gradient lazy: views, copies, sums, scaling and norms."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from symopt.torch.lazy.factors import Factors, factor_dtype
from symopt.torch.lazy.gradient import Contents, LazyGradient, Shortcut, written_out


def shortcut(*names: str) -> Callable[[Shortcut], Shortcut]:
    def register(function: Shortcut) -> Shortcut:
        LazyGradient.shortcuts.update({f"aten::{name}": function for name in names})
        return function

    return register


def lazy(factors: Factors, dtype: torch.dtype) -> Tensor:
    if factors.is_cheaper():
        return LazyGradient(Contents(factors), dtype)
    return factors.dense().to(dtype)


def _factors(value: Any) -> Factors | None:
    return value.factors if isinstance(value, LazyGradient) else None


def _like(grad: LazyGradient, factors: Factors, dtype: torch.dtype) -> Tensor:
    """A new tensor with the strides of `grad`, which autograd would otherwise copy it to get."""
    result = LazyGradient(Contents(grad.contents.value), dtype, grad.is_transposed)
    result.replace(factors)
    return result


def _view(grad: LazyGradient, transposes: bool) -> Any:
    if isinstance(grad.contents.value, Tensor):
        return NotImplemented
    arguments = grad.contents, grad.dtype, grad.is_transposed != transposes
    if not torch.is_inference_mode_enabled():
        return LazyGradient(*arguments)
    with torch.inference_mode(grad.is_inference()):  # a view is of the same kind as its base
        return LazyGradient(*arguments)


@shortcut("detach", "alias")
def _alias(func: Any, grad: LazyGradient) -> Any:
    return _view(grad, False)


@shortcut("t", "transpose.int")
def _transpose(func: Any, grad: LazyGradient, *axes: int) -> Any:
    is_swap = not axes or {*axes} in ({0, 1}, {-2, -1}, {0, -1}, {-2, 1})
    return _view(grad, True) if is_swap else NotImplemented


@shortcut("permute")
def _permute(func: Any, grad: LazyGradient, axes: list[int]) -> Any:
    return _view(grad, True) if list(axes) == [1, 0] else NotImplemented


@shortcut("clone", "_to_copy")
def _copy(func: Any, grad: LazyGradient, dtype: Any = None, **options: Any) -> Any:
    factors, dtype = grad.factors, dtype or grad.dtype
    usual = (None, False, grad.device, torch.strided, torch.preserve_format)
    if factors is None or dtype not in (grad.dtype, factors.dtype):
        return NotImplemented
    is_usual = all(value in usual for value in options.values())
    return _like(grad, factors, dtype) if is_usual else NotImplemented


def _number(value: Any, like: Tensor) -> float | None:
    """`value`, if it is one real number that leaves the shape and dtype of `like` as they are."""
    if type(value) is Tensor and value.numel() == 1 and value.is_cpu and not value.is_complex():
        is_neutral = value.ndim == 0 or (value.ndim <= 2 and value.dtype == like.dtype)
        return float(value.item()) if is_neutral else None
    return float(value) if isinstance(value, int | float) else None


def _scale(grad: Any, by: Any, divides: bool, in_place: bool) -> Any:
    factors = _factors(grad)
    if factors is None or not (number := _number(by, grad)):
        return NotImplemented
    if (factors := factors.scaled(1 / number if divides else number)) is None:
        return NotImplemented
    if not in_place:
        return _like(grad, factors, grad.dtype)
    grad.replace(factors)
    return grad


@shortcut(*(f"{op}.{by}" for op in ("mul", "mul_", "div", "div_") for by in ("Tensor", "Scalar")))
def _multiply(func: Any, first: Any, second: Any) -> Any:
    name = func.name()
    if name == "aten::mul.Tensor" and isinstance(second, LazyGradient):
        first, second = second, first
    return _scale(first, second, "div" in name, "_" in name)


@shortcut("neg", "neg_")
def _negate(func: Any, grad: LazyGradient) -> Any:
    return _scale(grad, -1, False, "_" in func.name())


@shortcut("zero_")
def _zero(func: Any, grad: LazyGradient) -> Any:
    if (factors := grad.factors) is None:
        return NotImplemented
    grad.replace(factors.zeroed())
    return grad


@shortcut("add.Tensor", "add_.Tensor")
def _add(func: Any, first: Any, second: Any, alpha: Any = 1) -> Any:
    in_place = "_" in func.name()
    if not in_place and alpha == 1 and _factors(second) is None:
        first, second = second, first
    added = _factors(second)
    if added is None or not isinstance(first, Tensor) or isinstance(alpha, complex):
        return NotImplemented
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return NotImplemented
    if (added := added.scaled(alpha)) is None:
        return NotImplemented
    if isinstance(first, LazyGradient) and (own := first.factors) is not None:
        if not in_place:
            return _like(first, own.plus(added), first.dtype)
        first.replace(own.plus(added))
        return first
    dense = written_out(first)
    if type(dense) is not Tensor or dense.layout != torch.strided or dense.dtype != added.dtype:
        return NotImplemented
    total = added.add_to(dense if in_place else dense.clone())
    return first if in_place else total


@shortcut("cat")
def _stack_rows(func: Any, parts: list[Tensor], dim: int = 0) -> Any:
    """The gradient of a packed projection whose parts were used on different inputs."""
    found = [factors for part in parts if (factors := _factors(part)) is not None]
    if dim or len(found) < len(parts) or len({(p.shape[1], p.dtype) for p in parts}) > 1:
        return NotImplemented
    *starts, height = accumulate((factors.shape[0] for factors in found), initial=0)
    padded = (factors.padded(start, height) for factors, start in zip(found, starts, strict=True))
    return lazy(reduce(Factors.plus, padded), parts[0].dtype)


@shortcut("linalg_vector_norm")
def _norm(
    func: Any,
    grad: LazyGradient,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    factors = grad.factors
    if factors is None or ord != 2 or list(dim or (0, 1)) not in ([0, 1], [-2, -1]):
        return NotImplemented
    if (
        dtype not in (None, grad.dtype, factor_dtype(grad.dtype))
        or (norm := factors.norm()) is None
    ):
        return NotImplemented
    result = torch.scalar_tensor(norm, dtype=torch.float64, device=grad.device)
    return result.to(dtype or grad.dtype).view((1, 1) if keepdim else ())


def _each(operator: Any, func: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    results = [operator(tensor, *args, **kwargs) for tensor in tensors]
    return results if operator is torch.linalg.vector_norm else None


shortcut("_foreach_norm.Scalar")(partial(_each, torch.linalg.vector_norm))
shortcut("_foreach_mul_.Tensor", "_foreach_mul_.Scalar")(partial(_each, Tensor.mul_))
shortcut("_foreach_div_.Tensor", "_foreach_div_.Scalar")(partial(_each, Tensor.div_))
shortcut("_foreach_zero_")(partial(_each, Tensor.zero_))


@shortcut("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(func: Any, grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """What GradScaler calls. A gradient that may not be finite is written out for it to judge."""
    others = []
    for grad in grads:
        factors = _factors(grad)
        if factors is not None and factors.bound() < torch.finfo(grad.dtype).max:
            grad.mul_(inverse.item())
        else:
            others.append(written_out(grad))
    if others:
        func(others, found_inf, inverse)
