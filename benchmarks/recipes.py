"""Each rule in symopt, in its peers, and as the bytes that it must move."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import sympy

import symopt as so

Passes = tuple[tuple[float, float], ...]

MAX_NORM, EMA_DECAY, LOSS_SCALE = 1.0, 0.999, 1024.0


@dataclass(frozen=True)
class Recipe:
    symopt: Callable[[], so.Optimizer]
    # For each pass, the bytes of an element that are only read, and that are read and written.
    # They are counted by hand, so a compiler that moves more does not move its own limit.
    passes: Passes
    torch: str | None = None  # a class of torch.optim
    options: dict[str, Any] = field(default_factory=dict)  # of that class
    optax: Callable[[Any], Any] | None = None  # takes the module
    deepspeed: str | None = None
    bitsandbytes: str | None = None
    clip: bool = False
    ema: bool = False
    dtype: str = "float32"  # of weights and gradients
    master: bool = False
    drop_in: bool = False  # whether symopt.torch's class of the same name is the whole recipe


def _one_pass(states: int) -> Passes:
    return ((4, 4 + 4 * states),)


def _as_torch(
    name: str,
    states: int,
    optax: Callable[[Any], Any] | None,
    deepspeed: str | None = None,
    **options: Any,
) -> Recipe:
    """A rule that has the same name and options in symopt and in torch.optim."""
    make = partial(getattr(so, name), **options)
    return Recipe(make, _one_pass(states), name, options, optax, deepspeed, drop_in=True)


def _lion_in_sympy() -> so.Optimizer:
    w, g, m, lr, b1, b2 = sympy.symbols("w g m lr b1 b2", real=True)
    return so.Rule(
        weight=w,
        grad=g,
        state={m: 0},
        hyper={lr: 1e-4, b1: 0.9, b2: 0.99},
        steps=[(w, w - lr * sympy.sign(b1 * m + (1 - b1) * g)), (m, b2 * m + (1 - b2) * g)],
    )


_LR = 1e-3
_L1_L2: dict[str, Any] = {"l1": 1e-4, "l2": 1e-4}
_LION = Recipe(so.Lion, _one_pass(1), optax=lambda o: o.lion(1e-4), deepspeed="Lion")

RULES: dict[str, Recipe] = {
    "SGD": _as_torch("SGD", 0, lambda o: o.sgd(_LR)),
    "momentum SGD": _as_torch("SGD", 1, lambda o: o.sgd(_LR, 0.9), momentum=0.9),
    "Nesterov": _as_torch("SGD", 1, lambda o: o.sgd(_LR, 0.9, True), momentum=0.9, nesterov=True),
    "Adam": _as_torch("Adam", 2, lambda o: o.adam(_LR), "Adam"),
    "AMSGrad": _as_torch("Adam", 3, lambda o: o.amsgrad(_LR), amsgrad=True),
    "AdamW": _as_torch("AdamW", 2, lambda o: o.adamw(_LR), "Adam"),
    "Adagrad": _as_torch("Adagrad", 1, lambda o: o.adagrad(_LR), "Adagrad"),
    "RMSprop": _as_torch("RMSprop", 1, lambda o: o.rmsprop(_LR)),
    "Adadelta": _as_torch("Adadelta", 2, lambda o: o.adadelta(1.0)),
    "Adamax": _as_torch("Adamax", 2, lambda o: o.adamax(_LR)),
    "NAdam": _as_torch("NAdam", 2, lambda o: o.nadam(_LR)),
    "RAdam": _as_torch("RAdam", 2, lambda o: o.radam(_LR)),
    "Rprop": _as_torch("Rprop", 2, lambda o: o.rprop(_LR)),
    "ASGD": _as_torch("ASGD", 1, None),
    "DecayedAdagrad": Recipe(
        partial(so.DecayedAdagrad, _LR),
        _one_pass(1),
        optax=lambda o: o.rmsprop(_LR, 0.95, 1e-6, eps_in_sqrt=False),
    ),
    "Lion": _LION,
    "LAMB": Recipe(so.LAMB, ((8, 8), (8, 4)), optax=lambda o: o.lamb(_LR)),
    "LARS": Recipe(partial(so.LARS, _LR), ((8, 0), (4, 8)), optax=lambda o: o.lars(_LR)),
    "AdEMAMix": Recipe(so.AdEMAMix, _one_pass(3), optax=lambda o: o.contrib.ademamix(_LR)),
    "schedule-free AdamW": Recipe(
        so.ScheduleFreeAdamW, _one_pass(2), optax=lambda o: o.contrib.schedule_free_adamw(_LR)
    ),
    "cautious AdamW": Recipe(partial(so.AdamW, cautious=True), ((8, 0), (4, 12))),
    "ProximalGD": Recipe(partial(so.ProximalGD, _LR, **_L1_L2), _one_pass(0)),
    "ProximalAdagrad": Recipe(partial(so.ProximalAdagrad, _LR, **_L1_L2), _one_pass(1)),
    "FTRL": Recipe(partial(so.FTRL, _LR, **_L1_L2), _one_pass(2)),
    "RowWiseAdagrad": Recipe(so.RowWiseAdagrad, _one_pass(0)),
}

_ADAMW = replace(RULES["AdamW"], drop_in=False)
_CLIPPED = replace(_ADAMW, clip=True)
_BFLOAT16 = replace(_ADAMW, dtype="bfloat16", optax=None, deepspeed=None)

RECIPES: dict[str, Recipe] = RULES | {
    "Lion as a Rule": replace(_LION, symopt=_lion_in_sympy),
    "clip + AdamW": replace(
        _CLIPPED,
        symopt=lambda: so.chain(so.ClipByGlobalNorm(MAX_NORM), so.AdamW()),
        passes=((4, 0), (4, 12)),
    ),
    "clip + AdamW + EMA": replace(
        _CLIPPED,
        symopt=lambda: so.chain(so.ClipByGlobalNorm(MAX_NORM), so.AdamW(), so.EMA(EMA_DECAY)),
        passes=((4, 0), (4, 16)),
        ema=True,
    ),
    "8-bit AdamW": replace(
        _ADAMW,
        symopt=partial(so.AdamW, state_dtype="8bit"),
        passes=((4, 6.125),),
        bitsandbytes="AdamW8bit",
    ),
    "bf16-state AdamW": replace(
        _ADAMW, symopt=partial(so.AdamW, state_dtype="bfloat16"), passes=((4, 8),)
    ),
    "all-bf16 AdamW": replace(
        _BFLOAT16, symopt=partial(so.AdamW, state_dtype="bfloat16"), passes=((2, 6),)
    ),
    "offload step": replace(
        _BFLOAT16,
        symopt=lambda: so.chain(
            so.Unscale(LOSS_SCALE), so.ClipByGlobalNorm(MAX_NORM), so.AdamW(rounding="master")
        ),
        passes=((2, 0), (2, 14)),
        clip=True,
        master=True,
    ),
}
