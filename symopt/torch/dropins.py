"""torch.optim's classes with a compiled step. Signatures and argument errors are inherited."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from symopt import optimizers as rules
from symopt.binding.options import Options
from symopt.errors import SettingError
from symopt.optimizers.schedules import is_sympy
from symopt.torch.base import Compiled
from symopt.torch.groups import STORAGE_KEYS
from symopt.torch.recipe import Recipe
from symopt.torch.tensors import device_name

_ADDED = (*STORAGE_KEYS, "device", "threads")


class DropIn(Compiled):
    """Beside torch's arguments: `state_dtype`, `rounding`, `seed`, `device` and `threads`.

    The first three may differ between parameter groups, which hold them only if they were given.
    """

    _make_rule: ClassVar[Callable[[], rules.Optimizer]]
    _arguments: ClassVar[tuple[str, ...]]  # of torch's class
    _traits: ClassVar[dict[str, Any]] = {}  # fields of the `Recipe`
    _fixed: ClassVar[tuple[str, ...]] = ()  # arguments that torch never reads from a group

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        theirs = [base for base in cls.__bases__ if base.__module__.startswith("torch.optim")]
        if theirs and "__init__" not in vars(cls):
            # Trainers and config tools read the signature.
            def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
                DropIn.__init__(self, *args, **kwargs)

            signature = inspect.signature(theirs[0].__init__)  # type: ignore[misc]
            cls._arguments = tuple(signature.parameters)
            added = [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
                for name in _ADDED
            ]
            parameters = [*signature.parameters.values(), *added]
            vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        rate = args[1] if len(args) > 1 else kwargs.get("lr")
        if callable(rate) or is_sympy(rate):
            raise SettingError(
                f"symopt.torch.{type(self).__name__} takes a number as lr, as torch's class does. "
                "Use a torch scheduler, or a rule with a schedule in symopt.torch.Optimizer."
            )
        added = {name: kwargs.pop(name, None) for name in _ADDED}
        rule = type(self)._make_rule()
        storage = rule.parsed({k: added[k] for k in STORAGE_KEYS if added[k] is not None})
        super().__init__(*args, **kwargs)
        rule.set(**{key: self.defaults[key] for key in self._fixed})
        options = Options(device_name(added["device"]), added["threads"])
        self._recipe = self._recipe_for(rule, options)
        self.report = {}
        self.defaults.update(storage)
        for group in self.param_groups:
            group.update(storage | group)
        self._after_init()

    def _recipe_for(self, rule: rules.Optimizer, options: Options) -> Recipe:
        # Other keys are the user's or another library's, which torch ignores: `lr_mult`, for one.
        theirs = {*self._arguments, "decoupled_weight_decay"}.difference(self._fixed)
        keys = [key for key in self.defaults if key in theirs and key in rule.declared]
        return Recipe(rule, options, (*keys, *STORAGE_KEYS), is_drop_in=True, **self._traits)

    def _after_init(self) -> None:
        """In place of a constructor, which would hide torch's signature."""


def _refuse_complex(optimizer: DropIn) -> None:
    """Takes back the last group if it has such a parameter, for which torch's step would raise."""
    if any(p.is_complex() and p.requires_grad for p in optimizer.param_groups[-1]["params"]):
        optimizer.param_groups.pop()
        raise RuntimeError(f"{type(optimizer).__name__} does not support complex parameters")


class SGD(DropIn, torch.optim.SGD):
    """torch.optim.SGD. As there, momentum also moves the rows that a sparse gradient leaves out."""

    _make_rule = rules.SGD
    _traits: ClassVar[dict[str, Any]] = {
        "hidden": ("step",),
        "signed": ("lr", "weight_decay", "momentum"),
        "momentum_moves_all_rows": True,
    }


class Adam(DropIn, torch.optim.Adam):
    """torch.optim.Adam."""

    _make_rule = rules.Adam


class AdamW(DropIn, torch.optim.AdamW):
    """torch.optim.AdamW."""

    _make_rule = rules.AdamW


class SparseAdam(DropIn, torch.optim.SparseAdam):
    """torch.optim.SparseAdam."""

    _traits: ClassVar[dict[str, Any]] = {"sparse_only": True}

    @staticmethod
    def _make_rule() -> rules.Optimizer:
        return rules.Adam(eps_before_correction=True)

    def _exported(self, state_dict: dict[str, Any]) -> None:
        super()._exported(state_dict)
        for index, entry in state_dict["state"].items():
            if "step" in entry:
                state_dict["state"][index] = entry | {"step": int(entry["step"])}


class Adagrad(DropIn, torch.optim.Adagrad):
    """torch.optim.Adagrad."""

    _make_rule = rules.Adagrad
    _fixed = ("initial_accumulator_value",)
    _traits: ClassVar[dict[str, Any]] = {"signed": ("lr", "weight_decay", "lr_decay")}

    def _after_init(self) -> None:
        # torch's constructor makes each sum in its parameter's dtype, which rounds the first value.
        first = self.defaults["initial_accumulator_value"]
        for param, entry in self.state.items():
            if param.dtype in (torch.float16, torch.bfloat16):
                entry["sum"] = torch.full_like(param, first, dtype=torch.float32)


class RMSprop(DropIn, torch.optim.RMSprop):
    """torch.optim.RMSprop."""

    _make_rule = rules.RMSprop


class Adadelta(DropIn, torch.optim.Adadelta):
    """torch.optim.Adadelta."""

    _make_rule = rules.Adadelta


class Adafactor(DropIn, torch.optim.Adafactor):
    """torch.optim.Adafactor."""

    _make_rule = rules.Adafactor

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        _refuse_complex(self)


class Adamax(DropIn, torch.optim.Adamax):
    """torch.optim.Adamax."""

    _make_rule = rules.Adamax


class NAdam(DropIn, torch.optim.NAdam):
    """torch.optim.NAdam."""

    _make_rule = rules.NAdam


class RAdam(DropIn, torch.optim.RAdam):
    """torch.optim.RAdam."""

    _make_rule = rules.RAdam


class Rprop(DropIn, torch.optim.Rprop):
    """torch.optim.Rprop."""

    _make_rule = rules.Rprop


class ASGD(DropIn, torch.optim.ASGD):
    """torch.optim.ASGD."""

    _make_rule = rules.ASGD


if hasattr(torch.optim, "Muon"):  # from torch 2.9

    class Muon(DropIn, torch.optim.Muon):
        """torch.optim.Muon, with its iteration in float32 where torch's is in bfloat16."""

        _make_rule = rules.Muon

        def add_param_group(self, param_group: dict[str, Any]) -> None:
            super().add_param_group(param_group)
            _refuse_complex(self)
