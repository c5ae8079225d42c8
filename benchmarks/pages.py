"""Putting tables and figures into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, without the columns that no row fills."""
    body = list(rows)
    used = [k for k in range(len(columns)) if any(row[k] for row in body)]
    lines = (columns, ["---"] * len(columns), *body)
    cells = ([line[k].replace("|", "\\|") for k in used] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def fill_markers(page: Path, name: str, text: str) -> None:
    """Puts `text` between `<!-- name -->` and `<!-- /name -->`, if the page has them."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    filled, count = re.subn(
        f"(?s){opening}.*?{closing}",
        lambda _: f"{opening}\n\n{text}\n\n{closing}",
        page.read_text("utf-8"),
    )
    if count:
        page.write_text(filled, "utf-8")


def save_figure(figure: Any, path: Path) -> None:
    """The same figure gives the same bytes, with its text as text."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "symopt", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
