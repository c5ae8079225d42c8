"""Tensors that are spread over several processes, and the reductions that must span them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from symopt.errors import GraphError
from symopt.graph.lengths import Shape
from symopt.graph.node import Node, Reduction, derive
from symopt.graph.operations import OPERATIONS
from symopt.graph.tensor import Array, weight_of

# Takes this rank's float64 values, and returns one row of them for each rank.
Gather = Callable[[Array], Array]


class TensorRanks(Protocol):
    """The ranks that hold the shards of a tensor of `shape`, which is cut along `axis`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def collect(self, shard: Array, axis: int, shape: Shape, owner: int | None) -> tuple[Array]:
        """The whole on the rank `owner`, and an empty matrix elsewhere. None means every rank."""

    def hand_out(self, whole: Array, axis: int, shape: Shape, owner: int) -> tuple[Array]:
        """This rank's shard of what `owner` gives."""

    def share(self, whole: Array, shape: Shape, owner: int) -> tuple[Array]:
        """All of what `owner` gives."""


@dataclass(frozen=True)
class Spread:
    """With a `full_shape`, the shard of it that begins at `start` on `axis`.

    Without one, a whole tensor that only this rank holds. Other tensors count as replicated.
    """

    gather: Gather
    full_shape: Shape | None = None
    axis: int = 0
    start: int = 0
    ranks: TensorRanks | None = None  # if the shards can be put together


def spread_of(x: Node) -> Spread | None:
    """How the tensors that `x` is computed from, element by element, are spread.

    The search ends at any node that has an entry in `graph.spreads`, where None means replicated.
    """
    spreads: dict[Node, Spread | None] = x.graph.spreads
    stack, seen = [x] if spreads else [], {x}
    while stack:
        node = stack.pop()
        if node.op in ("total", "exchange"):
            continue
        if node in spreads and node.op not in ("variable", "input"):
            if spreads[node] is not None:
                return spreads[node]
            continue
        if node.op in ("variable", "input"):
            spread = spreads.get(node, spreads.get(weight_of(node)))
            if spread is not None and (node.shape or spread.full_shape is None):
                return spread
        operands = node.args[:1] if node.op == "carry" else node.args
        fresh = [arg for arg in operands if arg not in seen]
        seen.update(fresh)
        stack += fresh
    return None


def shard_of(x: Node) -> Spread | None:
    spread = spread_of(x)
    return None if spread is None or spread.full_shape is None else spread


def refuse_shard(x: Node, action: str) -> None:
    if shard_of(x) is not None:
        raise GraphError(f"Cannot {action} {x!r}: it is a shard, and other ranks hold the rest.")


def exchanged(local: Node, op: str, spread: Spread) -> Node:
    """The reduction `local`, continued over all ranks."""
    return derive("exchange", (local,), Reduction(op, gather=spread.gather))


def exchange(nodes: Sequence[Node], local: Sequence[Any]) -> list[Any]:
    """The values of `exchange` nodes that share a `Gather`, from one message.

    Every rank combines the same numbers in the same order, so all get the same bits.
    """
    gather = nodes[0].reduction.gather
    assert gather is not None
    columns = np.asarray(gather(np.array(local, np.float64))).T
    with np.errstate(all="ignore"):
        return [
            node.dtype.type(OPERATIONS[node.reduction.op].numpy.reduce(column))  # type: ignore[attr-defined]
            for node, column in zip(nodes, columns, strict=True)
        ]
