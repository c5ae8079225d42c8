"""The `inputs` of a step under torch: what a rule takes beside gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from symopt.binding.inputs import further_values
from symopt.binding.step import BoundStep
from symopt.errors import InputError
from symopt.graph.node import FLOAT64, Node
from symopt.torch.parameters import Parameter
from symopt.torch.tensors import local, real

Inputs = Mapping[str, Any] | None


def further_feeds(
    step: BoundStep,
    parameters: list[Parameter],
    grouped: list[Tensor],
    grads: list[Any],
    inputs: Inputs,
) -> list[Tensor | None]:
    """Contiguous tensors, in the order of the step's inputs. `grouped` are all the parameters."""

    def by_weight(values: Any, what: str) -> dict[str, Any]:
        if isinstance(values, Sequence) and len(values) == len(grouped):
            values = dict(zip(grouped, values, strict=True))
        if not isinstance(values, Mapping) or not set(values) <= set(grouped):
            raise InputError(
                f"The {what} must be a dict by parameter, or a list with one for each of the "
                f"optimizer's {len(grouped)} parameters."
            )
        return {each.name: values.get(each.tensor) for each in parameters}

    stepped = {w for w, grad in zip(step.weights, grads, strict=True) if grad is not None}
    devices = {w: local(p.tensor).device for w, p in zip(step.weights, parameters, strict=True)}
    feeds: list[Tensor | None] = []
    for node, value in further_values(step.graph, inputs, by_weight, stepped).items():
        weight = node.tensor.owner
        if value is not None:
            value = _checked(node, value).to(
                devices[step.weights[-1] if weight is None else weight]
            )
            order = None if weight is None else step.runtime.store.orders.get(weight)
            value = (value.permute(order) if order and node.shape else value).contiguous()
        feeds.append(value)
    return feeds


def refuse_inputs(inputs: Inputs, where: str) -> None:
    if inputs:
        raise InputError(f"A step takes no `inputs` {where}.")


def _checked(node: Node, value: Any) -> Tensor:
    dtype = torch.float64 if node.dtype == FLOAT64 else torch.float32
    try:
        given = real(local(value).detach()) if isinstance(value, Tensor) else value
        tensor = torch.as_tensor(given, dtype=dtype).to_dense().resolve_neg()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The input {node.name!r} must be a tensor, not {value!r:.80}.") from None
    if tensor.shape != node.shape:
        raise InputError(
            f"The input {node.name!r} has shape {tuple(tensor.shape)}, not {node.shape}."
        )
    return tensor
