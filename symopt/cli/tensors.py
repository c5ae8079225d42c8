"""The weights of a step, from the command line or from a model's header."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors

from symopt.errors import InputError, near_matches
from symopt.shapes import MODELS

_FLOATS = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
DTYPES = sorted(_FLOATS.values())
_TIMES = "[x*\N{MULTIPLICATION SIGN}]"
_LENGTH = r"0|[1-9](?:_?[0-9]){0,17}"
_MOST_AXES = 32


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str | None  # None for integers and booleans, which no optimizer updates


def parse_shape(spec: str, default_name: str) -> Weight:
    """768x3072, 768,3072 or (768, 3072), after `name=` or not."""
    name, equals, text = spec.rpartition("=")
    text = text.strip().lower()
    inner = text[1:-1].strip() if text[:1] + text[-1:] in ("()", "[]") else text
    # One kind of separator only, so that 50,257x768 is not taken for three axes.
    parts = (
        re.split(_TIMES, inner) if re.search(_TIMES, inner) else inner.removesuffix(",").split(",")
    )
    lengths = [] if text and not inner else [part.strip() for part in parts]
    if not all(re.fullmatch(_LENGTH, length) for length in lengths) or (
        equals and not name.strip()
    ):
        raise InputError(
            f"{spec!r:.80} is not a shape: write 768x3072 or name=768x3072, with no thousands "
            "separators, and one --shape for each tensor."
        )
    if len(lengths) > _MOST_AXES:
        raise InputError(f"{spec!r:.80} has {len(lengths)} axes; the limit is {_MOST_AXES}.")
    return Weight(name.strip() or default_name, tuple(map(int, lengths)), "float32")


def _is_state(name: str, names: Container[str]) -> bool:
    """In a checkpoint, a weight's state is named `weight/stage/slot`."""
    return name.count("/") > 1 and name.rsplit("/", 2)[0] in names


def model_weights(spec: str) -> Iterator[Weight]:
    """Those of a model that symopt knows, or of a safetensors file, whose data is not read."""
    path, known = Path(spec), spec.strip().lower().replace("-", "").replace("_", "")
    if known in MODELS and not path.is_file():
        yield from (Weight(name, shape, "float32") for name, shape in MODELS[known]().items())
        return
    if not path.is_file():
        hint = "Name the .safetensors files in it." if path.is_dir() else near_matches(spec, MODELS)
        raise InputError(f"{spec!r:.200} is neither a file nor a model that symopt knows. {hint}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.offset_keys()}
            if "symopt" in (file.metadata() or {}):
                parts = {name: each for name, each in parts.items() if not _is_state(name, parts)}
            header = [(name, each.get_shape(), each.get_dtype()) for name, each in parts.items()]
    except (safetensors.SafetensorError, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {spec!r} as a whole safetensors file: {error}") from None
    for name, shape, dtype in header:
        if dtype not in _FLOATS and not re.fullmatch(r"[IU]\d+|BOOL", dtype):
            raise InputError(
                f"{name!r} in {spec!r} has dtype {dtype}; weights are {', '.join(DTYPES)}."
            )
        yield Weight(name, tuple(shape), _FLOATS.get(dtype))
