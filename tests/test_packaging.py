"""A checkout finds its data files whether or not a wheel would hold them."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_of_the_package_is_declared_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    package, patterns = ROOT / "symopt", settings["tool"]["setuptools"]["package-data"]["symopt"]
    declared = {path for pattern in patterns for path in package.glob(pattern)}
    data = {
        path
        for path in package.rglob("[!.]*.*")
        if path.suffix != ".py" and "__pycache__" not in path.parts
    }
    assert package / "runtime/backends/host/launcher.c" in data
    assert data - declared == set()
