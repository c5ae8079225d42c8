"""A checkpoint taken while averages stand in for the weights also holds the weights themselves."""

import zlib

import torch
from torch import Tensor

from symopt.errors import InputError, StructureError
from symopt.torch.binding import Binding
from symopt.torch.state import Entry, State
from symopt.torch.tensors import as_tensor, is_distributed, values_of

WEIGHT = "averaging/weight"
CHECKSUM = "averaging/checksum"  # of the average that stood in
_COUNTS = ("global_step", "step")


def entries_with_weights(binding: Binding | None, state: State) -> dict[Tensor, Entry]:
    if binding is None or not (originals := binding.step.runtime.originals):
        return {}
    entries = {}
    for tensor, weight in zip(binding.tensors, binding.step.weights, strict=True):
        if is_distributed(tensor):
            raise StructureError(
                "Sharded parameters are swapped for their averages, so a checkpoint would lose the "
                "weights. Take the optimizer's state_dict before `apply`, or after `restore`."
            )
        if weight in originals and state.get(tensor):
            value = as_tensor(originals[weight].copy())
            value = torch.view_as_complex(value) if tensor.is_complex() else value
            entries[tensor] = state[tensor] | {WEIGHT: value, CHECKSUM: _checksum(tensor)}
    return entries


def marked(entry: Entry) -> Entry:
    """Some loaders drop the keys that a new optimizer lacks, so a negative count tells of them."""
    return entry | {key: -1 - entry[key] for key in _COUNTS if key in entry}


def unmark(state: State) -> None:
    for entry in (entry for entry in state.values() if isinstance(entry, dict)):
        if any("/" in str(key) for key in entry):  # as the state of an average has
            negative = [key for key in _COUNTS if key in entry and entry[key] < 0]
            if negative and WEIGHT not in entry:
                raise InputError(
                    "This state was saved while averages stood in for the weights, and was loaded "
                    f"without the weights, which are under {WEIGHT!r}. torch.distributed."
                    "checkpoint leaves them out: convert it with dcp_to_torch_save."
                )
            entry.update({key: -1 - entry[key] for key in negative})


def put_back_weights(state: State, is_last: bool) -> bool:
    """Replace the averages that were saved as the model. Returns whether `state` has weights.

    The model may be loaded before or after the optimizer, so they stay there until `is_last`.
    """
    holders = [t for t, entry in state.items() if isinstance(entry, dict) and WEIGHT in entry]
    for tensor in holders:
        entry = state[tensor]
        if not tensor.is_meta and entry[CHECKSUM] == _checksum(tensor):
            with torch.no_grad():
                tensor.copy_(entry[WEIGHT])
        if is_last:
            del entry[WEIGHT], entry[CHECKSUM]
    return bool(holders) and not is_last


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(values_of(tensor, "A parameter").tobytes())
