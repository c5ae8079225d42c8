"""What `state_dict` and `load_state_dict` do beyond torch's own."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.errors import InputError
from symopt.graph.coding import is_blocked
from symopt.torch.binding import Binding
from symopt.torch.coded import CODING, Codes, stored_state, unguarded
from symopt.torch.groups import is_data
from symopt.torch.recipe import ParamGroup, Recipe
from symopt.torch.state import Entry, State, shown
from symopt.torch.tensors import HOST, is_distributed, is_shared

# Saved in place of a schedule or a transform. Loading leaves the present one as it is.
_CODE = "<not saved>"


def strip_code(saved_groups: list[ParamGroup], recipe: Recipe) -> None:
    for group in saved_groups:
        keys = {*recipe.keys, *recipe.for_group(group).keys}
        group.update({k: _CODE for k in keys if k in group and not is_data(group[k])})


def complete_groups(loaded: list[ParamGroup], present: list[ParamGroup], recipe: Recipe) -> None:
    for group, current in zip(loaded, present, strict=True):
        if (
            group.get("optimizer") == _CODE
            and "optimizer" in recipe.keys
            and not recipe.rule_of(current)
        ):
            raise InputError(
                "A group of the loaded state had a rule of its own, which a state_dict does not "
                "hold. Give that group its 'optimizer' when you make this optimizer."
            )
        for key in {*recipe.keys, *recipe.for_group(current).keys}:
            if isinstance(value := group.get(key, _CODE), str) and value == _CODE:
                group.pop(key, None)
                group.update({key: current[key]} if key in current else {})


def is_coded(entry: object) -> bool:
    return isinstance(entry, dict) and any(str(key).endswith(CODING) for key in entry)


def guard_codes(state: Mapping[Any, Any]) -> None:
    """After unpickling, which gives plain tensors."""
    for entry in filter(is_coded, state.values()):
        for key in [key for key in entry if f"{key}{CODING}" in entry]:
            if type(entry[key]) is Tensor and entry[key].dtype == torch.uint8:
                entry[key] = entry[key].as_subclass(Codes)


def widened_entries(binding: Binding, state: State) -> dict[Tensor, Entry]:
    """The entries of sharded parameters with 8-bit state as float32, which can be resharded."""
    entries = {}
    for each, variables in zip(binding.parameters, binding.state.variables, strict=True):
        if is_distributed(each.tensor) and is_coded(state.get(each.tensor)):
            entry = entries[each.tensor] = dict(state[each.tensor])
            for key, node in variables.items():
                if key in entry and is_blocked(node):
                    stored = stored_state(entry, key, node, f"The state {key!r} of {each}")
                    entry[key] = shown(each, node, stored.decoded(node).astype(np.float32))
                    entry.pop(key + CODING, None)
    return entries


def loaded_state(state_dict: Mapping[str, Any], groups: list[ParamGroup]) -> dict[Any, Any]:
    """By parameter, as torch would have it, but with nothing cast to the parameter's dtype."""
    numbers = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
    tensors = chain.from_iterable(group["params"] for group in groups)
    by_number = dict(zip(numbers, tensors, strict=True))
    state: dict[Any, Any] = defaultdict(dict)
    for key, entry in state_dict["state"].items():
        if key in by_number and isinstance(entry, Mapping):
            entry = dict(entry)
            if isinstance(entry.get("step"), int | float):  # torch would round it to float32
                entry["step"] = torch.tensor(entry["step"], dtype=torch.float64, device=HOST)
        state[by_number.get(key, key)] = entry
    return state


def adopt_loaded(binding: Binding, state: State, recipe: Recipe) -> bool:
    """Check `state` and give it memory of its own. Returns whether `binding` now holds it."""
    given = {tensor: dict(entry) for tensor, entry in state.items() if isinstance(tensor, Tensor)}
    is_undecided = False
    for each, variables in zip(binding.parameters, binding.state.variables, strict=True):
        entry = {k: v for k, v in given.get(each.tensor, {}).items() if v is not None}
        own = [k for k, node in variables.items() if "/" not in k and node.tensor.owner is not None]
        lacking = [key for key in own if key not in entry and key not in recipe.hidden]
        extra = [key for key in entry if key not in variables and "/" not in str(key)]
        if lacking and set(extra) - {"global_step", "step"}:  # or it would be a silent new start
            raise InputError(
                f"The state of {each} has {extra} but not {lacking}: it is that of another kind "
                "of optimizer."
            )
        # A vector has 16-bit state in place of 8-bit if it is sparse, as its gradient will tell.
        is_undecided |= any(
            is_blocked(node) and getattr(entry.get(key), "dtype", None) == torch.bfloat16
            for key, node in variables.items()
            if node.ndim == 1
        )
    if not is_undecided:
        binding.state.adopt(state, loading=True)
    for tensor, entry in given.items():
        for key, value in entry.items():
            is_given = isinstance(value, Tensor) and state[tensor].get(key) is value
            if is_given and not is_shared(unguarded(value)):
                state[tensor][key] = unguarded(value).detach().clone()
    guard_codes(state)
    return not is_undecided
