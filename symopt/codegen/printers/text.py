"""Users' text in C: as the data of a string, or made harmless within a comment."""

import math
import re
from collections.abc import Iterable

from symopt.codegen.passes.kernel import distinct

_PLAIN_IN_A_NAME = re.compile(r"[^A-Za-z0-9_ ./,'\[\]-]")
_PLAIN_IN_SOURCE = re.compile(r'[^ -~]|["\\?]')


def exported_names(names: Iterable[str]) -> list[str]:
    """Distinct, and valid as C strings in UTF-8. Nearly every name is left as it is."""
    valid = (name.replace("\0", r"\x00").encode(errors="backslashreplace") for name in names)
    return distinct(map(bytes.decode, valid), "#")


def string(text: str | None) -> str:
    return "NULL" if text is None else f'"{_PLAIN_IN_A_NAME.sub(_octal, text)}"'


def source_line(line: str) -> str:
    """A line of symopt's own OpenCL C, as a string that stays readable."""
    escaped = _PLAIN_IN_SOURCE.sub(lambda m: f"\\{m[0]}" if m[0] in '"\\?' else _octal(m), line)
    return f'"{escaped}\\n"'


def _octal(match: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="backslashreplace"))


def comment(lines: Iterable[str]) -> str:
    """Neither a backslash nor a trigraph is left, so no two characters can be joined later."""
    harmless = (re.sub(r"[^ -~]|[\\?]|(?<=\*)/|(?<=/)\*", "_", line) for line in lines)
    return "/* " + "\n".join(f"   {line}".rstrip() for line in harmless).lstrip() + "\n*/\n"


def real(number: float) -> str:
    """A double that C reads back bit for bit."""
    if math.isfinite(number):
        return repr(float(number))
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
