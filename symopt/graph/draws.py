"""Random numbers: a hash of a seed, a saved count and each element's position."""

import math
import zlib

from symopt.errors import GraphError
from symopt.graph.functions import cos, log, sqrt
from symopt.graph.graph import Graph, graph_of
from symopt.graph.node import FLOAT32, INT64, Node, Tier, cast, constant, derive
from symopt.graph.ranks import shard_of, spread_of
from symopt.graph.tensor import weight_of


class _Draws:
    """The owner of the count, where no optimizer has one."""

    stage = "random"


def random_uniform(like: Node, *, seed: int | None = None) -> Node:
    """Numbers in [0, 1) in the shape of `like`, new at each step and for each call.

    Within a rule they follow from the optimizer's `seed` and global step. Elsewhere the graph
    counts the steps that use them, in the variable "random/draws".
    """
    if not isinstance(like, Node):
        raise GraphError(f"Random numbers take their shape from a node, not {type(like).__name__}.")
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise GraphError(f"seed must be a whole number from 0, not {seed!r}.")
    graph, scope, advance = graph_of(like), graph_of(like).scope, []
    if scope is None:
        count = graph.counter(_Draws, None, "draws")
        advance.append(graph.update(count, count + 1))
    else:
        count = scope.global_step()
        seed = scope.hypers(scope.optimizer, None).seed if seed is None else seed
    traits = {"shape": like.shape, "tier": Tier.DATA, "conditions": like.conditions}
    args = (_salt(graph, like, seed or 0), count)
    drawn = derive("random", args, dtype=FLOAT32, precision=FLOAT32, **traits)
    if spread := spread_of(like):
        graph.spreads[drawn] = spread
    return graph.carry(cast(drawn, like.precision), advance)


def random_normal(like: Node, *, seed: int | None = None) -> Node:
    """Like `random_uniform`, from the standard normal distribution (by Box and Muller's method)."""
    radius = sqrt(-2 * log(1 - random_uniform(like, seed=seed)))
    normal = radius * cos(2 * math.pi * random_uniform(like, seed=seed))
    like.graph.flush_safe.add(radius)
    return like.graph.label(normal, "normal")


def _salt(graph: Graph, like: Node, seed: int) -> Node:
    """It depends on a tensor's name, and so not on which other tensors the graph has."""
    source = like
    while source.args:
        source = max(source.args, key=lambda arg: arg.tier)
    name = weight_of(source).name if source.op in ("variable", "input") else ""
    graph.draws[name] += 1
    shard = shard_of(like)
    text = f"{seed}/{name}/{graph.draws[name]}".encode(errors="backslashreplace")
    salt = constant(graph, zlib.crc32(text, shard.start if shard else 0), INT64)
    return graph.label(salt, "salt")
