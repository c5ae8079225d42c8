"""What a graph knows about each of its variables and inputs."""

import io
import math
import operator
import os
import tempfile
import threading
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from symopt.errors import GraphError
from symopt.graph.lengths import BATCH, is_batched, monomial
from symopt.graph.limits import MOST_ELEMENTS
from symopt.graph.node import BOOL, FLOAT32, FLOAT64, INT64, DType, Node, Shape

Array: TypeAlias = NDArray[Any]
ShapeLike: TypeAlias = int | Iterable[int | None]

_SNAPSHOT_MEMORY = 16 << 20


class _File(io.BufferedRandom):
    # It closes without running Python code, in which a Ctrl-C would be swallowed.
    __del__ = io.BufferedRandom.close


class Snapshots:
    """Initial values as they were when given.

    Past a few megabytes they go to an unnamed temporary file, so that a graph does not hold a
    second copy of every weight in memory for the sake of runtimes that may never be made.
    """

    def __init__(self) -> None:
        self._file: io.BytesIO | _File = io.BytesIO()
        self._lock = threading.Lock()

    def add(self, array: Array) -> int:
        with self._lock:
            position = self._file.seek(0, 2)
            if position + array.nbytes > _SNAPSHOT_MEMORY and isinstance(self._file, io.BytesIO):
                with tempfile.TemporaryFile() as unnamed:
                    file = _File(io.FileIO(os.dup(unnamed.fileno()), "r+"))
                file.write(self._file.getvalue())
                self._file = file
            self._file.write(as_bytes(np.ascontiguousarray(array)).data)
            self._file.flush()
        return position

    def read_into(self, position: int, array: Array) -> None:
        with self._lock:
            self._file.seek(position)
            self._file.readinto(as_bytes(array).data)


def weight_of(tensor: Node) -> Node:
    """The weight whose state this is, or else the tensor itself."""
    owner = tensor.tensor.owner
    return tensor if owner is None else owner


def has_fixed_size(tensor: Node) -> bool:
    """Indices are left out too, since their keys take memory under the same name."""
    has_rows = tensor.tensor.duplicates or tensor.tensor.is_outer
    return not (has_rows or tensor.dtype.kind == "i" or is_batched(*tensor.shape))


def as_bytes(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)


def checked_shape(name: str, shape: ShapeLike, batched: bool = False) -> Shape:
    """If `batched`, None stands for the batch size."""
    given: Iterable[Any] = shape if isinstance(shape, Iterable) else [shape]
    if batched:
        given = [BATCH if length is None else length for length in given]
    try:
        lengths = tuple([n if batched and is_batched(n) else operator.index(n) for n in given])
    except TypeError:
        raise GraphError(f"The shape of {name!r} must be whole numbers, not {shape!r}.") from None
    factors = [monomial(length)[0] for length in lengths]
    if min(factors, default=0) < 0:
        raise GraphError(f"The shape of {name!r} has a negative length: {lengths}.")
    if math.prod(filter(None, factors)) > MOST_ELEMENTS:
        raise GraphError(f"{name!r} has shape {lengths}; the limit is {MOST_ELEMENTS:,} elements.")
    return lengths


def checked_dtype(name: str, dtype: DTypeLike, integers: bool) -> DType:
    try:
        given = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype)
    except TypeError:
        raise GraphError(
            f"{name!r} has the unknown dtype {dtype!r}. A name goes in name=."
        ) from None
    if given.kind in "iu" and integers:
        return INT64
    for known in (FLOAT32, FLOAT64, np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), BOOL):
        if known in (given, given.newbyteorder("=")):
            return known
    raise GraphError(
        f"{name!r} has dtype {given}; tensors are float32, float64, bfloat16, float16 or bool, "
        "and integers are a scalar variable (a counter) or an input with axes (indices)."
    )
