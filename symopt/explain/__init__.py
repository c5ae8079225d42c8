"""What the compiler made of a step: its equations, kernels and costs, and a drawing."""

import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from symopt.codegen.cost import RowCounts
from symopt.codegen.program import LoweredStep
from symopt.errors import InputError
from symopt.explain.drawing import dot_source
from symopt.explain.report import report

FORMATS = (".svg", ".png", ".pdf", ".dot", ".gv")
_MOST_LINES_INLINE = 4000  # Graphviz takes minutes to lay out more
_NO_GRAPHVIZ = "Drawing needs Graphviz's `dot` command (apt install graphviz)"


class Explanation:
    """`str` gives the report, and a notebook shows the drawing."""

    def __init__(self, program: LoweredStep, rows: RowCounts, batch: int) -> None:
        self.program = program
        self.text = report(program, rows, batch)

    @cached_property
    def dot(self) -> str:
        """The graph in Graphviz's language, with a box around each kernel's work."""
        return dot_source(self.program)

    def show(self) -> None:
        """Print the report. A character that the console lacks is written as its escape."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(self.text.encode(encoding, "backslashreplace").decode(encoding))

    def draw(self, path: str | os.PathLike[str]) -> Path:
        """Write the drawing. All formats but .dot and .gv need Graphviz."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in FORMATS:
            raise InputError(f"Cannot draw to {str(path)!r}: use {', '.join(FORMATS)}.")
        path.write_bytes(self.dot.encode() if suffix in FORMATS[-2:] else self._render(suffix[1:]))
        return path

    def _render(self, kind: str) -> bytes:
        if not shutil.which("dot"):
            raise FileNotFoundError(f"{_NO_GRAPHVIZ}; a .dot file needs none.")
        done = subprocess.run(["dot", f"-T{kind}"], input=self.dot.encode(), capture_output=True)
        if done.returncode:
            raise OSError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        hint = "draw(path) writes its graph" if shutil.which("dot") else _NO_GRAPHVIZ
        return f"<Explanation of {len(self.program.kernels)} kernels. {hint}.>"

    def _repr_svg_(self) -> str | None:
        drawable = shutil.which("dot") and self.dot.count("\n") <= _MOST_LINES_INLINE
        return self._render("svg").decode() if drawable else None
