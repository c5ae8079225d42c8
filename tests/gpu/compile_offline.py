"""Compiles steps' Triton kernels for GPUs that are not here. The interpreter must be off."""

import triton
from triton.backends.compiler import GPUTarget

from symopt.codegen.calculations import lower_calculations
from symopt.codegen.plan import LaunchPlan
from symopt.codegen.printers.triton import triton_source
from symopt.runtime.backends.triton.kernels import build_options, load

GPUS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SIGNATURE = {"tensors": "*i64", "scalars": "*u8", "last": "i32", "status": "*i64"}


def assembly(program, gpu):
    """Of each kernel, by name, with those that do the scalar arithmetic."""
    early, late, _ = lower_calculations(LaunchPlan(program).calculations, commits_late=True)
    modules = load(program.source), load(triton_source([early, late], program.target))
    kernels = [k for module in modules for k in vars(module).values() if hasattr(k, "threads")]
    texts = {}
    for kernel in kernels:
        source = triton.compiler.ASTSource(kernel, SIGNATURE)
        built = triton.compile(source, GPUS[gpu], build_options(kernel, GPUS[gpu]))
        texts[kernel.__name__] = built.asm["ptx" if gpu.startswith("sm") else "amdgcn"]
    return texts
