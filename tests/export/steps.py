"""One step with every kind of kernel, so that each compiler and driver builds only once."""

import numpy as np

import symopt as so


def every_kind():
    graph, rng = so.Graph(), np.random.default_rng(1)

    def weight(shape, dtype="float32"):
        return graph.variable(rng.standard_normal(shape).astype(dtype))

    # The first is large enough for threads, and the others end in a part of a vector.
    dense = [weight(shape, "bfloat16") for shape in [(150_001,), (111, 37), (7,)]]
    clipped = so.chain(so.ClipByGlobalNorm(1.0), so.Adam(0.1, state_dtype="8bit"))
    updates = clipped.make_multiple(dense, [graph.input(w.shape, "bfloat16") for w in dense], graph)
    table, rows = weight((70, 19), "float16"), graph.sparse_input((70, 19), "float16")
    updates.append(so.RowWiseAdagrad(0.1).make(table, rows, graph))
    wide = weight(13, "float64")
    updates.append(so.SGD(0.1).make(wide, so.tanh(graph.input(13, "float64")), graph))
    return graph, updates, [graph.input((None, 18)) @ weight((18, 35)), graph.exposed("grad_norm")]
