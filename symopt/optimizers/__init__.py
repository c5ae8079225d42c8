"""Update rules, and the transforms, schedules and averages around them."""

from symopt.optimizers.adagrad import Adagrad, RowWiseAdagrad
from symopt.optimizers.adam import Adam, Adamax, AdamW, AdEMAMix, NAdam, RAdam
from symopt.optimizers.averaged import ASGD, ScheduleFreeAdamW
from symopt.optimizers.averages import EMA, ModelAverage
from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain, chain
from symopt.optimizers.config import create
from symopt.optimizers.constraints import (
    ClipByGlobalNorm,
    ClipByNorm,
    ClipByValue,
    SkipNonFinite,
    Unscale,
)
from symopt.optimizers.declarations import Hyper, Option
from symopt.optimizers.groups import Group
from symopt.optimizers.layerwise import LAMB, LARS
from symopt.optimizers.proximal import FTRL, ProximalAdagrad, ProximalGD
from symopt.optimizers.regularizers import L1, L2, Penalty
from symopt.optimizers.rmsprop import Adadelta, DecayedAdagrad, RMSprop
from symopt.optimizers.rule import Rule, State
from symopt.optimizers.schedules import (
    CosineDecay,
    ExponentialDecay,
    PolynomialDecay,
    StepDecay,
    Warmup,
)
from symopt.optimizers.sgd import SGD, Momentum, Nesterov
from symopt.optimizers.signs import Lion, Rprop
from symopt.optimizers.singa import from_singa
from symopt.optimizers.transform import Constraint, Regularizer, Transform, WeightTransform

__all__ = [
    "ASGD",
    "EMA",
    "FTRL",
    "L1",
    "L2",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Chain",
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "Constraint",
    "CosineDecay",
    "DecayedAdagrad",
    "ExponentialDecay",
    "Group",
    "Hyper",
    "Lion",
    "ModelAverage",
    "Momentum",
    "NAdam",
    "Nesterov",
    "Optimizer",
    "Option",
    "Penalty",
    "PolynomialDecay",
    "ProximalAdagrad",
    "ProximalGD",
    "RAdam",
    "RMSprop",
    "Regularizer",
    "RowWiseAdagrad",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "SkipNonFinite",
    "State",
    "StepDecay",
    "Transform",
    "Unscale",
    "Warmup",
    "WeightTransform",
    "chain",
    "create",
    "from_singa",
]
