"""Tensors beyond the device's largest buffer."""

import numpy as np
import pytest

import symopt as so
from tests.reference import assert_steps_match, random_feeds

LARGEST = 1 << 18


@pytest.fixture
def small_device(opencl):
    def make(graph):
        runtime = so.Runtime(graph, **opencl | {"target": opencl.get("target", "cpu")})
        memory = runtime.device.memory
        memory.largest = memory.largest_buffer = LARGEST
        allocate = memory._arena
        memory._arena = lambda size: allocate(size) if size <= LARGEST else pytest.fail(f"{size}")
        return runtime

    return make


def test_dense_and_sparse_tables_span_buffers(small_device):
    graph, rng = so.Graph(), np.random.default_rng(0)
    dense, table = (graph.variable(rng.standard_normal((n, 3), "f")) for n in (50_001, 140_000))
    grads = [graph.input(dense.shape), graph.sparse_input(table.shape)]
    opt = so.chain(so.ClipByGlobalNorm(1.0), so.RowWiseAdagrad(0.1))
    updates = opt.make_multiple([dense, table], grads, graph)
    feeds = [random_feeds(graph, rng) for _ in range(2)]
    for fed in feeds:
        rows = fed[grads[1]]
        fed[grads[1]] = so.SparseRows(rows.indices[:3000], rows.values[:3000])
    assert_steps_match(small_device(graph), updates, [], feeds)


def test_lookups_and_eight_bit_state_span_buffers(small_device):
    graph, rng = so.Graph(), np.random.default_rng(0)
    table = graph.variable(rng.integers(-3, 3, (20_000, 16)).astype("f"))
    left, right = graph.input((None,), "int64"), graph.input((None,), "int64")
    loss = so.sum(table[left] * table[right])
    updates = so.SGD(1, momentum=0.5, state_dtype="8bit").minimize(loss)
    feeds = [{left: rng.integers(0, 20_000, 500), right: rng.integers(0, 20_000, 500)}] * 2
    assert_steps_match(small_device(graph), updates, [], feeds)


def test_a_product_of_such_a_tensor_is_refused(small_device):
    graph = so.Graph()
    product = graph.zeros((20_000, 16), name="w") @ graph.zeros(16)
    with pytest.raises(so.DeviceError, match=r"'w' .* larger than this device's largest buffer"):
        small_device(graph).compile([], [product])
