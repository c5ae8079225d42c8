"""Step counts and other scalars on a device, where `optimizer.state` holds the very memory."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from symopt.graph.node import FLOAT64, INT64, Node
from symopt.runtime.backends.triton.arrays import TORCH_DTYPES, TensorArray
from symopt.runtime.store import Store
from symopt.torch.places import Place

_EXACT_IN_FLOAT32 = 2**24


class DeviceScalars:
    """In place of `Scalars`. Kernels see what the user writes, so a step need read nothing."""

    exact_for = math.inf

    def __init__(self, store: Store, variables: list[Node], place: Place) -> None:
        self._store, self._variables, self._place = store, variables, place

    def is_own(self, tensor: Tensor) -> bool:
        return False

    def adopt(
        self, numbers: Mapping[Node, float], kept: Mapping[Node, Tensor]
    ) -> dict[Node, Tensor]:
        tensors = {
            node: tensor
            for node, tensor in kept.items()
            if self._place.holds(tensor)
            and (tensor.dtype, tensor.shape) == (TORCH_DTYPES[node.dtype], ())
        }
        for dtype in (INT64, FLOAT64):
            nodes = [n for n in self._variables if n.dtype == dtype and n not in tensors]
            values = np.zeros(len(nodes), dtype)
            for position, node in enumerate(nodes):
                if node in numbers:
                    values[position] = numbers[node]
                else:
                    self._store.graph.write_initial(node, values[position, ...])
            tensors.update(zip(nodes, torch.tensor(values, device=self._place.device), strict=True))
        for node, tensor in tensors.items():
            self._store.attach(node, TensorArray(tensor))
        return tensors

    def read(self) -> bool:
        return True

    def write(self) -> None:
        """The device has written them."""


def with_host_counts(entries: Mapping[int, dict[str, object]]) -> dict[int, dict[str, object]]:
    """Those of a state_dict's entries that count in int64, with the float that torch keeps."""
    changed: dict[int, dict[str, object]] = {}
    for index, entry in entries.items():
        for key, value in entry.items() if isinstance(entry, dict) else ():
            is_count = str(key).rpartition("/")[2] == "step"
            if is_count and type(value) is Tensor and (value.dtype, value.ndim) == (torch.int64, 0):
                count = int(value)
                dtype = torch.float32 if count < _EXACT_IN_FLOAT32 else torch.float64
                shown = torch.tensor(count, dtype=dtype, device="cpu")
                changed.setdefault(index, dict(entry))[key] = shown
    return changed
