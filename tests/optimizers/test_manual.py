"""The manual has each rule's signature and equations as they are now."""

import inspect
import textwrap
from pathlib import Path

import pytest

import symopt as so
from tests.optimizers.table import ON_MATRICES, RULES, with_defaults

PAGE = Path(__file__).parents[2] / "docs" / "optimizers.md"


def block(cls):
    common = so.Optimizer.declared.keys() - {"lr"}
    parameters = [
        str(p) for p in inspect.signature(cls).parameters.values() if p.name not in common
    ]
    call = f"so.{cls.__name__}({', '.join(parameters)})"
    header = textwrap.fill(call, 100, subsequent_indent=" " * 4)
    lines = str(with_defaults(cls).equations()).splitlines()
    equations = "\n".join(line for line in lines if not line.startswith("global_step"))
    return f"```text\n{header}\n\n{equations}\n```"


@pytest.mark.parametrize("cls", [cls for cls in RULES if cls not in ON_MATRICES])
def test_the_page_is_current(cls):
    if block(cls) not in PAGE.read_text(encoding="utf-8"):
        pytest.fail(f"{PAGE.name} should have:\n{block(cls)}", pytrace=False)
