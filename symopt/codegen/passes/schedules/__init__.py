"""Schedules: passes from IR on blocks to IR that says which thread does what, and in what order."""

from symopt.codegen.ir.statements import Function
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.lowering import lower_kernel
from symopt.codegen.passes.naming import with_tidy_names
from symopt.codegen.passes.schedules.cpu import for_cores
from symopt.codegen.passes.schedules.gpu import for_work_groups
from symopt.codegen.passes.schedules.programs import for_block_programs
from symopt.codegen.passes.schedules.searches import with_searches
from symopt.codegen.target import Target

_SCHEDULES = {
    "host": for_cores,
    "cpu": for_cores,
    "gpu": for_work_groups,
    "triton": for_block_programs,
}


def scheduled(kernels: list[Kernel], target: Target) -> list[Function]:
    """What a printer takes: the functions that the kernels call, and then the kernels."""
    functions = [_SCHEDULES[target.kind](lower_kernel(kernel), target) for kernel in kernels]
    return list(map(with_tidy_names, with_searches(functions)))
