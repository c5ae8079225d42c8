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
from symopt.codegen.target import Target, as_target
from symopt.errors import ExportError
from symopt.export.folder import write_folder
from symopt.export.layout import Layout, initial
from symopt.export.manifest import manifest
from symopt.export.recording import recording, refuse_too_large
from symopt.export.refusals import refuse_unexportable
from symopt.export.tables import program_text
from symopt.graph.tensor import as_bytes
from symopt.symbolic.equations import Equations
from symopt.symbolic.notation import symbol

_MOST_CHECK_STEPS = 1000
_LAUNCHER = {
    "launcher.h": "symopt_launcher.h",
    "launcher.c": "symopt_launcher.inc",
    "sort.c": "symopt_sort.inc",
}
_MOST_SLOTS = 250


def export(
    program: LoweredStep,
    folder: str | os.PathLike[str],
    check_steps: int,
    target: Target | str | None,
) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ExportError(f"An export needs the path of a folder, not {folder!r}.")
    if not isinstance(check_steps, numbers.Integral) or not 0 <= check_steps <= _MOST_CHECK_STEPS:
        raise ExportError(
            f"check_steps must be a whole number from 0 to {_MOST_CHECK_STEPS}, "
            f"not {check_steps!r}."
        )
    program.step.graph.check_assumptions()
    refuse_unexportable(program.step)
    portable = _portable(as_target(target or program.target))
    layout = Layout(program if portable == program.target else LoweredStep(program.step, portable))
    if check_steps:
        refuse_too_large(layout)

    fingerprint = _fingerprint(layout)
    texts = _library(layout.is_host)
    kernels = "symopt_kernels.inc" if layout.is_host else "kernels.cl"
    texts[kernels] = _header(layout) + layout.program.source
    files: dict[str, Iterable[bytes]] = {name: [text.encode()] for name, text in texts.items()}
    files |= {
        "symopt_program.c": [program_text(layout, fingerprint).encode()],
        "initial.bin": _initial(layout, fingerprint),
        "check.bin": recording(layout, int(check_steps)),
    }
    write_folder(Path(folder), files, manifest(layout, len(fingerprint)))
    return Path(folder)


def _portable(target: Target) -> Target:
    if target.kind == "triton":
        raise ExportError(
            "Triton kernels need Python, so they cannot be exported. Pass target='gpu' to "
            "export OpenCL for a GPU."
        )
    slots = min(target.buffer_slots, _MOST_SLOTS)
    return replace(target, addressing="buffers", buffer_slots=slots, largest_buffer=None)


def _library(is_host: bool) -> dict[str, str]:
    """The files that are the same for every step. The launcher is that of the host back end."""
    package, other = resources.files("symopt"), "symopt_opencl.c" if is_host else "symopt_host.c"
    files = (file for file in (package / "export/library").iterdir() if file.is_file())
    texts = {file.name: file.read_text("utf-8") for file in files if file.name != other}
    for name in ("symopt.h", "Makefile"):
        texts[name] = re.sub(r"(SYMOPT_HOST (:= )?)0", rf"\g<1>{int(is_host)}", texts[name])
    for theirs, ours in _LAUNCHER.items():
        text = (package / "runtime/backends/host" / theirs).read_text("utf-8")
        texts[ours] = re.sub(r'#include "(.*)"', lambda m: f'#include "{_LAUNCHER[m[1]]}"', text)
    return dict(sorted(texts.items()))


def _fingerprint(layout: Layout) -> str:
    """Of what initial.bin holds, so that the library refuses that of another model."""
    held = [(entry.name, entry.dtype.name, entry.node.shape) for entry in layout.from_file]
    return f"symopt initial values {hashlib.sha256(ascii(held).encode()).hexdigest()[:42]}"


def _initial(layout: Layout, fingerprint: str) -> Iterator[bytes]:
    yield fingerprint.encode()
    for entry in layout.from_file:
        yield as_bytes(initial(entry.node)).tobytes()


def _header(layout: Layout) -> str:
    """Names that are more than a word give way to their positions in the manifest."""
    step = layout.program.step
    text = Equations(step.assignments.values(), step.outputs).text
    for kind, entries in (("variable", layout.variables), ("input", layout.inputs)):
        for position, entry in enumerate(entries):
            if not re.fullmatch(r"[A-Za-z0-9_./]+", entry.node.name):
                shown = re.escape(symbol(entry.node.name).text)
                text = re.sub(rf"(?<![\w.]){shown}(?![\w.])", f"{kind}_{position}", text)
    use = "includes" if layout.is_host else "holds a copy of"
    return comment(
        [
            "One step computes this. A prime marks a new value.",
            "",
            *text.splitlines(),
            "",
            f"symopt_program.c {use} the source below, which is what the library builds.",
        ]
    )
