"""What a step must know when torch.distributed spreads a model over processes."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symopt.runtime.driver import available_cores
from symopt.torch.tensors import local

# Where torchrun, Open MPI and MPICH say how many ranks this machine runs.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_threads() -> int:
    """torch's own count, or for one rank of several its share of the machine's cores."""
    if not is_running():
        return torch.get_num_threads()
    said = (int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ)
    return max(1, available_cores() // next(said, dist.get_world_size()))


def distributed_like(param: Any, tensor: Tensor) -> Tensor:
    """State for each element or each row of a DTensor's shard, as a DTensor."""
    per_element = tensor.shape == local(param).shape
    shape = param.shape if per_element else param.shape[:1] + tensor.shape[1:]
    stride = param.stride() if per_element else torch.empty(shape, device="meta").stride()
    whole: Tensor = type(param).from_local(
        tensor, param.device_mesh, param.placements, shape=shape, stride=stride
    )
    return whole
