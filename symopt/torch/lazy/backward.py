"""Has torch's own backward formulas return factors.

A node of the autograd graph is handed its output's gradient as an `OutputGradient`, and so the
product or the scatter that would make the weight's gradient comes here. The forward pass and what
it saves are torch's, and with them autocast, checkpointing and higher derivatives.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from symopt.torch.lazy.cost import Cost
from symopt.torch.lazy.factors import Factors, factor_dtype, new_matrix, private_copy
from symopt.torch.lazy.gradient import Contents, LazyGradient, written_out
from symopt.torch.lazy.operators import lazy, shortcut
from symopt.torch.tensors import FLOATS, is_direct

_transpose_lazily = LazyGradient.shortcuts["aten::t"]


class OutputGradient(LazyGradient):
    cost: Cost
    token_axis: int


def mark(cost: Cost, token_axis: int, grads: tuple[Any, ...]) -> tuple[Tensor] | None:
    """A node's pre-hook. While autograd records the backward pass, all is left to torch."""
    (grad,) = grads
    if torch.is_grad_enabled() or not _is_plain(grad):
        return None
    if unpack_dual(grad).tangent is not None:  # type: ignore[no-untyped-call]
        return None
    return (_marked(grad, cost, token_axis),)


def unmark(made: tuple[Any, ...], given: object) -> tuple[Any, ...] | None:
    """A node's hook. `addmm` hands its output's gradient on to an addend of the same shape."""
    return (made[0].dense(), *made[1:]) if type(made[0]) is OutputGradient else None


def _marked(grad: Tensor, cost: Cost, token_axis: int) -> Tensor:
    marked = OutputGradient(Contents(grad), grad.dtype)
    marked.cost, marked.token_axis = cost, token_axis
    return marked


def _is_plain(tensor: Any) -> bool:
    try:
        is_float = type(tensor) is Tensor and tensor.dtype in FLOATS
        return is_float and tensor.is_cpu and is_direct(tensor) and tensor.data_ptr() != 0
    except RuntimeError:  # under vmap, it has no memory of its own
        return False


@shortcut("t")
def _transpose(func: Any, grad: LazyGradient) -> Any:
    if type(grad) is OutputGradient and grad.ndim == 2:
        return _marked(grad.dense().t(), grad.cost, 1 - grad.token_axis)
    return _transpose_lazily(func, grad)


@shortcut("mm")
def _product(func: Any, first: Tensor, second: Tensor) -> Any:
    if type(first) is OutputGradient and first.token_axis == 1:
        cost = first.cost
    elif type(second) is OutputGradient and second.token_axis == 0:
        cost = second.cost
    else:
        return NotImplemented
    first, second = written_out(first), written_out(second)
    if not (_is_plain(first) and _is_plain(second)):
        return NotImplemented
    (rows, tokens), columns = first.shape, second.shape[1]
    if not cost.prefers_factors((rows, columns), tokens):
        return torch.mm(first, second, out=new_matrix((rows, columns), first.dtype))
    dtype = factor_dtype(first.dtype)
    product = private_copy(first.t(), dtype), private_copy(second, dtype)
    return LazyGradient(Contents(Factors((rows, columns), dtype, cost, product)), first.dtype)


@shortcut("embedding_dense_backward")
def _rows(
    func: Any, grad: Tensor, indices: Tensor, height: int, padding: int, by_frequency: bool
) -> Any:
    if type(grad) is not OutputGradient or type(indices) is not Tensor or by_frequency:
        return NotImplemented
    dtype, width = factor_dtype(grad.dtype), grad.shape[-1]
    indices = private_copy(indices, torch.int64).view(-1)
    values = private_copy(grad.dense(), dtype).view(-1, width)
    if padding >= 0:
        kept = indices != padding
        indices, values = indices[kept], values[kept]
    return lazy(Factors((height, width), dtype, grad.cost, rows=(indices, values)), grad.dtype)
