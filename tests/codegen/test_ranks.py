"""Reductions that span processes. Threads stand in for the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import symopt as so
from symopt.graph.ranks import Spread

EDGES = [0, 5, 7, 7]  # uneven shards, and an empty one


class Group:
    def __init__(self, ranks):
        self.barrier, self.posted, self.messages = threading.Barrier(ranks, timeout=120), {}, 0

    def gather_for(self, rank):
        def gather(values):
            self.posted[rank] = values
            self.messages += rank == 0
            self.barrier.wait()
            rows = [self.posted[each] for each in sorted(self.posted)]
            self.barrier.wait()
            return np.array(rows)

        return gather


def lamb_step(weights, grads, spreads, **backend):
    graph = so.Graph()
    nodes = [(graph.variable(w), graph.input(w.shape, w.dtype)) for w in weights]
    for pair, spread in zip(nodes, spreads, strict=False):
        graph.distribute(pair, spread)
    ws, gs = zip(*nodes, strict=True)
    updates = so.chain(so.ClipByGlobalNorm(0.5), so.LAMB(0.1)).make_multiple(ws, gs, graph)
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(updates, [so.mean(gs), so.mean(gs[0]), so.max(gs)])
    outputs = step.execute(dict(zip(gs, grads, strict=True)))
    return [runtime.read(w) for w in ws], outputs


def test_shards_owned_and_replicated_tensors_match_one_process(backend):
    rng = np.random.default_rng(0)
    shapes = [(7, 3), (4,), (4,), (4,), (6,)]  # sharded, one for each rank, replicated
    weights, grads = ([rng.standard_normal(shape) for shape in shapes] for _ in range(2))
    expected, outputs = lamb_step(weights, grads, [], device="numpy")
    group = Group(3)

    def run(rank):
        gather, rows = group.gather_for(rank), slice(*EDGES[rank : rank + 2])
        spreads = [Spread(gather, (7, 3), 0, rows.start), Spread(gather)]
        local = ([each[0][rows], each[1 + rank], each[4]] for each in (weights, grads))
        actual, values = lamb_step(*local, spreads, **backend)
        wanted = [expected[0][rows], expected[1 + rank], expected[4], *outputs]
        for pair in zip(actual + values, wanted, strict=True):
            np.testing.assert_allclose(*pair, 1e-12)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert backend["device"] == "numpy" or group.messages == 2


def test_reductions_over_the_rows_of_a_shard_span_the_ranks():
    whole, group = np.random.default_rng(0).standard_normal((7, 3, 2)), Group(3)

    def run(rank):
        graph, own = so.Graph(), whole[slice(*EDGES[rank : rank + 2])]
        x = graph.input(own.shape, own.dtype)
        graph.distribute([x], Spread(group.gather_for(rank), whole.shape, 0, EDGES[rank]))
        outputs = [so.mean(x, 0), so.max(x, (0, 2)), so.sum(so.max(x, 1))]
        values = so.Runtime(graph, "numpy").compile([], outputs).execute({x: own})
        wanted = [whole.mean(0), whole.max((0, 2)), whole.max(1).sum()]
        for pair in zip(values, wanted, strict=True):
            np.testing.assert_allclose(*pair, 1e-12)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


@pytest.mark.parametrize(
    ("axis", "reduce"),
    [
        (1, so.row_mean),
        (0, lambda g: g.T @ g),
        (0, lambda g: g.T),
        (0, lambda g: g.reshape(-1)),
    ],
)
def test_what_a_shard_cannot_do_alone_is_refused(axis, reduce):
    graph = so.Graph()
    grad = graph.input((4, 4), name="g")
    graph.distribute([grad], Spread(print, (8, 4) if axis == 0 else (4, 8), axis))
    with pytest.raises(so.GraphError, match=r"'g'.* is a shard"):
        reduce(grad)
