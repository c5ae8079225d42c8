"""Update rules, and the transforms, schedules and averages around them."""

from symopt.optimizers.adam import Adam, AdamW
from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain, chain
from symopt.optimizers.constraints import ClipByGlobalNorm, SkipNonFinite, Unscale
from symopt.optimizers.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Chain",
    "ClipByGlobalNorm",
    "Optimizer",
    "SkipNonFinite",
    "Unscale",
    "chain",
]
