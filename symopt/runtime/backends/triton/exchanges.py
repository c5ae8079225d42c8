"""Reductions over several processes, on values that stay on the device."""

from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from symopt.codegen.plan import Exchange
from symopt.graph.node import FLOAT32, FLOAT64, INT64
from symopt.runtime.backends.triton.memory import TorchMemory, tensor_at
from symopt.runtime.memory import Block

_REDUCTIONS = {"add": torch.sum, "maximum": torch.amax, "minimum": torch.amin}


@runtime_checkable
class TensorGather(Protocol):
    def on_device(self, values: Tensor) -> Tensor:
        """One row of `values` for each rank, without making the host wait."""


class DeviceExchange:
    """`graph.ranks.exchange`, in torch's operations. `block` is the region of reductions."""

    def __init__(
        self, memory: TorchMemory, block: Block, message: Exchange, gather: TensorGather
    ) -> None:
        self._gather = gather
        self._message = memory.zeros((len(message.nodes),), FLOAT64)
        # For each dtype and operation: the region, and the places of its values there before, in
        # the message, and there after.
        self._kinds: list[tuple[Tensor, list[Tensor], str]] = []
        offsets = np.array([message.local_offsets, message.global_offsets])
        for dtype in (FLOAT32, FLOAT64):
            region = tensor_at(block, (block.size // dtype.itemsize,), dtype)
            for op in _REDUCTIONS:
                chosen = [(n.dtype, n.reduction.op) == (dtype, op) for n in message.nodes]
                if any(chosen):
                    places = memory.new_array((3, sum(chosen)), INT64)
                    before, after = offsets[:, chosen] // dtype.itemsize
                    places.set(np.array([before, np.flatnonzero(chosen), after]))
                    self._kinds.append((region, list(places.tensor), op))

    def __call__(self) -> None:
        for region, (before, within, _), _ in self._kinds:
            self._message.index_copy_(0, within, region.index_select(0, before).double())
        gathered = self._gather.on_device(self._message)
        for region, (_, within, after), op in self._kinds:
            combined = _REDUCTIONS[op](gathered.index_select(1, within), 0)  # type: ignore[operator]
            region.index_copy_(0, after, combined.to(region.dtype))
