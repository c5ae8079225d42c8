import inspect
from pathlib import Path

import symopt as so


def test_the_reference_names_everything_public():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    public = [n for n, value in vars(so).items() if n[0] != "_" and not inspect.ismodule(value)]
    assert [name for name in public if f"`{name}`" not in page and f"`{name}(" not in page] == []
