"""manifest.json: the plan for people and for hosts in other languages."""

import dataclasses
import math
from typing import Any

from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.plan import Launch
from symopt.codegen.target import BUILD_OPTIONS, SLOT_SHIFT
from symopt.export.layout import FORMAT, Entry, Layout, initial
from symopt.graph.coding import EIGHT_BIT, EIGHT_BIT_VERSION
from symopt.graph.lengths import is_batched, monomial
from symopt.graph.node import DType


def dtype_name(dtype: DType) -> str:
    return "8bit" if dtype == EIGHT_BIT else dtype.name


def manifest(layout: Layout, header_bytes: int) -> dict[str, Any]:
    """`header_bytes` come before the first value in initial.bin."""
    program, offsets = layout.program, {}
    for entry in layout.from_file:
        offsets[entry.node], header_bytes = header_bytes, header_bytes + entry.bytes
    return {
        "format": "symopt-export",
        "version": FORMAT,
        "target": dataclasses.asdict(program.target) | {"slot_shift": SLOT_SHIFT},
        "build_options": _build_options(layout),
        "variables": [_variable(layout, e, offsets.get(e.node)) for e in layout.variables],
        "inputs": list(map(_input, layout.inputs)),
        "outputs": [_tensor(entry) | {"needs": entry.needs} for entry in layout.outputs],
        "hyperparameters": [
            {
                "name": each.name,
                "value": _number(each.value),
                "range": each.range,
                "excluded": each.excluded,
                "fixed": each.fixed,
                "flush_floor": each.flush_floor,
            }
            for each in layout.hypers
        ],
        "buffers": {"tables": layout.plan.values_at, "arenas": layout.arenas},
        "regions": [
            _region(layout, region.kind, number) for region, number in layout.regions.items()
        ],
        "launches": list(map(_launch, program.kernels, layout.plan.launches)),
        "cost": dataclasses.asdict(program.cost),
    }


def _build_options(layout: Layout) -> str:
    """For the hyperparameters as they were exported."""
    if layout.is_host:
        return "-ffp-contract=off -fno-math-errno -fno-strict-aliasing"
    return BUILD_OPTIONS if layout.program.step.may_flush_subnormals() else "-w"


def _number(value: Any) -> Any:
    """JSON has no infinity."""
    return value if value is None or math.isfinite(value) else str(value)


def _length(length: int) -> Any:
    factor, power = monomial(length)
    return {"factor": factor, "batch_power": power} if is_batched(length) else factor


def _tensor(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "dtype": dtype_name(entry.dtype),
        "shape": list(map(_length, entry.node.shape)),
        "bytes": _length(entry.bytes),
        "region": entry.region,
    }


def _variable(layout: Layout, entry: Entry, offset: int | None) -> dict[str, Any]:
    tensor = entry.node.tensor
    fill = tensor.fill if entry.value_at is None else initial(entry.node).item()
    described = _tensor(entry) | {
        "role": tensor.role,
        "updated": entry.node in layout.program.step.assignments,
        "initial": {"fill": _number(fill)} if offset is None else {"file_offset": offset},
    }
    if entry.dtype == EIGHT_BIT:
        described["coding"] = {"kind": tensor.kind, "version": EIGHT_BIT_VERSION}
    return described


def _input(entry: Entry) -> dict[str, Any]:
    return _tensor(entry) | {
        "sparse": entry.node.tensor.duplicates is not None,
        "indices_below": entry.limit and entry.limit[0],
        "keys_region": entry.keys,
    }


def _region(layout: Layout, kind: str, number: int) -> dict[str, Any]:
    if number in layout.homes:
        arena, offset, size = layout.homes[number]
        return {"kind": kind, "arena": arena, "offset": offset, "bytes": size}
    if number in layout.batched_regions:
        return {"kind": kind, "bytes": _length(layout.batched_regions[number])}
    return {"kind": kind}


def _launch(kernel: Kernel, launch: Launch) -> dict[str, Any]:
    table, row = kernel.table().tolist(), kernel.scalars_dtype
    for cells, *operands in zip(
        table, launch.regions.tolist(), launch.offsets.tolist(), strict=False
    ):
        for k, (region, offset) in enumerate(zip(*operands, strict=True)):
            cells[k] = {"region": region, "offset": offset}
    for position, column, length in kernel.batched_entries:
        table[position][column] = _length(length)
    return {
        "kernel": kernel.name,
        "local_size": kernel.target.group_size if kernel.target.kind == "gpu" else 1,
        "tickets_at": launch.tickets_at,
        "tensors_at": launch.tensors_at,
        "scalars_at": launch.scalars_at,
        "columns": kernel.columns,
        "table": table,
        "scalars_row_bytes": row.itemsize,
        "scalars": [
            {"name": name, "dtype": dtype.name, "offset": offset}
            for name, (dtype, offset, *_) in (row.fields or {}).items()
        ],
    }
