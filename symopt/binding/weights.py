"""The arrays given to `so.bind` and their state, through every change of structure."""

import copy
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from symopt.binding.arrays import named_arrays, spec_of
from symopt.binding.names import Names
from symopt.binding.options import Options
from symopt.binding.specs import GradientForm, WeightSpec
from symopt.binding.state import DRAWS, FirstDraws, Resident, adopt_state, keep_originals
from symopt.binding.step import BoundStep
from symopt.binding.sums import Accumulator
from symopt.binding.variables import COMMON
from symopt.errors import InputError
from symopt.graph.collector import without_collection
from symopt.graph.node import Node
from symopt.graph.settings import Setting
from symopt.optimizers.base import Optimizer
from symopt.runtime.addresses import ArrayLayouts
from symopt.runtime.checkpoint import PathLike, open_checkpoint, values_of, write_checkpoint
from symopt.runtime.feeds import is_device_array
from symopt.runtime.overlap import refuse_shared_memory
from symopt.runtime.stored import Stored

Key = tuple[str, str]  # of state: the name of its weight, and its key in `BoundStep.state`


class _Contents:
    """What the bound list or dict held when it was last looked at."""

    def __init__(self, params: Any, arrays: dict[str, Any]) -> None:
        self.arrays, self.names = arrays, Names(params)
        self._on_host = [array for array in arrays.values() if isinstance(array, np.ndarray)]
        self._layouts = ArrayLayouts(self._on_host)
        # NumPy refuses to resize, and so to move, an array to which there is a weak reference.
        owners = (each for array in self._on_host for each in (array, array.base))
        self._pins = [weakref.ref(each) for each in owners if isinstance(each, np.ndarray)]

    def are_current(self) -> bool:
        return (
            self.names.are_current()
            and self._layouts.addresses(self._on_host) == self._layouts.first_addresses
        )

    def former_names(self, arrays: dict[str, Any]) -> dict[str, str]:
        """For each of `arrays` that is no new weight, the name that it or its forerunner had."""
        by_identity = {id(array): name for name, array in self.arrays.items()}
        same = {name: by_identity[id(a)] for name, a in arrays.items() if id(a) in by_identity}
        if not self.names.has_positions:  # a key that stays goes on naming the same weight
            renamed = {name: old for name, old in same.items() if old not in arrays}
            return {name: name for name in arrays if name in self.arrays} | renamed
        new, gone = arrays.keys() - same.keys(), self.arrays.keys() - set(same.values())
        if not (new and gone):
            return same
        if new != gone or any(name != old for name, old in same.items()):
            raise InputError(
                "Arrays of the bound list were replaced while others were added, removed or "
                "moved, so it is unclear whose state is whose. Bind a dict, or make one of these "
                "changes, then call `step` or `read`, and then make the other."
            )
        return {name: name for name in arrays}


class BoundWeights:
    step: BoundStep
    _contents: _Contents
    _dormant: dict[Key, Stored]  # state that the rule does not use now, as a frozen weight's

    @without_collection
    def __init__(self, optimizer: Optimizer, params: Any, options: Options) -> None:
        self.optimizer, self.params = optimizer, params
        arrays = named_arrays(params)
        queue = next((array.queue for array in arrays.values() if is_device_array(array)), None)
        self.options = replace(options, device=queue) if options.device is None else options
        self.accumulator, self._first_draws = Accumulator(self.options), FirstDraws()
        specs = [spec_of(name, array, None) for name, array in arrays.items()]
        self._carry_on(BoundStep(optimizer, specs, self.options), arrays, {})

    @property
    def names(self) -> list[str]:
        return self._contents.names

    def refresh(self) -> None:
        """Catch up with the optimizer's settings, and with what the list or dict now holds."""
        if not self._contents.are_current():
            self._take_arrays()
        if not self.step.is_current():
            self.rebuild(self.step.specs, self.step.parts)

    def rebuild(self, specs: list[WeightSpec], parts: Setting | None) -> None:
        self._move(specs, parts, self._contents.arrays, {name: name for name in self.names})

    def _take_arrays(self) -> None:
        arrays, known = named_arrays(self.params), {spec.name: spec for spec in self.step.specs}
        former = self._contents.former_names(arrays)
        specs = []
        for name, array in arrays.items():
            old = known.get(former.get(name, ""))
            if old is not None and old.shape != array.shape:
                raise InputError(
                    f"The weight {name!r} had shape {old.shape} and now has {array.shape}, which "
                    "its state does not fit. Bind it again, or under another name."
                )
            if old is not None and old.name != name:
                self._refuse_other_settings(old.name, name)
            specs.append(spec_of(name, array, old and old.form))
        if specs == self.step.specs and all(name == old for name, old in former.items()):
            self._install(self._attached(self.step, arrays), arrays, self._dormant)
        else:
            self._move(specs, self.step.parts, arrays, former)
            self.accumulator.rename(former)

    def _refuse_other_settings(self, old: str, name: str) -> None:
        groups, modes = self.optimizer.groups, self.options.sparse_modes
        is_reconfigured = groups.changes.value != self._group_changes
        if modes(old) != modes(name) or not (is_reconfigured or groups.of(old) == groups.of(name)):
            raise InputError(
                f"The weight {old!r} is now {name!r}, and the two names have different settings. "
                "Bind a dict whose keys stay, or configure the weights again by their new names."
            )

    @without_collection
    def _move(
        self,
        specs: list[WeightSpec],
        parts: Setting | None,
        arrays: dict[str, Any],
        former: dict[str, str],
    ) -> None:
        """Go on with a new step. `former` gives the names that weights had in the present one."""
        step, store = BoundStep(self.optimizer, specs, self.options, parts), self.step.runtime.store
        values: dict[Key, Stored | Resident] = dict(self._dormant)
        for name, variables in self.step.state.items():
            for key, node in variables.items():
                if node in store.blocks or node in store.slots:
                    values[name, key] = Resident(store, node)
        now = {old: name for name, old in former.items()} | {COMMON: COMMON}
        keep_originals(step, self.step, former)
        self._carry_on(step, arrays, {(now[n], k): v for (n, k), v in values.items() if n in now})

    def _carry_on(
        self, step: BoundStep, arrays: dict[str, Any], values: dict[Key, Stored | Resident]
    ) -> None:
        taken: dict[Node, Stored | Resident] = {}
        for name, variables in step.state.items():
            for key, node in variables.items():
                if (name, key) in values:
                    taken[node] = values.pop((name, key))
                elif key == DRAWS:
                    first = self._first_draws.of(step, step.graph.variables[name])
                    taken[node] = Stored(np.array(first, np.int64))
        adopt_state(self._attached(step, arrays), taken)
        dormant = {k: v.stored() if isinstance(v, Resident) else v for k, v in values.items()}
        self._install(step, arrays, dormant)

    def _attached(self, step: BoundStep, arrays: Mapping[str, Any]) -> BoundStep:
        by_node = dict(zip(step.weights, arrays.values(), strict=True))
        refuse_shared_memory(by_node)
        for weight, array in by_node.items():
            step.runtime.attach(weight, array)
        return step

    def _install(self, step: BoundStep, arrays: dict[str, Any], dormant: dict[Key, Stored]) -> None:
        self._group_changes = self.optimizer.groups.changes.value
        contents = _Contents(self.params, arrays)
        step.names = contents.names
        vars(self).update(step=step, _contents=contents, _dormant=dormant)  # Ctrl-C cannot split it

    def save(self, path: PathLike) -> None:
        names = {(name, key): f"{name}/{key}" if name else key for name, key in self._dormant}
        description = {
            "optimizers": [self.optimizer.config()],
            "idle": {saved: name for (name, _), saved in names.items()},
            "sparse": [
                spec.name for spec in self.step.specs if spec.form.sparse and not spec.form.outer
            ],
        }
        dormant = {names[key]: value for key, value in self._dormant.items()}
        write_checkpoint(path, values_of(self.step.runtime) | dormant, description)

    def load(self, path: PathLike) -> None:
        with open_checkpoint(path) as checkpoint:
            (load_config,) = checkpoint.prepare_configs([self.optimizer])
            idle, sparse = (checkpoint.description.get(key, {}) for key in ("idle", "sparse"))
            # Whether a table is sparse decides how its state is narrowed.
            modes = {name: self.options.sparse_modes(name) for name in sparse}
            specs = [
                spec._replace(form=GradientForm(spec.form.dtype, modes.get(spec.name)))
                for spec in self.step.specs
            ]
            trial = copy.deepcopy(self.optimizer)
            checkpoint.prepare_configs([trial])[0]()
            # If nothing else differs, the present kernels and the memory of the state will do.
            is_same = (specs, trial.config()) == (self.step.specs, self.optimizer.config())
            tried = self.step if is_same else BoundStep(trial, specs, self.options)
            checkpoint.check_variables(tried.graph, idle)
            checkpoint.check_contents(self.step.runtime.threads)
            dormant = {
                (name, saved.removeprefix(f"{name}/")): checkpoint.value(saved)
                for saved, name in idle.items()
            }
            arrays = self._contents.arrays

            def resume() -> None:
                load_config()
                step = self.step
                if not (is_same and step.is_current()):
                    step = BoundStep(self.optimizer, specs, self.options, step.parts)
                    self._attached(step, arrays)
                self._install(step, arrays, dormant)
                checkpoint.commit(step.runtime, [])

            try:
                resume()
            except KeyboardInterrupt:
                resume()
                raise
