"""An optimizer, the caller's arrays and their state, through every change of plan."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from symopt.binding.arrays import named_arrays, slot_of
from symopt.binding.identity import WriteableArrays
from symopt.binding.plan import Form, Options, Plan, Slot
from symopt.errors import InputError
from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.runtime.checkpoint import PathLike, open_checkpoint, values_of, write_checkpoint
from symopt.runtime.feeds import is_device_array
from symopt.runtime.overlap import refuse_shared_memory
from symopt.runtime.stored import Stored, coding_of


class Bound:
    plan: Plan

    def __init__(self, optimizer: Optimizer, params: Any, options: Options) -> None:
        self.optimizer, self.params = optimizer, params
        arrays = named_arrays(params)
        queue = next((array.queue for array in arrays.values() if is_device_array(array)), None)
        self.options = replace(options, device=queue) if options.device is None else options
        # State that the rule does not use at present, such as a frozen weight's, by its weight.
        self.idle: dict[str, tuple[str, Stored]] = {}
        slots = [slot_of(name, array, None) for name, array in arrays.items()]
        self._install(self._attached(Plan(optimizer, slots, self.options), arrays), arrays)

    def follow(self) -> None:
        """Catch up with the optimizer's settings, and with what the list or dict now holds."""
        params = self.params
        is_dict = self._keys is not None
        if not (
            self._held.are(params.values() if is_dict else params)
            and (not is_dict or list(params) == self._keys)
        ):
            self._follow_arrays()
        if not self.plan.is_current():
            self.replan(self.plan.slots, self.plan.parts)

    def _follow_arrays(self) -> None:
        arrays, known = named_arrays(self.params), {slot.name: slot for slot in self.plan.slots}
        slots = []
        for name, array in arrays.items():
            old = known.get(name)
            if old is not None and old.shape != array.shape:
                raise InputError(
                    f"The weight {name!r} had shape {old.shape} and now has {array.shape}, which "
                    "its state does not fit. Bind it again, or under another name."
                )
            slots.append(slot_of(name, array, old and old.form))
        if slots == self.plan.slots:
            self._install(self._attached(self.plan, arrays), arrays)
        else:
            self.replan(slots, self.plan.parts, arrays)

    def replan(
        self, slots: list[Slot], parts: Setting | None, arrays: dict[str, Any] | None = None
    ) -> None:
        """Move to a new plan. State goes with it by name, converted if its storage changed."""
        arrays = dict(zip(self.names, self.arrays, strict=True)) if arrays is None else arrays
        old, new = (
            self.plan,
            self._attached(Plan(self.optimizer, slots, self.options, parts), arrays),
        )
        source, store = old.runtime.store, new.runtime.store
        kept = {name: value for name, value in self.idle.items() if value[0] in arrays}
        for name, node in old.graph.variables.items():
            owner = node.tensor.owner
            is_state = owner.name in arrays if owner is not None else node.tensor.role != "weight"
            if not is_state or not (node in source.blocks or node in source.slots):
                continue
            successor = new.graph.variables.get(name)
            if successor is None or not store.share(successor, source, node):
                value = Stored(source.read(node), coding_of(node))
                kept[name] = ("" if owner is None else owner.name, value)
        resumed = [node for name, node in new.graph.variables.items() if name in kept]
        store.ensure(resumed)
        for node in resumed:
            store.write(node, kept.pop(node.name)[1].converted(node))
        new.keep_originals(old)
        self._install(new, arrays, idle=kept)

    def _attached(self, plan: Plan, arrays: Mapping[str, Any]) -> Plan:
        by_node = dict(zip(plan.weights, arrays.values(), strict=True))
        refuse_shared_memory(by_node)
        for weight, array in by_node.items():
            plan.runtime.attach(weight, array)
        return plan

    def _install(self, plan: Plan, arrays: Mapping[str, Any], **others: Any) -> None:
        self.names: list[str]
        self.arrays: list[Any]
        self._keys: list[Any] | None
        self._held: WriteableArrays
        vars(self).update(  # in one call, which Ctrl-C cannot split
            plan=plan,
            names=list(arrays),
            arrays=list(arrays.values()),
            _keys=list(self.params) if isinstance(self.params, Mapping) else None,
            _held=WriteableArrays(arrays.values()),
            **others,
        )

    def save(self, path: PathLike) -> None:
        idle = {name: value for name, (_, value) in self.idle.items()}
        description = {
            "optimizers": [self.optimizer.config()],
            "idle": {name: weight for name, (weight, _) in self.idle.items()},
            "sparse": [slot.name for slot in self.plan.slots if slot.form.sparse],
        }
        write_checkpoint(path, values_of(self.plan.runtime) | idle, description)

    def load(self, path: PathLike) -> None:
        with open_checkpoint(path) as checkpoint:
            (load_config,) = checkpoint.prepare_configs([self.optimizer])
            idle, sparse = (checkpoint.description.get(key, {}) for key in ("idle", "sparse"))
            # Whether a table is sparse decides how its state is narrowed.
            modes = {name: self.options.sparse_modes(name) for name in sparse}
            slots = [
                slot._replace(form=Form(slot.form.dtype, modes.get(slot.name)))
                for slot in self.plan.slots
            ]
            trial = copy.deepcopy(self.optimizer)
            checkpoint.prepare_configs([trial])[0]()
            checkpoint.check_variables(Plan(trial, slots, self.options).graph, idle)
            checkpoint.check_contents()
            kept = {name: (weight, checkpoint.value(name)) for name, weight in idle.items()}
            arrays = dict(zip(self.names, self.arrays, strict=True))

            def resume() -> None:
                load_config()
                plan = Plan(self.optimizer, slots, self.options, self.plan.parts)
                self._install(self._attached(plan, arrays), arrays, idle=kept)
                checkpoint.commit(plan.runtime, [])

            try:
                resume()
            except KeyboardInterrupt:
                resume()
                raise
