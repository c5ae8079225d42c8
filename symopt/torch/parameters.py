"""The parameters that a step takes, and their gradients in the form that it takes them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from symopt.binding.layout import Order, memory_order
from symopt.binding.specs import GradientForm, WeightSpec
from symopt.errors import InputError
from symopt.graph.ranks import Spread
from symopt.graph.sparse import SparseRows
from symopt.graph.tensor import Array
from symopt.torch import places
from symopt.torch.distributed import spread_of
from symopt.torch.lazy.feeds import lazy_feeds, lazy_form
from symopt.torch.lazy.gradient import written_out
from symopt.torch.places import IN_HOST_MEMORY, Place
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.tensors import (
    FLOATS,
    copy_of,
    is_direct,
    is_distributed,
    local,
    overlaps,
    read_only,
    real,
    require_memory,
)


class SeveralDevicesError(InputError):
    """One binding takes the parameters of one place."""


@dataclass(eq=False)
class Parameter:
    tensor: Tensor
    name: str
    group: int
    array: Any  # the real numbers that the step updates
    place: Place = IN_HOST_MEMORY
    spread: Spread | None = None
    buffer: Tensor | None = None  # holds `array`, if that is copied in and out at each step
    turn: int = 0  # parameters that share memory are updated one after another, as in torch
    is_placeholder: bool = False  # it holds no element, and is not the user's

    def __str__(self) -> str:
        return f"parameter {self.name!r}"

    def spec(self, form: GradientForm | None) -> WeightSpec:
        shape, dtype = self.array.shape, self.array.dtype
        order = memory_order(shape, self.array.strides, dtype.itemsize)
        return WeightSpec(self.name, shape, dtype, order, form or GradientForm(dtype), self.spread)

    def local_grad(self) -> Tensor | None:
        tensor: Any = self.tensor
        grad = tensor.grad
        if is_distributed(grad) and grad.placements != tensor.placements:
            grad = grad.redistribute(placements=tensor.placements)
        return local(grad)

    def form(
        self, spec: WeightSpec, grad: Tensor, masked: bool, group: ParamGroup, recipe: Recipe
    ) -> GradientForm:
        dtype = FLOATS.get(grad.dtype.to_real())
        if dtype is None or grad.is_complex() != self.tensor.is_complex():
            raise InputError(f"The gradient of {self} has dtype {grad.dtype}.")
        if grad.layout is torch.strided:
            if recipe.sparse_only:
                raise RuntimeError(
                    "SparseAdam does not support dense gradients, please consider Adam instead"
                )
            if not (masked or spec.order) and (lazy := lazy_form(grad)):
                return lazy
            return spec.dense_form(dtype, masked)
        if masked:
            raise InputError(f"The {self} has both a sparse gradient and a mask: give one of them.")
        if grad.is_sparse and grad.sparse_dim() == 1:
            return GradientForm(dtype, recipe.sparse_modes(self.name, group))
        return GradientForm(dtype, mask=spec.shape if recipe.sparse_only else None)

    def feeds(
        self, spec: WeightSpec, order: Order | None, grad: Any, mask: Tensor | None
    ) -> list[Any]:
        """The gradient as factors, `SparseRows` or a contiguous tensor, and then any mask."""
        what, form, place = f"The gradient of {self}", spec.form, self.place
        if grad.device != place.device:
            raise InputError(
                f"{what} is on the device {str(grad.device)!r}, not {str(place.device)!r}."
            )
        shape = spec.shape[:-1] if grad.is_complex() else spec.shape
        if grad.shape != shape:
            raise InputError(f"{what} has shape {tuple(grad.shape)}, not {shape}.")
        if form == lazy_form(grad):
            return lazy_feeds(grad)
        grad = written_out(grad)
        if form.sparse and grad.is_sparse:
            # torch's documented way to read a sparse tensor without sorting it
            return [place.rows(grad._indices(), grad._values(), shape, what)]
        if form.sparse:
            every_row = torch.arange(shape[0], device=place.device)
            return [SparseRows(place.values(every_row, what), place.values(grad, what))]
        if grad.layout is not torch.strided and form.mask is not None:
            mask = torch.zeros(form.mask, dtype=torch.bool, device=place.device)
            mask[tuple(grad.to_sparse_coo().coalesce().indices())] = True
        packed = real(grad if is_direct(grad) else copy_of(grad, what, place.device))
        require_memory(packed, what)
        packed = (packed if order is None else packed.permute(order)).contiguous()
        if form.mask is None:
            return [packed]
        if mask is None:
            mask = torch.ones(form.mask, dtype=torch.bool, device=place.device)
        mask = torch.as_tensor(local(mask), device=place.device)
        return [packed, place.values(mask, f"The mask of {self}")]


def select(
    groups: list[ParamGroup], recipe: Recipe, known: Collection[Tensor]
) -> tuple[list[Parameter], list[Tensor]]:
    """The parameters to build a step for, and those that need another if they get a gradient.

    As in torch, nothing is held against a parameter until it has a gradient.
    """
    named, configured = names_of(groups), recipe.core.groups.names()
    needed = {t for t, (name, _) in named.items() if t.grad is not None or name in configured}
    faults: dict[Tensor, InputError] = {}
    usable = []
    for tensor, (name, group) in named.items():
        if tensor in needed or tensor in known or (tensor.requires_grad and not is_lazy(tensor)):
            try:
                usable.append(_parameter(tensor, name, group, recipe))
            except InputError as error:
                faults[tensor] = error.with_traceback(None)
    if len(devices := {each.place: str(each.place.device) for each in usable}) > 1:
        raise SeveralDevicesError(
            f"The parameters are on the devices {sorted(devices.values())}, each with a step of "
            "its own. This needs them on one device."
        )
    direct = [each for each in usable if each.buffer is None]
    for each, locked in zip(direct, read_only([local(p.tensor) for p in direct]), strict=True):
        if locked or 0 in _long_strides(each.array):
            cause = "is read-only" if locked else "has elements that share one place in memory"
            faults[each.tensor] = InputError(f"The {each} {cause}. Give it a clone as its data.")
    _separate([each for each in direct if each.tensor not in faults], recipe, needed, faults)
    for tensor in filter(needed.__contains__, faults):
        raise InputError(*faults[tensor].args)
    chosen = [each for each in usable if each.tensor not in faults]
    taken = {each.tensor for each in chosen}
    place = next(iter(devices), IN_HOST_MEMORY)
    return _placeholders(len(groups), recipe, place) + chosen, [t for t in named if t not in taken]


def _parameter(tensor: Tensor, name: str, group: int, recipe: Recipe) -> Parameter:
    what, held = f"The parameter {name!r}", local(tensor)
    place = places.place_of(held, recipe.options, what)
    if held.layout is not torch.strided or held.dtype.to_real() not in FLOATS:
        raise InputError(
            f"{what} has dtype {held.dtype} and layout {held.layout}, but symopt updates dense "
            "tensors of 16, 32 or 64 bits. Use torch.optim for it."
        )
    buffer = None if is_direct(held) else copy_of(held, what, place.device)
    array = place.array(held if buffer is None else buffer, what)
    return Parameter(
        tensor, name, group, array, place, spread_of(tensor, what, recipe.partition), buffer
    )


def _long_strides(array: Array) -> list[int]:
    pairs = zip(array.shape, array.strides, strict=True)
    return [stride for length, stride in pairs if length > 1 and array.size]


def _separate(
    parameters: list[Parameter],
    recipe: Recipe,
    needed: Collection[Tensor],
    faults: dict[Tensor, InputError],
) -> None:
    """Give each parameter that shares memory with an earlier one a later turn, or a fault."""
    for first, second in overlaps([each.array for each in parameters]):
        earlier, later = parameters[first], parameters[second]
        if recipe.is_drop_in:
            later.turn = max(later.turn, earlier.turn + 1)
        elif earlier.tensor not in faults and later.tensor not in faults:
            faults[later.tensor if earlier.tensor in needed else earlier.tensor] = InputError(
                f"The {later} shares memory with the {earlier}. To tie them, use one Parameter "
                "in both places."
            )
    for each in parameters:
        if each.turn:
            each.buffer = copy_of(local(each.tensor), f"The {each}", each.place.device)
            each.array = each.place.array(each.buffer, f"The {each}")


def _placeholders(groups: int, recipe: Recipe, place: Place) -> list[Parameter]:
    """Every rank must take part in each group's reductions, whatever parameters it was given."""
    if recipe.partition is None:
        return []
    spread, empty = (
        Spread(recipe.partition),
        torch.empty(0, dtype=torch.float32, device=place.device),
    )
    array = place.array(empty, "A placeholder")
    return [
        Parameter(empty.clone(), f"<group {k}>", k, array, place, spread, is_placeholder=True)
        for k in range(groups)
    ]


def names_of(groups: list[ParamGroup]) -> Mapping[Tensor, tuple[str, int]]:
    """Each parameter once, with a name of its own and the number of its group."""
    named: dict[Tensor, tuple[str, int]] = {}
    taken: set[str] = set()
    for number, group in enumerate(groups):
        given = group.get("param_names") or ()
        for position, tensor in enumerate(group["params"]):
            if tensor not in named:
                name = str(given[position]) if position < len(given) else str(len(named))
                while name in taken or not name:
                    name += f"#{len(named)}"
                taken.add(name)
                named[tensor] = (name, number)
    return named
