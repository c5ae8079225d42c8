"""What all of symopt's torch optimizers do in place of torch's own step and loading."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook as register_post_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook as register_pre_hook
from torch.utils.hooks import RemovableHandle

from symopt.binding.options import Options
from symopt.errors import SettingError
from symopt.graph.collector import without_collection
from symopt.optimizers.base import Optimizer
from symopt.optimizers.transforms.constraints import Unscale
from symopt.torch import checkpoints, places
from symopt.torch.binding import Binding, Masks
from symopt.torch.coded import unguarded
from symopt.torch.device_scalars import with_host_counts
from symopt.torch.inputs import Inputs, refuse_inputs
from symopt.torch.parameters import SeveralDevicesError
from symopt.torch.recipe import Recipe
from symopt.torch.report import Report, read
from symopt.torch.several import SeveralDevices
from symopt.torch.state import Entry
from symopt.torch.switching import switched
from symopt.torch.tensors import is_distributed, local

NO_MASKS: Masks = {}


def _table_of(register: Callable[[Any], RemovableHandle]) -> Any:
    with register(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


class Compiled(torch.optim.Optimizer):
    _report: Report
    _recipe: Recipe
    _binding: Binding | None = None
    _several: SeveralDevices | None = None  # in its place, once the parameters have needed that
    _finish_step: Callable[[Masks | None], None] | None = None  # under `step_in_backward`
    _pickled: ClassVar[tuple[str, ...]] = ("report",)

    @property
    def report(self) -> dict[str, Any]:
        """What the rule exposed in the last step, such as "grad_norm". It waits for a GPU."""
        return read(self._report)

    @report.setter
    def report(self, report: dict[str, Any]) -> None:
        self._report = report

    def _recipe_for(self, rule: Optimizer, options: Options) -> Recipe:
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # In a loaded group it only describes the machine that wrote it, and is left alone.
        key = "differentiable"
        if isinstance(param_group, dict) and param_group.get(key, self.defaults.get(key)):
            raise SettingError(
                f"symopt.torch cannot honour {key}=True: autograd cannot follow a compiled step."
            )
        super().add_param_group(param_group)

    @cached_property
    def _hook_tables(self) -> list[Any]:
        """The dicts that hold the hooks of a step: this optimizer's, and every optimizer's."""
        own = (self.register_step_pre_hook, self.register_step_post_hook)
        return list(map(_table_of, (*own, register_pre_hook, register_post_hook)))

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        masks: Masks | None = None,
        inputs: Inputs = None,
    ) -> Any:
        """One update. `masks` may give some parameters a boolean for each row to update.

        `inputs` has what the rule takes beside gradients, by name: a value, or a dict by parameter.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Compiled.step)(self, closure, masks=masks, inputs=inputs)  # type: ignore[no-untyped-call]
        # torch's wrapper runs hooks and labels the step for the profiler. It costs as much as a
        # small step, which thus goes without a label. torch wraps a subclass's `step` itself.
        is_brief = self._binding is not None and self._binding.is_brief
        if (not is_brief or any(self._hook_tables)) and type(self).step is Compiled.step:
            arguments: dict[str, Any] = {"closure": closure, "masks": masks, "inputs": inputs}
            return _hooked_step(self, **{k: v for k, v in arguments.items() if v is not None})
        return self._step(closure, masks, inputs)

    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch.compiler.is_compiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:  # without the profiler's label, as in `step`
            for param in group["params"]:
                param.grad = None

    def _step(
        self,
        closure: Callable[[], Any] | None = None,
        masks: Masks | None = None,
        inputs: Inputs = None,
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():  # type: ignore[no-untyped-call,unused-ignore]
                loss = closure()
        if self._finish_step is not None:
            refuse_inputs(inputs, "under step_in_backward")
            self._finish_step(masks)
            return loss
        recipe = self._recipe
        is_scaled = "found_inf" in vars(self) or recipe.first or recipe.scaler.found_inf is not None
        if is_scaled and not self._read_scaler():
            return loss
        masks = masks or NO_MASKS
        try:
            binding = None if self._several else self._bound(masks)
        except SeveralDevicesError:
            binding = None
        if binding is None:
            refuse_inputs(inputs, "for parameters on several devices")
            self._before_parts()
            self._binding, self._several = None, self._several or SeveralDevices()
            self._report = self._several.step(self.param_groups, self.state, self._recipe, masks)
            return loss
        report = binding.run(self.param_groups, self.state, masks, inputs)
        if report is None:
            rebind = partial(self._rebind, masks)
            self._binding = switched(
                binding, self.param_groups, self.state, self._recipe, masks, rebind
            )
            report = self._binding.run(self.param_groups, self.state, masks, inputs)
        assert report is not None
        self._report = report
        return loss

    def _before_parts(self) -> None:
        """What `_bound` does beside binding, for a step that is taken in parts."""

    def _bound(self, masks: Masks = NO_MASKS) -> Binding:
        binding = self._binding
        if binding is not None and binding.refresh(self.param_groups, self.state, self._recipe):
            return binding
        return self._rebind(masks)

    @without_collection
    def _rebind(self, masks: Masks) -> Binding:
        binding = Binding(self.param_groups, self._recipe, self._binding, masks)
        binding.state.adopt(self.state)
        self._binding = binding
        return binding

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """What GradScaler asks an optimizer. It refuses to unscale float16, so the step does.

        It is also true where a step must not wait for a GPU. For all others, as in torch, it is
        left to GradScaler: Lightning will not clip if this is true.
        """
        is_asked = any(group.get("fused") or group.get("capturable") for group in self.param_groups)
        if (is_asked or not self._recipe.is_drop_in) and self._is_on_one_device():
            return True
        return any(p.dtype == torch.float16 for group in self.param_groups for p in group["params"])

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        pass  # torch's constructors set it for `fused`

    def _read_scaler(self) -> bool:
        """Takes what GradScaler left on this object. Returns whether the step is to be taken."""
        found_inf, scale = (local(getattr(self, k, None)) for k in ("found_inf", "grad_scale"))
        is_read_there = isinstance(found_inf, Tensor) and self._is_on_one_device()
        if not is_read_there and found_inf:
            return False
        if scale is not None and not self._recipe.first:
            self._recipe = replace(self._recipe, first=(Unscale(1.0),))
        flags = self._recipe.scaler
        flags.found_inf, flags.scales = found_inf if is_read_there else None, {}
        for unscale in self._recipe.first:
            if is_read_there and isinstance(scale, Tensor):
                flags.scales[unscale.settings["scale"]] = scale
            else:
                unscale.set(scale=1.0 if scale is None else float(scale))
        return True

    def _is_on_one_device(self) -> bool:
        """Whether Triton steps all of the parameters, in one place."""
        by_device = {p.device: p for group in self.param_groups for p in group["params"]}
        if self._several is not None or len(by_device) != 1:
            return False
        (tensor,) = by_device.values()
        return not tensor.is_meta and places.place_of(tensor, self._recipe.options).by_triton

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(type(self)._exported, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _exported(self, state_dict: dict[str, Any]) -> None:
        if stepper := self._several or self._binding:
            stepper.raise_refusal()
        checkpoints.strip_code(state_dict["param_groups"], self._recipe)
        replaced = self._saved_entries()
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                entry = replaced.get(param, state_dict["state"].get(index))
                if checkpoints.is_coded(entry):
                    entry = {key: unguarded(value) for key, value in entry.items()}
                if entry is not None:
                    state_dict["state"][index] = entry
        state_dict["state"].update(with_host_counts(state_dict["state"]))

    def _saved_entries(self) -> dict[Tensor, Entry]:
        """Those that a checkpoint holds in another form than `state` does."""
        for group in self.param_groups:
            coded = [p for p in group["params"] if checkpoints.is_coded(self.state.get(p))]
            if coded and (group.get("state_dtype") != "8bit" or any(map(is_distributed, coded))):
                # Binding converts the entries, in place, to the `state_dtype` of their groups.
                if self._several is None:
                    return checkpoints.widened_entries(self._bound(), self.state)
                shares = self._several.shares(self.param_groups, self._recipe).values()
                bindings = (share.bound(self.state, NO_MASKS) for share in shares)
                entries = (checkpoints.widened_entries(each, self.state) for each in bindings)
                return {tensor: entry for each in entries for tensor, entry in each.items()}
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but it copies its input, checks it, and converts it to `state_dtype`."""
        before = {"state": self.state, "param_groups": self.param_groups, "_binding": self._binding}
        given: dict[str, Any] = {}

        def withhold(_: object, state_dict: dict[str, Any]) -> None:
            given.update(state_dict)
            state_dict["state"] = {}  # torch would cast each entry to its parameter's dtype

        def install(_: object) -> None:
            try:
                checkpoints.complete_groups(self.param_groups, before["param_groups"], self._recipe)  # type: ignore[arg-type]
                self._load(checkpoints.loaded_state(given, self.param_groups))
            except BaseException:
                vars(self).update(before)
                raise

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @without_collection
    def _load(self, state: dict[Any, Any]) -> None:
        try:
            self.__setstate__({"state": state, "param_groups": self.param_groups})
        except KeyError as error:  # from torch's class, which looks for its counts
            raise ValueError(f"The loaded state has no {error}: it is another rule's.") from None
        if any(isinstance(key, Tensor) and entry for key, entry in state.items()):
            try:
                binding = Binding(self.param_groups, self._recipe, self._binding, NO_MASKS)
            except SeveralDevicesError:
                for share in SeveralDevices().shares(self.param_groups, self._recipe).values():
                    binding = Binding(share.groups, share.recipe, None, NO_MASKS)
                    checkpoints.adopt_loaded(binding, self.state, share.recipe)
                return
            if checkpoints.adopt_loaded(binding, self.state, self._recipe):
                self._binding = binding

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self._pickled}
        own |= {"_rule": self._recipe.rule, "_options": self._recipe.options}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "report" in state:
            self.report = vars(self).pop("report")
        if "_rule" in state:  # from pickle or deepcopy; wrappers and loading give only some keys
            self._recipe = self._recipe_for(vars(self).pop("_rule"), vars(self).pop("_options"))
            checkpoints.guard_codes(self.state)


_hooked_step = torch.optim.Optimizer.profile_hook_step(Compiled._step)
