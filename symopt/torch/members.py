"""One parameter within a plan, and its gradient in the form that the plan takes."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from symopt.binding.layout import Order, memory_order
from symopt.binding.plan import Form, Slot
from symopt.errors import InputError
from symopt.graph.ranks import Spread
from symopt.graph.sparse import SparseRows
from symopt.torch.groups import ParamGroup
from symopt.torch.tensors import (
    FLOATS,
    as_array,
    is_distributed,
    local,
    real,
    require_cpu,
    require_memory,
    resolved,
)


class SparsePolicy(Protocol):
    _sparse_only: bool  # whether dense gradients are refused, and unlisted elements left alone

    def _sparse_modes(self, name: str, group: ParamGroup) -> tuple[str, str]: ...


@dataclass(eq=False)
class Member:
    param: Tensor
    name: str
    group: int
    spread: Spread | None
    is_stand_in: bool = False  # it holds no element, and is not the user's
    order: Order | None = None  # of its axes, if the step takes them as they lie in memory
    plain: tuple[Any, ...] | None = None  # the traits of a gradient that was used as it lay

    def __str__(self) -> str:
        return f"parameter {self.name!r}"

    def memory(self) -> Tensor:
        """The real numbers that this process updates."""
        tensor = local(self.param)
        require_cpu(tensor, f"The {self}")
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            raise InputError(f"The {self} is sparse or a lazy view; it must be a dense tensor.")
        tensor = real(tensor)
        if tensor.dtype not in FLOATS:
            raise InputError(f"The {self} has dtype {tensor.dtype}, which symopt cannot update.")
        return tensor

    def slot(self, form: Form | None) -> Slot:
        tensor = self.memory()
        shape, dtype = tuple(tensor.shape), FLOATS[tensor.dtype]
        order = memory_order(shape, tensor.stride())
        return Slot(self.name, shape, dtype, order, form or Form(dtype), self.spread)

    def local_grad(self) -> Tensor | None:
        param: Any = self.param
        grad = param.grad
        if is_distributed(grad) and grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)
        return None if grad is None else local(grad)

    def form(
        self, slot: Slot, grad: Tensor, masked: bool, group: ParamGroup, policy: SparsePolicy
    ) -> Form:
        dtype = FLOATS.get(grad.dtype.to_real())
        if dtype is None or grad.is_complex() != self.param.is_complex():
            raise InputError(f"The gradient of {self} has dtype {grad.dtype}.")
        if grad.layout is torch.strided:
            if policy._sparse_only:
                raise RuntimeError(
                    "SparseAdam does not support dense gradients, please consider Adam instead"
                )
            masked = masked or slot.form.mask is not None
            return Form(dtype, mask=slot.shape[:1] if masked else None)
        if masked:
            raise InputError(f"The {self} has both a sparse gradient and a mask: give one of them.")
        if grad.is_sparse and grad.sparse_dim() == 1:
            return Form(dtype, policy._sparse_modes(self.name, group))
        return Form(dtype, mask=slot.shape if policy._sparse_only else None)

    def feeds(self, form: Form, grad: Any, mask: Tensor | None) -> list[Any]:
        """The gradient as `SparseRows` or a packed tensor, and then its mask if it has one."""
        what = f"The gradient of {self}"
        require_cpu(grad, what)
        if grad.shape != local(self.param).shape:
            raise InputError(
                f"{what} has shape {tuple(grad.shape)}, not {tuple(local(self.param).shape)}."
            )
        if form.sparse:
            indices, values = grad._indices()[0], resolved(grad._values())
            return [SparseRows(as_array(indices, what), as_array(values, what))]
        if grad.layout is not torch.strided:
            grad = grad.to_sparse_coo().coalesce()
            if form.mask is not None:
                mask = torch.zeros(form.mask, dtype=torch.bool)
                mask[tuple(grad.indices())] = True
            grad = grad.to_dense()
        packed = resolved(grad)
        if packed.numel():
            require_memory(packed, what)
        packed = (packed if self.order is None else packed.permute(self.order)).contiguous()
        if form.mask is None:
            return [packed]
        mask = torch.ones(form.mask, dtype=torch.bool) if mask is None else local(mask)
        mask = torch.as_tensor(mask)
        require_cpu(mask, f"The mask of {self}")
        return [packed, as_array(mask, f"The mask of {self}")]


def traits(grad: Tensor) -> tuple[Any, ...] | None:
    """All that decides how a dense gradient is fed."""
    if grad.layout is not torch.strided:
        return None
    flags = (grad.is_cpu, grad.is_neg(), grad.is_conj())
    return type(grad), grad.dtype, grad.shape, grad.stride(), flags


def names_of(param_groups: list[ParamGroup]) -> dict[Tensor, tuple[str, int]]:
    """Each parameter once, with a name of its own and the number of its group."""
    named: dict[Tensor, tuple[str, int]] = {}
    taken: set[str] = set()
    for number, group in enumerate(param_groups):
        given = group.get("param_names", ())
        for position, param in enumerate(group["params"]):
            if param not in named:
                name = str(given[position]) if position < len(given) else str(len(named))
                while name in taken or not name:
                    name += f"#{len(named)}"
                taken.add(name)
                named[param] = (name, number)
    return named
