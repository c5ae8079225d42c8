"""Puts the shards of a tensor together, and cuts it up again, for rules on whole matrices."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from symopt.graph.lengths import Shape
from symopt.graph.tensor import Array

# Whoever drops a message last frees its tensors, which takes Python's lock. If that is one of
# gloo's threads while Python exits, the process aborts. So the latest messages are held here.
_sent: deque[object] = deque(maxlen=2)


@dataclass(frozen=True)
class Chunks:
    """Shards as `torch.chunk` cuts them. They travel padded to one length, with `axis` first."""

    group: Any
    device: torch.device  # where the group's messages must lie

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    def collect(self, shard: Array, axis: int, shape: Shape, owner: int | None) -> tuple[Array]:
        own = self._padded(shard, axis, shape, 1)
        parts = own.new_empty(self.size, *own.shape) if owner in (None, self.rank) else None
        listed = None if parts is None else list(parts)
        if owner is None:
            _finish(dist.all_gather(listed, own, self.group, async_op=True))
        else:
            _finish(dist.gather(own, listed, group=self.group, async_op=True, group_dst=owner))
        if parts is None:
            return (np.empty((0, 0), shard.dtype),)
        return (_unpadded(parts.flatten(0, 1), axis, shape[axis]),)

    def hand_out(self, whole: Array, axis: int, shape: Shape, owner: int) -> tuple[Array]:
        nothing = np.empty((*shape[:axis], 0, *shape[axis + 1 :]), whole.dtype)
        own, parts = self._padded(nothing, axis, shape, 1), None
        if owner == self.rank:
            padded = self._padded(whole.reshape(shape), axis, shape, self.size)
            parts = list(padded.reshape(self.size, *own.shape))
        _finish(dist.scatter(own, parts, group=self.group, async_op=True, group_src=owner))
        return (_unpadded(own, axis, max(shape[axis] - self.rank * len(own), 0)),)

    def share(self, whole: Array, shape: Shape, owner: int) -> tuple[Array]:
        given = whole.reshape(shape) if owner == self.rank else np.empty(shape, whole.dtype)
        message = torch.from_numpy(np.require(given, requirements=["C", "W"])).to(self.device)
        _finish(dist.broadcast(message, group=self.group, async_op=True, group_src=owner))
        return (message.cpu().numpy(),)

    def _padded(self, array: Array, axis: int, shape: Shape, chunks: int) -> Tensor:
        moved = torch.from_numpy(np.require(array, requirements="W")).movedim(axis, 0)
        length = -(-shape[axis] // self.size) * chunks
        padded = moved.new_zeros(length, *moved.shape[1:], device=self.device)
        padded[: len(moved)] = moved
        return padded


def _unpadded(padded: Tensor, axis: int, length: int) -> Array:
    return padded[:length].movedim(0, axis).cpu().numpy()


def _finish(message: Any) -> None:
    _sent.append(message)
    message.wait()
