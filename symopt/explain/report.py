"""A program as text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from symopt.codegen.cost import Cost, RowCounts, call_work
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.program import LoweredStep
from symopt.explain.names import counted, operand_name, sweep_of
from symopt.graph.node import is_flag
from symopt.symbolic.equations import Equations


def report(program: LoweredStep, rows: RowCounts, batch: int) -> str:
    step = program.step
    sections = {
        "Equations": Equations(step.assignments.values(), step.outputs).text.splitlines(),
        f"Kernels ({program.target.kind.upper()} schedule)": _kernels(program, rows, batch),
        **({"Library calls": _calls(program)} if program.calls else {}),
        "Cost of a step": _totals(program, rows, batch),
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {line}".rstrip() for line in lines)])
        for title, lines in sections.items()
    )


def _kernels(program: LoweredStep, rows: RowCounts, batch: int) -> Iterator[str]:
    costs = program.kernel_costs(rows, batch)
    table = [("kernel", "walks", "tensors", "flops", "bytes read", "bytes written")]
    for kernel in program.functions:
        cost = costs[kernel.name]
        numbers = (len(kernel.bindings), cost.flops, cost.bytes_read, cost.bytes_written)
        table.append((kernel.name, sweep_of(kernel), *(f"{n:,}" for n in numbers)))  # type: ignore[arg-type]
    heading, *lines = _aligned(table, left=2)
    yield heading
    for kernel, line in zip(program.functions, lines, strict=True):
        yield line
        read = _names(kernel, (k for each in kernel.body.instructions for k in each.reads))
        written = _names(kernel, (store.operand for store in kernel.body.stores))
        yield f"    {read or 'host scalars'} -> {written}"


def _calls(program: LoweredStep) -> list[str]:
    table = [["routine", "shape", "runs", "calls", "flops of each"]]
    kinds = Counter(
        (
            call.results[0].routine.name,
            str(call.arguments[0].shape),
            "under a flag" if any(map(is_flag, call.flags)) else "always",
            f"{call_work(call)[0]:,}",
        )
        for call in program.calls
    )
    table += [[*kind[:3], f"{count:,}", kind[3]] for kind, count in kinds.items()]
    return _aligned(table, left=3)


def _names(kernel: Kernel, operands: Iterable[int]) -> str:
    return ", ".join(dict.fromkeys(operand_name(kernel, number) for number in operands))


def _totals(program: LoweredStep, rows: RowCounts, batch: int) -> Iterator[str]:
    step, cost = program.step, program.cost_for(rows, batch)
    weights = sum(
        node.size for node in step.assignments if node.tensor.role == "weight" and node.shape
    )
    columns = {"total": _figures(cost)}
    sparse = [node.name for node in step.inputs if node.tensor.duplicates]
    if sparse:
        none, one = (_figures(program.cost_for(dict.fromkeys(sparse, n), batch)) for n in (0, 1))
        columns["with no rows"] = none
        columns["for each row"] = {name: one[name] - none[name] for name in one}
    table = [["", *columns, *["for each weight"] * bool(weights)]]
    for name, total in columns["total"].items():
        share = [f"{total / weights:,.2f}" * (name != "launches")] if weights else []
        table.append([name, *(f"{figures[name]:,}" for figures in columns.values()), *share])
    yield from _aligned(table, left=1)
    if weights:
        yield f"The step updates {counted(weights, 'weight')}."
    if sparse:
        listed = "all of its rows" if rows is None else f"the rows given: {rows!r}"
        yield f"In the totals, each sparse gradient lists {listed}."
    if step.batch_axes:
        yield f"The batch size is {batch:,}."


def _figures(cost: Cost) -> dict[str, int]:
    return {name.replace("_", " "): value for name, value in vars(cost).items()}


def _aligned(table: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns hold words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position < left else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in table
    ]
