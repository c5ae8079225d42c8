"""What a step must know when torch.distributed spreads a model over processes."""

import inspect
import os
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symopt.binding.plan import Plan
from symopt.errors import GraphError, InputError
from symopt.graph.ranks import Spread
from symopt.graph.tensor import Array
from symopt.runtime.process import available_cores
from symopt.torch.tensors import is_distributed, local

# Where torchrun, Open MPI and MPICH say how many ranks this machine runs.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class AllGather:
    groups: tuple[Any, ...]  # one for each axis of a mesh that shards

    def __call__(self, values: Array) -> Array:
        gathered = torch.from_numpy(values)
        for group in self.groups:
            parts = torch.empty(dist.get_world_size(group), *gathered.shape, dtype=gathered.dtype)
            dist.all_gather(list(parts), gathered, group=group)
            gathered = parts
        return gathered.reshape(-1, len(values)).numpy()


def default_threads() -> int:
    """torch's own count, or for one rank of several its share of the machine's cores."""
    if not (dist.is_available() and dist.is_initialized()):
        return torch.get_num_threads()
    said = (int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ)
    return max(1, available_cores() // next(said, dist.get_world_size()))


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer whose constructor is running, which says so in no other way."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe()
    while module is not None and frame is not None:
        if frame.f_globals is vars(module) and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def spread_of(param: Any, what: str, owners: AllGather | None) -> Spread | None:
    """`owners` are the ranks among which whole parameters are shared out, if they are."""
    if getattr(param, "_fsdp_flattened", False):
        return Spread(_refuse_flattened, tuple(param.shape))
    if not is_distributed(param):
        return None if owners is None else Spread(owners)
    if any(placement.is_partial() for placement in param.placements):
        raise InputError(f"{what} has the placements {param.placements}: no rank holds its values.")
    sharding = _sharded_axes(param)
    if not sharding:
        return None
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh = param.device_mesh
    _, offsets = compute_local_shape_and_global_offset(param.shape, mesh, param.placements)
    start = sum(offset * stride for offset, stride in zip(offsets, param.stride(), strict=True))
    axis = max(sharding.values())
    return Spread(
        AllGather(tuple(map(mesh.get_group, sharding))),
        (*param.shape, 2) if param.is_complex() else tuple(param.shape),
        axis,
        offsets[axis] if len(set(sharding.values())) == 1 else start % 2**32,
    )


def refuse_tiles(plan: Plan, params: list[Tensor]) -> None:
    """A tensor that is cut along two axes allows work on elements and on the whole of it only."""
    tiled = [
        weight
        for weight, param in zip(plan.weights, params, strict=True)
        if is_distributed(param) and len(set(_sharded_axes(param).values())) > 1
    ]
    if tiled:
        counts = any(node.op == "size" for node in plan.graph.nodes.values())
        for weight in tiled:
            if counts or weight in plan.order_bound:
                raise GraphError(
                    f"{weight.name!r} is sharded along two of its axes, which a rule that works "
                    "on rows or blocks, or counts elements, cannot honour."
                )


def distributed_like(param: Any, tensor: Tensor) -> Tensor:
    """State for each element or each row of a DTensor's shard, as a DTensor."""
    if tensor.shape == local(param).shape:
        shape, stride, placements = param.shape, param.stride(), param.placements
    else:
        from torch.distributed.tensor import Replicate

        shape = param.shape[:1] + tensor.shape[1:]
        stride = torch.empty(shape, device="meta").stride()
        placements = [p if getattr(p, "dim", 0) == 0 else Replicate() for p in param.placements]
    whole: Tensor = type(param).from_local(
        tensor, param.device_mesh, placements, shape=shape, stride=stride
    )
    return whole


def _sharded_axes(param: Any) -> dict[int, int]:
    """For each axis of the mesh that shards the tensor, the tensor's axis."""
    return {k: p.dim % param.ndim for k, p in enumerate(param.placements) if not p.is_replicate()}


def _refuse_flattened(values: Array) -> Array:
    raise GraphError(
        "The rule reduces over parameters that FullyShardedDataParallel has flattened, and whose "
        "shards symopt cannot tell. Use fully_shard."
    )
