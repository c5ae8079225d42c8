"""How a weight and its state are stored. No rule sees any of this."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import ClassVar

from symopt.errors import GraphError
from symopt.graph.codecs import GROUP
from symopt.graph.coding import BFLOAT16, EIGHT_BIT, FLOAT16, NARROW, block_rows
from symopt.graph.functions import equal, where
from symopt.graph.node import FLOAT32, INT64, DType, Node, constant, derive
from symopt.graph.ranks import shard_of

STATE_DTYPES = ("float32", "bfloat16", "8bit")
ROUNDINGS = ("stochastic", "kahan", "master", "nearest")

# Smaller tensors hold too few bytes to matter, and are often the most sensitive.
LEAST_NARROWED = 4096


@dataclass(frozen=True)
class Storage:
    state_dtype: str = "float32"
    rounding: str = "stochastic"  # of a 16-bit weight; narrow state always rounds stochastically
    seed: int = 0
    sparse: bool = False  # whether steps touch some rows only

    stage: ClassVar[str] = "storage"

    def for_state(self, weight: Node, per: str, kind: str) -> DType:
        if self.state_dtype != "float32" and weight.precision != FLOAT32:
            raise GraphError(
                f"state_dtype={self.state_dtype!r} needs weights of up to 32 bits, not {weight!r}."
            )
        exact = self.state_dtype == "float32" or per != "element" or kind == "exact"
        shard = shard_of(weight)
        shape = shard.full_shape if shard and shard.full_shape else weight.shape
        if exact or math.prod(shape) < LEAST_NARROWED:
            return weight.precision
        # A block stays within a row, so short rows would spend more on scales than they save.
        short = block_rows(shape)[1] < GROUP or (self.sparse and weight.ndim == 1)
        return EIGHT_BIT if self.state_dtype == "8bit" and not short else BFLOAT16

    def companion(self, weight: Node) -> tuple[str, DType] | None:
        """The name and dtype of the state that holds what `weight` is too narrow for."""
        if weight.tensor.storage not in (BFLOAT16, FLOAT16):
            return None
        companions = {"master": ("master", FLOAT32), "kahan": ("compensation", BFLOAT16)}
        return companions.get(self.rounding)

    def refined(self, weight: Node, companion: Node) -> Node:
        """The full value. A companion that does not fit the weight is stale or new, so ignored."""
        if self.rounding == "master":
            value = where(equal(_narrowed(companion, weight), weight), companion, weight)
        else:
            spacing = abs(weight) * 2**-7 + (2**-24 if weight.tensor.storage == FLOAT16 else 0)
            value = where(abs(companion) <= spacing, weight + companion, weight)
        weight.graph.flush_safe.add(value.args[0])  # either choice is within a rounding
        return derive("refined", (weight.graph.label(value, "full_weight"), weight))

    def remainder(self, weight: Node, value: Node) -> Node:
        """What the companion keeps when `weight` becomes `value`."""
        return value if self.rounding == "master" else value - _narrowed(value, weight)

    def is_stochastic(self, variable: Node) -> bool:
        is_state = variable.tensor.owner is not None
        return variable.tensor.storage in NARROW and (is_state or self.rounding == "stochastic")

    def salt(self, weight: Node) -> Node:
        shard = shard_of(weight)
        name = f"{self.seed}/{weight.name}".encode(errors="backslashreplace")
        return constant(weight.graph, zlib.crc32(name, shard.start if shard else 0), INT64)


def _narrowed(value: Node, like: Node) -> Node:
    return derive("narrowed", (value,), like.tensor.storage)
