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
        # For each dtype and operation: the region, and where its values come from and go to.
        self._kinds: list[tuple[Tensor, Tensor, Tensor, str]] = []
        offsets = np.array([message.local_offsets, message.global_offsets])
        for dtype in (FLOAT32, FLOAT64):
            region = tensor_at(block, (block.size // dtype.itemsize,), dtype)
            for op in _REDUCTIONS:
                chosen = [(n.dtype, n.reduction.op) == (dtype, op) for n in message.nodes]
                if any(chosen):
                    places = memory.new_array((2, sum(chosen)), INT64)
                    places.set(offsets[:, chosen] // dtype.itemsize)
                    self._kinds.append((region, places.tensor[0], places.tensor[1], op))

    def __call__(self) -> None:
        local = [region.index_select(0, sources).double() for region, sources, *_ in self._kinds]
        gathered = torch.split(self._gather.on_device(torch.cat(local)), list(map(len, local)), 1)
        for (region, _, targets, op), columns in zip(self._kinds, gathered, strict=True):
            region.index_copy_(0, targets, _REDUCTIONS[op](columns, 0).to(region.dtype))  # type: ignore[operator]
