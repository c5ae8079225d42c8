"""Drop-in replacements for torch.optim's classes, and `Optimizer` for any symopt rule."""

from typing import TYPE_CHECKING

from symopt import optimizers as _rules
from symopt.torch import dropins as _dropins
from symopt.torch import version as _version  # noqa: F401
from symopt.torch.dropins import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)
from symopt.torch.generic import Optimizer
from symopt.torch.in_backward import step_in_backward
from symopt.torch.lazy.hooks import lazy_gradients

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lazy_gradients",
    "step_in_backward",
]

if hasattr(_dropins, "Muon"):
    Muon = _dropins.Muon
    __all__ += ["Muon"]

if not TYPE_CHECKING:  # so that type checkers still see misspelt names

    def __getattr__(name):
        rule, advice = getattr(_rules, name, None), ""
        if isinstance(rule, type) and issubclass(rule, _rules.Optimizer):
            advice = f" Use symopt.torch.Optimizer(parameters, symopt.{name}(...))."
        elif name == "LBFGS":
            advice = f" Use torch.optim.{name}."
        raise AttributeError(f"module 'symopt.torch' has no attribute {name!r}.{advice}")
