"""The keys of a sparse gradient: a count, a shift, then (row << shift | position), ascending."""

import numpy as np

from symopt.graph.tensor import Array

HEADER = 2


def sorted_keys(indices: Array) -> Array:
    """Packing the position in makes a plain sort stable, and several times faster than argsort."""
    count = len(indices)
    keys = np.empty(HEADER + count, np.int64)
    keys[0], keys[1] = count, (shift := count.bit_length())
    body = keys[HEADER:]
    np.left_shift(indices, shift, out=body, dtype=np.int64, casting="unsafe")
    body |= np.arange(count)
    body.sort()
    return keys
