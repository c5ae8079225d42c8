"""Measured rows on disk: one JSON file for each device and number of threads."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.row import Outcome


@dataclass
class Results:
    machine: dict[str, Any]
    rows: dict[str, Outcome] = field(default_factory=dict)  # by "suite/row"

    @property
    def title(self) -> str:
        threads = self.machine["threads"]
        cores = "" if self.machine["kind"] == "gpu" else f", {threads} thread{'s' * (threads > 1)}"
        return f"{self.machine['device']}{cores}"

    def path(self, folder: Path) -> Path:
        return folder / f"speed-{'-'.join(re.findall('[a-z0-9.]+', self.title.lower()))}.json"

    def save(self, folder: Path) -> None:
        """Rows that the file holds and this run did not measure are kept."""
        path = self.path(folder)
        rows = (load(path).rows if path.exists() else {}) | self.rows
        lines = ",\n".join(f"{json.dumps(key)}: {_compact(row)}" for key, row in rows.items())
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(f'{{"machine": {json.dumps(self.machine)}, "rows": {{\n{lines}\n}}}}\n')
        partial.replace(path)


def _compact(outcome: Outcome) -> str:
    rounded = json.loads(
        json.dumps(asdict(outcome)), parse_float=lambda x: float(f"{float(x):.4g}")
    )
    return json.dumps(rounded)


def load(path: Path) -> Results:
    saved = json.loads(path.read_text())
    return Results(saved["machine"], {key: Outcome(**row) for key, row in saved["rows"].items()})


def load_all(folder: Path) -> list[Results]:
    """The fullest first."""
    found = map(load, sorted(folder.glob("speed-*.json")))
    return sorted(found, key=lambda results: -len(results.rows))
