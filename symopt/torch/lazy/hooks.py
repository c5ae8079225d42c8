"""Finds the products and lookups of a model's matrices in the graph of each forward pass."""

import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from symopt.errors import InputError, SettingError
from symopt.torch.lazy.backward import mark, unmark
from symopt.torch.lazy.cost import Cost

# For each kind of node: the inputs that may be a weight, with the output's axis of tokens.
_USES = {
    "AddmmBackward0": ((2, 0), (1, 1)),
    "MmBackward0": ((1, 0), (0, 1)),
    "EmbeddingBackward0": ((0, 0),),
}
# What may lie between a weight and its use, and passes factors on.
_PASSAGES = {
    f"{name}Backward0"
    for name in ("T", "Transpose", "Permute", "ToCopy", "Split", "SplitWithSizes")
}


class LazyGradients:
    """What `lazy_gradients` returns. It is also a context manager."""

    def __init__(self, model: nn.Module, cost: Cost) -> None:
        def matrices(module: nn.Module, recurse: bool) -> list[nn.Parameter]:
            params = module.parameters(recurse)
            return [p for p in params if is_lazy(p) or (p.ndim == 2 and cost.covers(p.numel()))]

        # The layers too, as training code may call them directly or again during backward.
        found = {module: matrices(module, module is model) for module in model.modules()}
        finder = _Finder(found[model], cost)
        self._hooks = [
            module.register_forward_hook(_ForwardHook(finder, own))
            for module, own in found.items()
            if own
        ]

    def remove(self) -> None:
        """Later forward passes give plain gradients. Those that exist stay valid."""
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def lazy_gradients(model: nn.Module, *, max_tokens: int | None = None) -> LazyGradients:
    """Keep the gradients of the model's linear layers and embeddings as their thin factors.

    symopt's optimizers step on the factors, and anything else that reads `.grad` gets the true
    gradient. A gradient is written out where that is estimated to be faster, or, if `max_tokens`
    is given, where it sums over more tokens than that.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"lazy_gradients takes a torch.nn.Module, not {type(model).__name__}.")
    if max_tokens is not None:
        if not isinstance(max_tokens, SupportsIndex) or operator.index(max_tokens) < 0:
            raise SettingError(f"max_tokens must be a whole number from 0, not {max_tokens!r}.")
        max_tokens = operator.index(max_tokens)
    return LazyGradients(model, Cost(max_tokens))


class _ForwardHook:
    def __init__(self, finder: "_Finder", weights: Iterable[Tensor]) -> None:
        self._finder, self._weights = finder, list(map(weakref.ref, weights))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ForwardHook, (None, ())  # a copy of the model has other weights

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if any(getattr(weight(), "requires_grad", False) for weight in self._weights):
            self._finder.search(output)


class _Finder:
    """It leaves a note on each node that it has seen, and so visits each only once."""

    def __init__(self, weights: Iterable[Tensor], cost: Cost) -> None:
        self._weights = weakref.WeakValueDictionary({id(weight): weight for weight in weights})
        self._cost = cost

    def search(self, output: Any) -> None:
        pending: list[Any] = [tensor.grad_fn for tensor in _tensors(output)]
        while pending:
            node = pending.pop()
            if node is None or not (edges := node.next_functions) or self in node.metadata:
                continue
            node.metadata[self] = True
            pending += [edge[0] for edge in edges]
            for position, token_axis in _USES.get(node.name(), ()):
                if self._is_weight(edges[position][0]):
                    node.register_prehook(partial(mark, self._cost, token_axis))
                    if len(edges) == 3 and edges[0][0] is not None:
                        node.register_hook(unmark)
                    break

    def _is_weight(self, node: Any) -> bool:
        while node is not None and node.name() in _PASSAGES:
            node = node.next_functions[0][0]
        weight: Any = getattr(node, "variable", None)
        return (
            id(weight) in self._weights and weight.ndim == 2 and self._cost.covers(weight.numel())
        )


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
