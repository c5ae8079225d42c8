"""Every optimizer and variant, each with a reference that shares no code with symopt.

    case = TABLE["adamw"]
    optimizer = case.make(state_dtype="8bit")     # keywords add to the case's, or replace them
    reference = case.reference(initial_weight)    # one tensor, in float64
    expected = reference.step(grad)               # or reference.step(values, rows)

Hyperparameters are large, so that a misplaced epsilon or decay shows within a few steps.
"""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import sympy

import symopt as so
from symopt.optimizers.declarations import REQUIRED
from symopt.symbolic import functions


@dataclass(frozen=True)
class Case:
    make: partial
    rule: Callable  # (w, g, state, t) -> new w; it changes `state`, whose missing entries are 0
    initial: Callable = lambda w: {}  # the state of rows not yet listed, where that is not zero
    torch: str | None = None  # the class of torch.optim that takes `make.keywords`
    elementwise: bool = True

    def reference(self, weight):
        return Reference(self, weight)


class Reference:
    def __init__(self, case, weight):
        self.weight = np.array(weight, np.float64)
        self.state, self.count = {}, 0
        self._rule, self._initial = case.rule, case.initial(self.weight.copy())

    def step(self, grad, rows=...):
        """With `rows`, which are distinct, the rule sees a tensor made of those rows alone."""
        self.count += 1
        state = defaultdict(float, {k: v[rows] if np.ndim(v) else v for k, v in self.state.items()})
        with np.errstate(all="ignore"):
            grad = np.array(grad, np.float64)
            self.weight[rows] = self._rule(self.weight[rows].copy(), grad, state, self.count)
        for name, value in state.items():
            if rows is ... or not np.ndim(value):
                self.state[name] = value
                continue
            if name not in self.state:
                shape = self.weight.shape[:1] + value.shape[1:]
                self.state[name] = np.zeros(shape) + self._initial.get(name, 0)
            self.state[name][rows] = value
        return self.weight.copy()


def torch_rule(name, **options):
    def rule(w, g, state, t):
        import torch

        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # or its scalar state is float32
        try:
            parameter = torch.tensor(w)
            parameter.grad = torch.tensor(g)
            optimizer = getattr(torch.optim, name)([parameter], **options)
            optimizer.state[parameter].update({k: torch.tensor(v) for k, v in state.items()})
            optimizer.step()
        finally:
            torch.set_default_dtype(default)
        state.update({k: v.numpy() for k, v in optimizer.state[parameter].items()})
        return parameter.numpy()

    return rule


def like_torch(name, initial=Case.initial, **options):
    return Case(partial(getattr(so, name), **options), torch_rule(name, **options), initial, name)


def optax_rule(build):
    def rule(w, g, state, t):
        import jax
        import optax

        with jax.enable_x64():
            transform = build(optax)
            leaves, structure = jax.tree.flatten(transform.init(w))
            before = structure.unflatten([state.get(i, leaf) for i, leaf in enumerate(leaves)])
            update, after = transform.update(g, before, w)
            state.update(enumerate(map(np.array, jax.tree.leaves(after))))
            return w + np.asarray(update)

    return rule


def formula(cls, rule, initial=Case.initial, elementwise=True, **options):
    return Case(partial(cls, **options), partial(rule, **options), initial, None, elementwise)


def masked(direction, g):
    agrees = direction * g > 0
    return direction * agrees / max(agrees.mean(), 1e-3)


def singa_sgd(w, g, s, t, lr, momentum, lr_in_velocity, nesterov=False):
    s["h"] = momentum * s["h"] + lr(t - 1) * g
    return w - (momentum * s["h"] + lr(t - 1) * g if nesterov else s["h"])


def cautious_sgd(w, g, s, t, lr, momentum, cautious):
    s["v"] = momentum * s["v"] + g
    return w - lr * masked(s["v"], g)


def moments(g, s, betas):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    return s["m"], s["v"]


def paddle_adam(w, g, s, t, lr, betas, eps, eps_before_correction):
    m, v = moments(g, s, betas)
    return w - lr * np.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) * m / (np.sqrt(v) + eps)


def cautious_adamw(w, g, s, t, lr, betas, eps, weight_decay, cautious):
    m, v = moments(g, s, betas)
    adam = masked(m, g) / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return w - lr * (adam + weight_decay * w)


def paddle_adamax(w, g, s, t, lr, betas, eps, eps_on_history):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["u"] = np.maximum(betas[1] * s["u"] + eps, abs(g))
    return w - lr / (1 - betas[0] ** t) * s["m"] / s["u"]


def singa_adagrad(w, g, s, t, lr, eps, eps_inside_root):
    s["s"] = s["s"] + g**2
    return w - lr * g / np.sqrt(s["s"] + eps)


def caffe2_adagrad(w, g, s, t, lr, eps, weight_decay, accumulator_decay):
    g = g + weight_decay * w
    s["s"] = accumulator_decay * s["s"] + g**2
    return w - lr * g / (np.sqrt(s["s"]) + eps)


def rowwise_adagrad(w, g, s, t, lr, eps, weight_decay, counter_halflife=None):
    row_axes = tuple(range(1, w.ndim))
    rarity = 1
    if counter_halflife:
        counter = s["counter"] + np.zeros_like(w).sum(row_axes, keepdims=True)
        rarity = np.where(counter > 0, counter_halflife / counter, 1)
        s["counter"] = 1 + counter * 2 ** (-(t - 1 - s["seen"]) / counter_halflife)
        s["seen"] = np.full_like(counter, t - 1)
    g = g + weight_decay * rarity * w
    s["s"] = s["s"] + (g**2).mean(row_axes, keepdims=True)
    return w - lr * g / (np.sqrt(s["s"]) + eps)


def singa_rmsprop(w, g, s, t, lr, alpha, eps, eps_inside_root):
    s["s"] = alpha * s["s"] + (1 - alpha) * g**2
    return w - lr * g / np.sqrt(s["s"] + eps)


def shrink(p, lr, l1, l2):
    return np.sign(p) * np.maximum(abs(p) - lr * l1, 0) / (1 + lr * l2)


def proximal_gd(w, g, s, t, lr, l1, l2):
    return shrink(w - lr * g, lr, l1, l2)


def proximal_adagrad(w, g, s, t, lr, l1, l2):
    s["s"] = s["s"] + g**2
    return shrink(w - lr * np.nan_to_num(g / np.sqrt(s["s"])), lr, l1, l2)


def ftrl(w, g, s, t, lr, l1, l2, lr_power=-0.5):
    n = s["n"] + g**2
    s["z"] = z = s["z"] + g - w * (n**-lr_power - s["n"] ** -lr_power) / lr
    s["n"] = n
    return np.where(abs(z) > l1, (l1 * np.sign(z) - z) / (n**-lr_power / lr + 2 * l2), 0)


def cautious_lion(w, g, s, t, lr, betas, weight_decay, cautious):
    direction = masked(np.sign(betas[0] * s["m"] + (1 - betas[0]) * g), g)
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return w - lr * (direction + weight_decay * w)


def schedule_free(y, g, s, t, lr, betas, eps, weight_decay, warmup_steps, r):
    """The paper's three sequences. The average x is recovered from y and z."""
    rate, z = lr * min(t / warmup_steps, 1), s.get("z", y)
    x = (y - (1 - betas[0]) * z) / betas[0]
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    s["z"] = z - rate * (g / (np.sqrt(s["v"] / (1 - betas[1] ** t)) + eps) + weight_decay * y)
    s["votes"] += t**r * rate**2
    x = x + t**r * rate**2 / s["votes"] * (s["z"] - x)
    return (1 - betas[0]) * s["z"] + betas[0] * x


def sympy_adam(lr, **options):
    w, g, m, v, t, rate, b1, b2, eps = sympy.symbols("w g m v t lr b1 b2 eps", real=True)
    return so.Rule(
        weight=w,
        grad=g,
        count=t,
        state={m: 0, v: 0},
        hyper={rate: lr, b1: 0.7, b2: 0.8, eps: 0.1},
        steps=[
            (m, b1 * m + (1 - b1) * g),
            (v, b2 * v + (1 - b2) * g**2),
            (w, w - rate * m / (1 - b1**t) / (sympy.sqrt(v / (1 - b2**t)) + eps)),
        ],
        **options,
    )


def sympy_novograd(lr, **options):
    w, g, m, v, rate = sympy.symbols("w g m v lr", real=True)
    return so.Rule(
        weight=w,
        grad=g,
        state={m: 0, v: so.State(0, per="tensor")},
        hyper={rate: lr},
        steps=[
            (v, 0.75 * v + 0.25 * functions.sum(g**2)),
            (m, 0.5 * m + g / (sympy.sqrt(v) + 0.1)),
            (w, w - rate * m),
        ],
        **options,
    )


def novograd(w, g, s, t, lr):
    s["v"] = 0.75 * s["v"] + 0.25 * (g**2).sum()
    s["m"] = 0.5 * s["m"] + g / (np.sqrt(s["v"]) + 0.1)
    return w - lr * s["m"]


# Ready schedules, so that every case's config is plain data.
HALVING = so.StepDecay(0.2, 2, 0.5)


def singa(**options):
    options |= {"momentum": 0.7, "lr_in_velocity": True}
    rule = partial(singa_sgd, lr=lambda step: 0.2 * 0.5 ** (step // 2), **options)
    return Case(partial(so.SGD, lr=HALVING, **options), rule)


ADAM = {"lr": 0.1, "betas": (0.7, 0.8), "eps": 0.1}
DECAYED = {**ADAM, "weight_decay": 0.2}
LION = {"lr": 0.05, "betas": (0.6, 0.83), "weight_decay": 0.2}
PROXIMAL = {"lr": 0.2, "l1": 0.3, "l2": 0.4}
ROWWISE = {"lr": 0.2, "eps": 0.1, "weight_decay": 0.2}
LARS = {"momentum": 0.7, "weight_decay": 0.2, "trust_coefficient": 0.3, "eps": 0.1}

TABLE = {
    "sgd": like_torch("SGD", lr=0.1, weight_decay=0.2),
    "sgd_dampened": like_torch("SGD", lr=0.1, momentum=0.7, dampening=0.3, maximize=True),
    "momentum": Case(partial(so.Momentum, lr=0.1), torch_rule("SGD", lr=0.1, momentum=0.9)),
    "nesterov": Case(
        partial(so.Nesterov, lr=0.1, weight_decay=0.2),
        torch_rule("SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.2),
    ),
    "singa_sgd": singa(),
    "singa_nesterov": singa(nesterov=True),
    "cautious_sgd": formula(
        so.SGD, cautious_sgd, elementwise=False, lr=0.1, momentum=0.7, cautious=True
    ),
    "adam": like_torch("Adam", **DECAYED),
    "amsgrad": like_torch("Adam", **DECAYED, amsgrad=True),
    "adamw": like_torch("AdamW", **DECAYED),
    "paddle_adam": formula(so.Adam, paddle_adam, **ADAM, eps_before_correction=True),
    "cautious_adamw": formula(
        so.AdamW, cautious_adamw, elementwise=False, **DECAYED, cautious=True
    ),
    "nadam": like_torch("NAdam", **DECAYED, momentum_decay=0.5),
    "radam": like_torch("RAdam", **DECAYED, decoupled_weight_decay=True),
    "adamax": like_torch("Adamax", **DECAYED),
    "paddle_adamax": formula(so.Adamax, paddle_adamax, **ADAM, eps_on_history=True),
    "ademamix": Case(
        partial(so.AdEMAMix, **DECAYED | {"betas": (0.7, 0.8, 0.9)}, alpha=2.0),
        optax_rule(lambda o: o.contrib.ademamix(0.1, 0.7, 0.8, 0.9, 2.0, 0.1, weight_decay=0.2)),
    ),
    "adagrad": like_torch(
        "Adagrad", lambda w: {"sum": 0.5}, **ROWWISE, lr_decay=0.1, initial_accumulator_value=0.5
    ),
    "singa_adagrad": formula(so.Adagrad, singa_adagrad, lr=0.2, eps=0.1, eps_inside_root=True),
    "caffe2_adagrad": formula(so.Adagrad, caffe2_adagrad, **ROWWISE, accumulator_decay=0.7),
    "rowwise_adagrad": formula(so.RowWiseAdagrad, rowwise_adagrad, elementwise=False, **ROWWISE),
    "rowwise_counter": formula(
        so.RowWiseAdagrad, rowwise_adagrad, elementwise=False, **ROWWISE, counter_halflife=3.0
    ),
    "rmsprop": like_torch("RMSprop", **ROWWISE, alpha=0.7),
    "rmsprop_centered": like_torch("RMSprop", **ROWWISE, alpha=0.7, centered=True, momentum=0.5),
    "singa_rmsprop": formula(
        so.RMSprop, singa_rmsprop, lr=0.1, alpha=0.7, eps=0.1, eps_inside_root=True
    ),
    "decayed_adagrad": Case(
        partial(so.DecayedAdagrad, lr=0.1, decay=0.7, eps=0.1),
        torch_rule("RMSprop", lr=0.1, alpha=0.7, eps=0.1),
    ),
    "adadelta": like_torch("Adadelta", **ROWWISE, rho=0.7),
    "proximal_gd": formula(so.ProximalGD, proximal_gd, **PROXIMAL),
    "proximal_adagrad": formula(so.ProximalAdagrad, proximal_adagrad, **PROXIMAL),
    "ftrl": formula(so.FTRL, ftrl, **PROXIMAL),
    "ftrl_power": formula(so.FTRL, ftrl, **PROXIMAL, lr_power=-0.7),
    "rprop": like_torch(
        "Rprop", lambda w: {"step_size": 0.1}, lr=0.1, etas=(0.4, 1.5), step_sizes=(0.02, 0.2)
    ),
    "asgd": like_torch("ASGD", lr=0.1, lambd=0.5, alpha=0.6, t0=2.0, weight_decay=0.2),
    "lion": Case(
        partial(so.Lion, **LION), optax_rule(lambda o: o.lion(0.05, 0.6, 0.83, weight_decay=0.2))
    ),
    "cautious_lion": formula(so.Lion, cautious_lion, elementwise=False, **LION, cautious=True),
    "lamb": Case(
        partial(so.LAMB, **DECAYED),
        optax_rule(lambda o: o.lamb(0.1, 0.7, 0.8, 0.1, weight_decay=0.2)),
        elementwise=False,
    ),
    "lars": Case(
        partial(so.LARS, lr=0.2, **LARS),
        optax_rule(lambda o: o.lars(0.2, **LARS)),
        elementwise=False,
    ),
    "lars_nesterov": Case(
        partial(so.LARS, lr=0.2, **LARS, nesterov=True),
        optax_rule(lambda o: o.lars(0.2, **LARS, nesterov=True)),
        elementwise=False,
    ),
    "schedule_free": formula(
        so.ScheduleFreeAdamW, schedule_free, lambda w: {"z": w}, **DECAYED, warmup_steps=3, r=0.5
    ),
    "sympy_adam": Case(partial(sympy_adam, lr=0.1), torch_rule("Adam", **ADAM)),
    "sympy_novograd": formula(sympy_novograd, novograd, elementwise=False, lr=0.1),
}
# These have references and tests of their own, since they do not work on one tensor's rows.
ON_MATRICES = [so.Muon, so.Shampoo, so.SOAP]
TESTED_APART = [so.Adafactor, so.Prodigy, *ON_MATRICES]

RULES = [
    cls
    for cls in map(vars(so).get, so.optimizers.__all__)
    if inspect.isclass(cls) and issubclass(cls, so.Optimizer)
    if cls not in (so.Optimizer, so.Chain, so.Rule, so.Wrapper)
]


def with_defaults(cls, **options):
    return cls(**({"lr": 0.1} if cls.lr.default is REQUIRED else {}), **options)


def on_devices(*names):
    """Each kernel takes time to build, so devices get these few unless SYMOPT_TEST_SWEEP=1."""
    return list(TABLE if os.environ.get("SYMOPT_TEST_SWEEP") else names)
