"""torch's usual training step, in the form that `chapter.fit` takes."""

from collections.abc import Callable

import torch
from chapter import Array, Model, Weights
from torch import Tensor


def parameters(weights: Weights) -> dict[str, Tensor]:
    return {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}


def as_model(
    params: dict[str, Tensor],
    forward: Callable[[Tensor], Tensor],
    loss_of: Callable[[Tensor, Tensor], Tensor],
    opt: torch.optim.Optimizer,
) -> Model:
    def step(x: Array, y: Array) -> float:
        set_training(True)
        opt.zero_grad()
        loss = loss_of(forward(torch.from_numpy(x)), torch.from_numpy(y))
        loss.backward()
        opt.step()
        return loss.item()

    @torch.no_grad()
    def predict(x: Array) -> Array:
        set_training(False)
        return forward(torch.from_numpy(x)).numpy()

    def set_training(training: bool) -> None:
        if isinstance(forward, torch.nn.Module):
            forward.train(training)

    def set_rate(rate: float) -> None:
        for group in opt.param_groups:
            group["lr"] = rate

    def weights() -> Weights:
        return {name: param.detach().numpy().copy() for name, param in params.items()}

    return Model(step, predict, weights, set_rate)
