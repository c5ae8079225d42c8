"""Refuses an old torch when `symopt.torch` is imported, and not halfway through a step."""

import torch

OLDEST = (2, 6)  # the first whose optimizers take named parameters

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(
        f"symopt.torch needs torch {OLDEST[0]}.{OLDEST[1]} or newer, but {torch.__version__} is "
        "installed. Upgrade it with: pip install --upgrade torch"
    )
