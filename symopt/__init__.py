"""An optimizer compiler: write a rule once, and run it as fused kernels."""

from symopt.binding.all_reduce import LocalAllReduce
from symopt.binding.stepper import Stepper, bind
from symopt.codegen.target import Target
from symopt.errors import (
    CheckpointError,
    DeviceError,
    ExportError,
    GraphError,
    InputError,
    SettingError,
    StructureError,
    SymoptError,
    WorkerError,
)
from symopt.graph.draws import random_normal, random_uniform
from symopt.graph.functions import (
    abs,
    arctan,
    arctan2,
    astype,
    ceil,
    clip,
    cos,
    equal,
    exp,
    expm1,
    floor,
    isfinite,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    sign,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from symopt.graph.graph import Graph
from symopt.graph.indexing import lookup, one_hot
from symopt.graph.layout import broadcast_to, reshape, transpose
from symopt.graph.library import eigh, qr, sort_by
from symopt.graph.matrices import OneRank, as_matrix, matrix_shape, shaped_like
from symopt.graph.networks import (
    cross_entropy,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    mean_squared_error,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from symopt.graph.node import Node
from symopt.graph.orthogonal import orthogonalize
from symopt.graph.outer import Outer
from symopt.graph.products import matmul
from symopt.graph.reductions import max, mean, min, norm, row_max, row_mean, row_sum, size, sum
from symopt.graph.slices import concatenate
from symopt.graph.sparse import SparseRows
from symopt.optimizers import *  # noqa: F403
from symopt.program import Program, lower
from symopt.runtime.executable import Executable
from symopt.runtime.runtime import Runtime
from symopt.symbolic.autodiff import grad
from symopt.symbolic.equations import Equations

__version__ = "0.1.0"
