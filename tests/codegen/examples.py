"""One graph for each kind of kernel, as (graph, updates, outputs)."""

import numpy as np

import symopt as so

DENSE = [(1,), (), (0, 3), (7,), (130,), (4100,), (9, 33)]
TABLES = [(40,), (70, 3), (12, 16), (5, 70), (2, 1100), (0, 3)]


def optimized(opt, shapes, dtype="float32", sparse=None):
    graph, rng = so.Graph(), np.random.default_rng(1)
    weights = [graph.variable(np.asarray(rng.standard_normal(s)).astype(dtype)) for s in shapes]
    grads = [
        graph.input(shape, dtype) if sparse is None else graph.sparse_input(shape, dtype, **sparse)
        for shape in shapes
    ]
    return graph, opt.make_multiple(weights, grads, graph), []


def trained():
    graph, rng = so.Graph(), np.random.default_rng(1)
    shapes = [(9, 6), (12, 19), (19,), (19, 5)]
    table, w, b, v = (graph.variable(rng.standard_normal(s, np.float32) / 3) for s in shapes)
    words = so.lookup(table, graph.input((None, 2), "int64"), sparse=True)
    logits = so.gelu(so.reshape(words, (-1, 12)) @ w + b) @ v
    loss = so.cross_entropy(logits, graph.input((None,), "int64"))
    return graph, so.SGD(0.1, momentum=0.9).minimize(loss), [loss, logits]


def products():
    graph = so.Graph()
    a, b, c = graph.input((67, 18)), graph.input((18, 35)), graph.input((35, 67), "bfloat16")
    return graph, [], [a @ b, a.T @ c.T, so.sum(a, 0)]


EXAMPLES = {
    "trained": trained,
    "products": products,
    "adamw": lambda: optimized(so.AdamW(0.1), DENSE),
    "clipped_momentum": lambda: optimized(
        so.chain(so.ClipByGlobalNorm(1.0), so.SGD(0.1, momentum=0.9)), DENSE, "float64"
    ),
    "lamb": lambda: optimized(so.chain(so.SkipNonFinite(), so.LAMB(0.1)), DENSE[3:]),
    "row_wise_dense": lambda: optimized(so.RowWiseAdagrad(0.1), TABLES),
    "row_wise_sparse": lambda: optimized(so.RowWiseAdagrad(0.1), TABLES, sparse={}),
    "sequential_sparse": lambda: optimized(
        so.RowWiseAdagrad(0.1), TABLES[1:4], sparse={"duplicates": "sequential"}
    ),
    "averaged_sparse": lambda: optimized(
        so.chain(so.ClipByGlobalNorm(1.0), so.SGD(0.1), so.EMA(0.9)), TABLES[1:4], sparse={}
    ),
    "narrow": lambda: optimized(
        so.Adam(0.1, state_dtype="8bit"), [(7,), (4100,), (111, 37)], "bfloat16"
    ),
    "narrow_sparse": lambda: optimized(
        so.Adam(0.1, state_dtype="8bit", rounding="kahan"), [(111, 37)], "float16", sparse={}
    ),
}
