"""What all of symopt's torch optimizers do in place of torch's own step and loading."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._compile import _disable_dynamo
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from symopt.binding.plan import Options
from symopt.errors import SettingError
from symopt.optimizers.base import Optimizer
from symopt.optimizers.component import Component
from symopt.optimizers.transforms.constraints import Unscale
from symopt.torch.distributed import AllGather
from symopt.torch.groups import ParamGroup
from symopt.torch.link import Link, Masks
from symopt.torch.state import CODING
from symopt.torch.tensors import is_distributed, local, require_cpu

_NO_MASKS: Masks = {}
_UNSUPPORTED = {
    "differentiable": "autograd cannot follow a compiled step",
    "capturable": "a step on the CPU cannot be part of a CUDA graph",
}


class _Loaded:
    """Hides an entry from `load_state_dict`, which would cast it to its parameter's dtype."""

    def __init__(self, entry: Mapping[Any, Any]) -> None:
        self.entry = entry


class Compiled(torch.optim.Optimizer):
    report: dict[str, Any]  # what the rule exposed in the last step, such as "grad_norm"

    _rule: Optimizer
    _options: Options
    _first: tuple[Component, ...] = ()  # stages before the rule's own
    _link: Link | None = None
    _owners: AllGather | None = None  # the ranks that hold the other parameters
    _hidden: ClassVar[tuple[str, ...]] = ()  # state that torch's class does not have
    _shows_all: ClassVar[bool] = False  # whether there is state before a parameter's first gradient
    _sparse_only = False
    _pickled: ClassVar[tuple[str, ...]] = ("_rule", "_options", "report")

    def _keys(self) -> Collection[str]:
        """The keys of a parameter group that the rule follows."""
        raise NotImplementedError

    def _sparse_modes(self, name: str, group: ParamGroup) -> tuple[str, str]:
        return self._options.sparse_modes(name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            _refuse_unsupported(group)
            for param in group["params"]:
                if param.requires_grad:
                    shape = "unknown" if is_lazy(param) else tuple(param.shape)
                    require_cpu(local(param), f"A parameter of shape {shape}")
        except BaseException:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None, *, masks: Masks | None = None) -> Any:
        """One update. `masks` may give some parameters a boolean for each row to update."""
        if torch.compiler.is_compiling():
            return _uncompiled_step(self, closure, masks=masks)
        # torch's wrapper costs as much as a small step, so it runs only when it has work to do.
        # Where a subclass overrides `step`, torch has wrapped that.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or _profiler_enabled()
        ) and type(self).step is Compiled.step:
            arguments: dict[str, Any] = {"closure": closure, "masks": masks}
            return _hooked_step(self, **{k: v for k, v in arguments.items() if v is not None})
        return self._step(closure, masks)

    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch.compiler.is_compiling() or _profiler_enabled():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:  # without the profiler's wrapper, as in `step`
            for param in group["params"]:
                param.grad = None

    def _step(self, closure: Callable[[], Any] | None = None, masks: Masks | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():  # type: ignore[no-untyped-call,unused-ignore]
                loss = closure()
        if ("found_inf" in vars(self) or self._first) and not self._follow_scaler():
            return loss
        masks = masks or _NO_MASKS
        report = self._linked(masks).step(self, masks)
        if report is None:
            report = self._relink(masks).step(self, masks)
        assert report is not None
        self.report = report
        return loss

    def _linked(self, masks: Masks = _NO_MASKS) -> Link:
        link = self._link
        return link if link is not None and link.follow(self) else self._relink(masks)

    def _relink(self, masks: Masks) -> Link:
        link = self._new_link(masks)
        link.state.adopt(self.state)
        self._link = link
        return link

    def _new_link(self, masks: Masks) -> Link:
        for group in self.param_groups:
            _refuse_unsupported(group)
        return Link(self, self._link, masks)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler refuses to unscale float16 gradients, so the step does.

        For all others it is left to GradScaler: Lightning will not clip if this is true.
        """
        return any(p.dtype == torch.float16 for group in self.param_groups for p in group["params"])

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        pass  # torch's constructors set it for `fused`

    def _follow_scaler(self) -> bool:
        """Takes what GradScaler left on this object. Returns whether the step is to be taken."""
        if getattr(self, "found_inf", False):
            return False
        scale = getattr(self, "grad_scale", None)
        if scale is not None and not self._first:
            self._first = (Unscale(1.0),)
        if self._first:
            self._first[0].set(scale=1.0 if scale is None else float(scale))
        return True

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(type(self)._exported, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _exported(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            for key in self._keys():
                if key in group and not _is_data(group[key]):
                    del group[key]  # a schedule or a transform is code: loading leaves it as it is
            entries = (state_dict["state"].get(index, ()) for index in group["params"])
            is_coded = any(str(key).endswith(CODING) for entry in entries for key in entry)
            if is_coded and group.get("state_dtype") != "8bit":
                self._linked()  # converts the entries in place
        if any(map(is_distributed, self.state)):
            widened = self._linked().state.widened(self.state)
            for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
                for index, param in zip(saved["params"], group["params"], strict=True):
                    if param in widened:
                        state_dict["state"][index] = widened[param]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but it copies its input, checks it, and converts it to `state_dtype`."""
        with self.register_load_state_dict_pre_hook(_hide_entries):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state:  # from pickle or deepcopy, where the other caller is loading
            super().__setstate__(state)
            return
        loaded = {k: getattr(value, "entry", value) for k, value in state["state"].items()}
        entries = {k: _entry(v) if isinstance(v, Mapping) else v for k, v in loaded.items()}
        keys = self._keys()
        for group, current in zip(state["param_groups"], self.param_groups, strict=True):
            group.update({k: v for k, v in current.items() if k in keys and k not in group})
        before = {"state": self.state, "param_groups": self.param_groups, "_link": self._link}
        try:
            super().__setstate__(state | {"state": defaultdict(dict, entries)})
            if any(isinstance(key, Tensor) and entry for key, entry in entries.items()):
                self._adopt_loaded(loaded)
        except BaseException as error:
            vars(self).update(before)
            if isinstance(error, KeyError):  # from torch's class, which looks for its counts
                raise ValueError(
                    f"The loaded state has no {error}: it is another rule's."
                ) from None
            raise

    def _adopt_loaded(self, loaded: Mapping[Any, Any]) -> None:
        link = self._new_link(_NO_MASKS)
        link.state.refuse_foreign(self.state)
        if not link.state.would_narrow(self.state):  # else the first gradient decides
            link.state.adopt(self.state, copy=True)
            self._link = link
        for param, given in loaded.items():
            for key, value in given.items() if isinstance(given, Mapping) else ():
                if isinstance(value, Tensor) and self.state[param].get(key) is value:
                    self.state[param][key] = value.detach().clone()


def _entry(given: Mapping[Any, Any]) -> dict[Any, Any]:
    entry = dict(given)
    if isinstance(entry.get("step"), int | float):  # torch would round it to float32
        entry["step"] = torch.tensor(entry["step"], dtype=torch.float64)
    return entry


def _hide_entries(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    state_dict["state"] = {key: _Loaded(entry) for key, entry in state_dict["state"].items()}


def _refuse_unsupported(group: ParamGroup) -> None:
    for key, reason in _UNSUPPORTED.items():
        if group.get(key):
            raise SettingError(f"symopt.torch cannot honour {key}=True: {reason}.")


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return not callable(value) and not type(value).__module__.startswith(("symopt", "sympy"))


_uncompiled_step: Callable[..., Any] = _disable_dynamo(Compiled.step)
_hooked_step = torch.optim.Optimizer.profile_hook_step(Compiled._step)
