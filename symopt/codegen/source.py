"""The source of some kernels. It is printed once for each structure, whatever their tensors."""

from collections.abc import Hashable
from functools import lru_cache

from symopt.codegen.passes.kernel import Kernel, label_of
from symopt.codegen.passes.schedules import scheduled
from symopt.codegen.printers.host import host_source
from symopt.codegen.printers.opencl import opencl_source
from symopt.codegen.printers.triton import triton_source
from symopt.codegen.target import Target

_PRINTERS = {
    "cpu": opencl_source,
    "gpu": opencl_source,
    "host": host_source,
    "triton": triton_source,
}
_MOST_SOURCES = 64


def source_of(kernels: list[Kernel], target: Target) -> str:
    slot = _slot(target, tuple(map(_structure, kernels)))
    if not slot:
        slot.append(_PRINTERS[target.kind](scheduled(kernels, target), target))
    return slot[0]


@lru_cache(_MOST_SOURCES)
def _slot(target: Target, structure: Hashable) -> list[str]:
    """Where that source is kept. The kernels are no argument, or the cache would hold graphs."""
    return []


def _structure(kernel: Kernel) -> Hashable:
    """All that schedules and printers may read of a kernel."""
    first = kernel.bindings[0]
    return (
        (kernel.name, kernel.body, kernel.combines, *kernel.columns),
        tuple([place.kind for place in first.places]),
        tuple([(index, label_of(node)) for index, node in first.nodes.items()]),
        tuple([(position, value.hex()) for position, value in kernel.literals.items()]),
        tuple([(position, each.name, each.dtype) for position, each in kernel.fields.items()]),
    )
