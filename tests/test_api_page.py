"""docs/api.md is written from the docstrings."""

import symopt as so
from docs import write_api


def test_the_reference_is_up_to_date():
    written = write_api.PAGE.read_text(encoding="utf-8")
    assert written == write_api.page(), "Run `python -m docs.write_api`."


def test_everything_public_has_a_docstring():
    assert write_api.undocumented() == []


def test_a_new_method_shows_in_the_reference_and_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(so.Runtime, "novel", lambda self, times=3: None, raising=False)
    assert "`.novel(times=3)`" in write_api.page()
    assert write_api.undocumented() == ["Runtime.novel"]
