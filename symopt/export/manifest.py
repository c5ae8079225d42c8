"""manifest.json: the plan for people and for hosts in other languages."""

import dataclasses
import math
from typing import Any

from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.target import BUILD_OPTIONS, SLOT_SHIFT
from symopt.export.plan import FORMAT, Entry, Plan
from symopt.graph.coding import EIGHT_BIT, EIGHT_BIT_VERSION
from symopt.graph.lengths import is_batched, monomial
from symopt.graph.node import DType


def dtype_name(dtype: DType) -> str:
    return "8bit" if dtype == EIGHT_BIT else dtype.name


def manifest(plan: Plan, header_bytes: int) -> dict[str, Any]:
    """`header_bytes` come before the first value in initial.bin."""
    program, offsets = plan.program, {}
    for entry in plan.from_file:
        offsets[entry.node], header_bytes = header_bytes, header_bytes + entry.bytes
    return {
        "format": "symopt-export",
        "version": FORMAT,
        "target": dataclasses.asdict(program.target) | {"slot_shift": SLOT_SHIFT},
        "build_options": BUILD_OPTIONS,
        "variables": [_variable(plan, e, offsets.get(e.node)) for e in plan.variables],
        "inputs": list(map(_input, plan.inputs)),
        "outputs": [_tensor(entry) | {"needs": entry.needs} for entry in plan.outputs],
        "hyperparameters": [
            {
                "name": each.name,
                "value": _number(each.value),
                "range": each.range,
                "excluded": each.excluded,
                "fixed": each.fixed,
            }
            for each in plan.hypers
        ],
        "buffers": {"tables": plan.layout.values_at, "arenas": plan.arenas},
        "regions": [_region(plan, region.kind, number) for region, number in plan.regions.items()],
        "launches": [_launch(plan, kernel) for kernel in program.kernels],
        "cost": dataclasses.asdict(program.cost),
    }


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


def _variable(plan: Plan, entry: Entry, offset: int | None) -> dict[str, Any]:
    tensor = entry.node.tensor
    fill = tensor.fill if entry.value is None else plan.values[entry.value].item()
    described = _tensor(entry) | {
        "role": tensor.role,
        "updated": entry.node in plan.program.step.assignments,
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


def _region(plan: Plan, kind: str, number: int) -> dict[str, Any]:
    if number in plan.homes:
        arena, offset, size = plan.homes[number]
        return {"kind": kind, "arena": arena, "offset": offset, "bytes": size}
    if number in plan.batched_regions:
        return {"kind": kind, "bytes": _length(plan.batched_regions[number])}
    return {"kind": kind}


def _launch(plan: Plan, kernel: Kernel) -> dict[str, Any]:
    layout, number, row = plan.layout, kernel.number, kernel.scalars_dtype
    table = kernel.table().tolist()
    for cells, operands in zip(table, plan.operands[number], strict=False):
        cells[: len(operands)] = [{"region": region, "offset": at} for region, at in operands]
    for position, column, length in kernel.batched_entries:
        table[position][column] = _length(length)
    return {
        "kernel": kernel.name,
        "local_size": kernel.target.group_size if kernel.target.kind == "gpu" else 1,
        "tickets_at": layout.launches[number].tickets_at,
        "tensors_at": layout.launches[number].tensors_at,
        "scalars_at": layout.launches[number].scalars_at,
        "columns": kernel.columns,
        "table": table,
        "scalars_row_bytes": row.itemsize,
        "scalars": [
            {"name": name, "dtype": dtype.name, "offset": offset}
            for name, (dtype, offset, *_) in (row.fields or {}).items()
        ],
    }
