"""Update rules, and the transforms, schedules and averages around them."""

import sys

from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import Chain, chain
from symopt.optimizers.config import create
from symopt.optimizers.declarations import Hyper, Option
from symopt.optimizers.groups import Group
from symopt.optimizers.rule import Rule
from symopt.optimizers.rules.adafactor import Adafactor
from symopt.optimizers.rules.adagrad import Adagrad, RowWiseAdagrad
from symopt.optimizers.rules.adam import Adam, Adamax, AdamW, AdEMAMix, NAdam, RAdam
from symopt.optimizers.rules.averaged import ASGD, ScheduleFreeAdamW
from symopt.optimizers.rules.layerwise import LAMB, LARS
from symopt.optimizers.rules.muon import Muon
from symopt.optimizers.rules.prodigy import Prodigy
from symopt.optimizers.rules.proximal import FTRL, ProximalAdagrad, ProximalGD
from symopt.optimizers.rules.rmsprop import Adadelta, DecayedAdagrad, RMSprop
from symopt.optimizers.rules.sgd import SGD, Momentum, Nesterov
from symopt.optimizers.rules.shampoo import SOAP, Shampoo
from symopt.optimizers.rules.signs import Lion, Rprop
from symopt.optimizers.schedules import (
    CosineDecay,
    ExponentialDecay,
    PolynomialDecay,
    StepDecay,
    Warmup,
)
from symopt.optimizers.singa import from_singa
from symopt.optimizers.stages import Constraint, Regularizer, Transform, WeightTransform
from symopt.optimizers.symbols import State
from symopt.optimizers.transforms.averages import EMA, ModelAverage
from symopt.optimizers.transforms.constraints import (
    ClipByGlobalNorm,
    ClipByNorm,
    ClipByValue,
    SkipNonFinite,
    Unscale,
)
from symopt.optimizers.transforms.regularizers import L1, L2, Penalty
from symopt.optimizers.wrapper import Wrapper

# A pickle names the module of each class. Those of 0.1.0 have rules and transforms one level up.
for _name, _module in list(sys.modules.items()):
    if _name.startswith((f"{__name__}.rules.", f"{__name__}.transforms.")):
        sys.modules.setdefault(f"{__name__}.{_name.rpartition('.')[2]}", _module)

__all__ = [
    "ASGD",
    "EMA",
    "FTRL",
    "L1",
    "L2",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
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
    "Muon",
    "NAdam",
    "Nesterov",
    "Optimizer",
    "Option",
    "Penalty",
    "PolynomialDecay",
    "Prodigy",
    "ProximalAdagrad",
    "ProximalGD",
    "RAdam",
    "RMSprop",
    "Regularizer",
    "RowWiseAdagrad",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Shampoo",
    "SkipNonFinite",
    "State",
    "StepDecay",
    "Transform",
    "Unscale",
    "Warmup",
    "WeightTransform",
    "Wrapper",
    "chain",
    "create",
    "from_singa",
]
