"""What a step must know when torch.distributed spreads a model over processes."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symopt.binding.step import BoundStep
from symopt.errors import GraphError, InputError
from symopt.graph.ranks import Gather, Spread
from symopt.graph.tensor import Array
from symopt.torch.chunks import Chunks
from symopt.torch.tensors import HOST, is_distributed, local

# Whoever drops a message last frees its tensors, which takes Python's lock. If that is one of
# gloo's threads while Python exits, the process aborts. So the latest messages are held here.
_sent: deque[object] = deque(maxlen=8)


@dataclass(frozen=True)
class AllGather:
    groups: tuple[Any, ...]  # one for each axis of a mesh that shards; None is the default group

    def __call__(self, values: Array) -> Array:
        return self.on_device(torch.tensor(values, device=HOST)).numpy()

    def on_device(self, values: Tensor) -> Tensor:
        """On a GPU, `wait` holds up only the stream."""
        gathered = values
        for group in self.groups:
            parts = gathered.new_empty(dist.get_world_size(group), *gathered.shape)
            message = dist.all_gather(list(parts), gathered, group=group, async_op=True)
            _sent.append(message)
            message.wait()
            gathered = parts
        return gathered.reshape(-1, len(values))


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def spread_of(param: Any, what: str, partition: Gather | None) -> Spread | None:
    """`partition` reaches the ranks among which whole parameters are shared out, if they are."""
    if getattr(param, "_fsdp_flattened", False):  # FSDP1 marks its shards in no other way
        return Spread(_refuse_flattened, tuple(param.shape))
    if not is_distributed(param):
        return None if partition is None else Spread(partition)
    if any(placement.is_partial() for placement in param.placements):
        raise InputError(f"{what} has the placements {param.placements}: no rank holds its values.")
    sharding = _sharded_axes(param)
    if not sharding:
        return None
    mesh = param.device_mesh
    offsets = param.__create_chunk_list__()[0].offsets  # as distributed checkpoints ask for them
    start = sum(offset * stride for offset, stride in zip(offsets, param.stride(), strict=True))
    axis = max(sharding.values())
    cuts = [type(param.placements[k]) for k in sharding]
    is_chunked = cuts == [dist.tensor.Shard] and not param.is_complex()
    return Spread(
        AllGather(tuple(map(mesh.get_group, sharding))),
        (*param.shape, 2) if param.is_complex() else tuple(param.shape),
        axis,
        offsets[axis] if len(set(sharding.values())) == 1 else start % 2**32,
        Chunks(mesh.get_group(*sharding), torch.device(mesh.device_type)) if is_chunked else None,
    )


def refuse_tiles(step: BoundStep, params: list[Tensor]) -> None:
    """A tensor that is cut along two axes allows work on elements and on the whole of it only."""
    tiled = [
        weight
        for weight, param in zip(step.weights, params, strict=True)
        if is_distributed(param) and len(set(_sharded_axes(param).values())) > 1
    ]
    if tiled:
        counts = any(node.op == "size" for node in step.graph.nodes.values())
        for weight in tiled:
            if counts or weight in step.order_bound:
                raise GraphError(
                    f"{weight.name!r} is sharded along two of its axes, which a rule that works "
                    "on rows or blocks, or counts elements, cannot honour."
                )


def distributed_like(param: Any, tensor: Tensor) -> Tensor:
    """State for each element or each row of a DTensor's shard, as a DTensor."""
    if tensor.shape == local(param).shape:
        shape, stride, placements = param.shape, param.stride(), param.placements
    else:
        shape = param.shape[:1] + tensor.shape[1:]
        stride = torch.empty(shape, device="meta").stride()
        placements = [
            p if getattr(p, "dim", 0) == 0 else dist.tensor.Replicate() for p in param.placements
        ]
    # `from_local` would copy it to the mesh's device, which under CPUOffloadPolicy is a GPU.
    outline = type(param).from_local(
        torch.empty_like(tensor, device="meta"),
        param.device_mesh,
        placements,
        shape=shape,
        stride=stride,
    )
    whole = torch.empty_like(outline, device=tensor.device)
    local(whole).data = tensor
    return whole


def _sharded_axes(param: Any) -> dict[int, int]:
    """For each axis of the mesh that shards the tensor, the tensor's axis."""
    return {k: p.dim % param.ndim for k, p in enumerate(param.placements) if not p.is_replicate()}


def _refuse_flattened(values: Array) -> Array:
    raise GraphError(
        "The rule reduces over parameters that FullyShardedDataParallel has flattened, and whose "
        "shards symopt cannot tell. Use fully_shard."
    )
