"""torch.optim's classes with a compiled step. Signatures and argument errors are inherited."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch

from symopt import optimizers as rules
from symopt.binding.plan import Options
from symopt.errors import SettingError
from symopt.optimizers.schedules import is_sympy
from symopt.torch.base import Compiled
from symopt.torch.groups import ParamGroup
from symopt.torch.link import Link, Masks
from symopt.torch.tensors import device_name

_STORAGE = ("state_dtype", "rounding", "seed")
_ADDED = (*_STORAGE, "device", "threads")


class DropIn(Compiled):
    """Beside torch's arguments: `state_dtype`, `rounding`, `seed`, `device` and `threads`.

    The first three may differ between parameter groups, which hold them only if they were given.
    """

    _make_rule: ClassVar[Callable[[], rules.Optimizer]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        theirs = [base for base in cls.__bases__ if base.__module__.startswith("torch.optim.")]
        if theirs and "__init__" not in vars(cls):
            # Trainers and config tools read the signature.
            def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
                DropIn.__init__(self, *args, **kwargs)

            signature = inspect.signature(theirs[0].__init__)  # type: ignore[misc]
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
        self._rule = type(self)._make_rule()
        self._options = Options(device_name(added["device"]), added["threads"])
        self.report = {}
        storage = self._rule.parsed({k: added[k] for k in _STORAGE if added[k] is not None})
        super().__init__(*args, **kwargs)
        self.defaults.update(storage)
        for group in self.param_groups:
            group.update(storage | group)

    def _keys(self) -> Collection[str]:
        # Other keys are the user's own, which torch ignores: a `lr_mult`, for one.
        return (self.defaults.keys() & self._rule.declared.keys()) | set(_STORAGE)


class SGD(DropIn, torch.optim.SGD):
    """torch.optim.SGD. As there, momentum also moves the rows that a sparse gradient leaves out."""

    _make_rule = rules.SGD
    _hidden = ("step",)

    def _sparse_modes(self, name: str, group: ParamGroup) -> tuple[str, str]:
        return ("sum", "zero" if group["momentum"] else "skip")


class Adam(DropIn, torch.optim.Adam):
    """torch.optim.Adam."""

    _make_rule = rules.Adam


class AdamW(DropIn, torch.optim.AdamW):
    """torch.optim.AdamW."""

    _make_rule = rules.AdamW


class SparseAdam(DropIn, torch.optim.SparseAdam):
    """torch.optim.SparseAdam."""

    _sparse_only = True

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

    def _new_link(self, masks: Masks) -> Link:
        # torch's constructor makes each sum in its parameter's dtype, which rounds the first value.
        for param, entry in self.state.items():
            if entry and not entry["step"] and entry["sum"].element_size() == 2:
                first = self.defaults["initial_accumulator_value"]
                if torch.equal(entry["sum"], torch.full_like(entry["sum"], first)):
                    entry["sum"] = torch.full_like(param, first, dtype=torch.float32)
        return super()._new_link(masks)


class RMSprop(DropIn, torch.optim.RMSprop):
    """torch.optim.RMSprop."""

    _make_rule = rules.RMSprop


class Adadelta(DropIn, torch.optim.Adadelta):
    """torch.optim.Adadelta."""

    _make_rule = rules.Adadelta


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
