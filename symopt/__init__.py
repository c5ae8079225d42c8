"""An optimizer compiler: write a rule once, and run it as fused OpenCL kernels."""

from symopt.codegen.program import Program, lower
from symopt.codegen.target import Target
from symopt.errors import (
    DeviceError,
    GraphError,
    InputError,
    SettingError,
    StructureError,
    SymoptError,
)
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
    reshape,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.reductions import max, mean, min, norm, row_max, row_mean, row_sum, size, sum
from symopt.graph.sparse import SparseRows
from symopt.optimizers import *  # noqa: F403
from symopt.runtime.executable import Executable
from symopt.runtime.runtime import Runtime

__version__ = "0.1.0"
