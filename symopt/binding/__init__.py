"""A compiled step on memory that the caller owns: `so.bind`, and what `symopt.torch` shares."""

import sys

from symopt.binding import options

sys.modules[f"{__name__}.plan"] = options  # where torch optimizers pickled by 0.1.0 find `Options`
