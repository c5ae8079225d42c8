"""A recipe's step in each library that symopt is compared with. Optional ones load when asked."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.recipes import EMA_DECAY, MAX_NORM, Recipe
from benchmarks.tensors import Tensors
from benchmarks.timing import Step

FUSED, FOREACH, DEFAULT, COMPILED = "torch fused", "torch foreach", "torch default", "torch.compile"
OPTAX, DEEPSPEED, BITSANDBYTES, FBGEMM = "optax", "DeepSpeed", "bitsandbytes", "FBGEMM"

TORCHAO = "torchao"

MakeOptimizer = Callable[[Any], torch.optim.Optimizer]


def torch_optimizers(recipe: Recipe) -> dict[str, MakeOptimizer]:
    """The peers that have this rule as a `torch.optim.Optimizer`."""
    makers: dict[str, MakeOptimizer] = {}
    if recipe.torch:
        make = partial(getattr(torch.optim, recipe.torch), **recipe.options)
        if is_fused(recipe):
            makers[FUSED] = partial(make, fused=True)
        makers |= {FOREACH: partial(make, foreach=True), DEFAULT: make, COMPILED: make}
    if recipe.deepspeed:
        path = f"deepspeed.ops.{recipe.deepspeed.lower()}"
        makers[DEEPSPEED] = partial(_imported, path, f"DeepSpeedCPU{recipe.deepspeed}")
    if recipe.bitsandbytes:
        makers[BITSANDBYTES] = partial(_imported, "bitsandbytes.optim", recipe.bitsandbytes)
        makers[TORCHAO] = partial(_imported, "torchao.optim", recipe.bitsandbytes)  # named alike
    return makers


def is_fused(recipe: Recipe) -> bool:
    if recipe.torch is None:
        return False
    return "fused" in inspect.signature(getattr(torch.optim, recipe.torch)).parameters


def _imported(module: str, name: str, params: Any) -> Any:
    return getattr(importlib.import_module(module), name)(params)


def torch_step(peer: str, recipe: Recipe, params: list[torch.Tensor], groups: int = 1) -> Step:
    """The whole recipe as a torch user writes it, with the quickest call for each part."""
    masters = [param.detach().float() for param in params] if recipe.master else params
    if recipe.master:
        for master in masters:
            master.grad = torch.empty_like(master)
    optimizer = torch_optimizers(recipe)[peer](in_groups(masters, groups))
    averages = [param.detach().clone() for param in params] if recipe.ema else []

    def step() -> None:
        if recipe.master:
            torch._foreach_copy_(_grads(masters), _grads(params))
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        optimizer.step()
        if recipe.ema:
            torch._foreach_lerp_(averages, masters, 1 - EMA_DECAY)
        if recipe.master:
            torch._foreach_copy_(params, masters)

    whole = torch.no_grad()(step) if recipe.clip else optimizer.step
    return synchronized(torch.compile(whole) if peer == COMPILED else whole, params[0])


def in_groups(params: list[torch.Tensor], groups: int) -> list[dict[str, Any]]:
    count = min(groups, len(params))
    return [{"params": params[k::count], "lr": 1e-3 / (1 + k)} for k in range(count)]


def synchronized(step: Step, like: torch.Tensor) -> Step:
    def step_and_wait() -> None:
        step()
        torch.cuda.synchronize()

    return step_and_wait if like.is_cuda else step


def _grads(params: list[torch.Tensor]) -> list[Any]:
    return [param.grad for param in params]


def optax_step(recipe: Recipe, tensors: Tensors) -> Step:
    """Jitted, with weights and state donated."""
    import jax
    import optax

    assert recipe.optax is not None
    rule = recipe.optax(optax)
    if recipe.clip:
        rule = optax.chain(optax.clip_by_global_norm(MAX_NORM), rule)

    @partial(jax.jit, donate_argnums=0)
    def update(carried: Any, grads: Any) -> Any:
        weights, state, averages = carried
        changes, state = rule.update(grads, state, weights)
        weights = optax.apply_updates(weights, changes)
        if recipe.ema:
            averages = optax.incremental_update(weights, averages, 1 - EMA_DECAY)
        return weights, state, averages

    @jax.jit
    def start(weights: Any) -> Any:
        """Under jit, so that no buffer is donated twice and no shape compiles by itself."""
        return jax.tree.map(jax.numpy.copy, (weights, rule.init(weights), weights * recipe.ema))

    grads, carried = jax.device_put(tensors.grads), start(tensors.weights())

    def step() -> None:
        nonlocal carried
        carried = update(carried, grads)
        carried[0][0].block_until_ready()  # the results of one call are ready together

    return step
