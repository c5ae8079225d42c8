"""Tests that nothing has changed, cheap enough to run on thousands of tensors at every step."""

from collections.abc import Iterable, Sequence
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

_size, _dtype, _is_cpu = attrgetter("nbytes"), attrgetter("dtype"), attrgetter("is_cpu")


def same_objects(objects: Iterable[object], known: Iterable[object]) -> bool:
    """The caller compares their numbers. `==` would compare the values of tensors."""
    return all(map(is_, objects, known))


def placement(tensors: Sequence[Tensor]) -> object:
    """Differs after any of the tensors has moved, or has changed its shape or strides in place."""
    return [list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.stride, _size)]


class Gradients:
    """Recognises dense gradients that lie as these do, wherever that is."""

    def __init__(self, grads: Sequence[Tensor]) -> None:
        self._traits = _traits(grads)

    def addresses(self, grads: Sequence[Tensor]) -> Any:
        """None if any of them differs."""
        try:
            addresses = list(map(Tensor.data_ptr, grads))
        except RuntimeError:  # from a sparse tensor
            return None
        return addresses if all(addresses) and _traits(grads) == self._traits else None


def _traits(grads: Sequence[Tensor]) -> object:
    reads = (Tensor.stride, _size, _dtype, _is_cpu, Tensor.is_neg)
    return [list(map(read, grads)) for read in reads]
