"""Export: a step's kernels, a manifest and a C library, which run without Python."""

import hashlib
import numbers
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path

from symopt.codegen.printers.text import comment
from symopt.codegen.program import LoweredStep
from symopt.errors import ExportError
from symopt.export.folder import write_folder
from symopt.export.manifest import manifest
from symopt.export.plan import Plan
from symopt.export.recording import recording, refuse_too_large
from symopt.export.refusals import refuse_python
from symopt.export.tables import program_text
from symopt.graph.tensor import as_bytes
from symopt.symbolic.equations import Equations
from symopt.symbolic.notation import symbol

_MOST_CHECK_STEPS = 1000
_MOST_SLOTS = 250


def export(program: LoweredStep, folder: str | os.PathLike[str], check_steps: int) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ExportError(f"An export needs the path of a folder, not {folder!r}.")
    if not isinstance(check_steps, numbers.Integral) or not 0 <= check_steps <= _MOST_CHECK_STEPS:
        raise ExportError(
            f"check_steps must be a whole number from 0 to {_MOST_CHECK_STEPS}, "
            f"not {check_steps!r}."
        )
    program.step.graph.check_assumptions()
    refuse_python(program.step.nodes)
    slots = min(program.target.buffer_slots, _MOST_SLOTS)
    portable = replace(
        program.target, addressing="buffers", buffer_slots=slots, largest_buffer=None
    )
    plan = Plan(program if portable == program.target else LoweredStep(program.step, portable))
    if check_steps:
        refuse_too_large(plan)

    fingerprint = _fingerprint(plan)
    library = resources.files(__name__) / "library"
    names = sorted(file.name for file in library.iterdir() if file.is_file())
    files: dict[str, Iterable[bytes]] = {name: [(library / name).read_bytes()] for name in names}
    files |= {
        "kernels.cl": [(_header(plan) + plan.program.source).encode()],
        "symopt_program.c": [program_text(plan, fingerprint).encode()],
        "initial.bin": _initial(plan, fingerprint),
        "check.bin": recording(plan, int(check_steps)),
    }
    write_folder(Path(folder), files, manifest(plan, len(fingerprint)))
    return Path(folder)


def _fingerprint(plan: Plan) -> str:
    """Of what initial.bin holds, so that the library refuses that of another model."""
    layout = [(entry.name, entry.dtype.name, entry.node.shape) for entry in plan.from_file]
    return f"symopt initial values {hashlib.sha256(ascii(layout).encode()).hexdigest()[:42]}"


def _initial(plan: Plan, fingerprint: str) -> Iterator[bytes]:
    yield fingerprint.encode()
    for entry in plan.from_file:
        yield as_bytes(plan.initial(entry.node)).tobytes()


def _header(plan: Plan) -> str:
    """Names that are more than a word give way to their positions in the manifest."""
    step = plan.program.step
    text = Equations(step.assignments.values(), step.outputs).text
    for kind, entries in (("variable", plan.variables), ("input", plan.inputs)):
        for position, entry in enumerate(entries):
            if not re.fullmatch(r"[A-Za-z0-9_./]+", entry.node.name):
                shown = re.escape(symbol(entry.node.name).text)
                text = re.sub(rf"(?<![\w.]){shown}(?![\w.])", f"{kind}_{position}", text)
    return comment(
        [
            "One step computes this. A prime marks a new value.",
            "",
            *text.splitlines(),
            "",
            "symopt_program.c holds a copy of the source below, which is what the library builds.",
        ]
    )
