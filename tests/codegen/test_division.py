"""Work divides among many more cores than the tests have."""

import math

import pytest

import symopt as so

CORES = 64


@pytest.mark.parametrize(
    "shapes",
    [[(20_000_003,)], [(50_257, 768), *[(7,)] * 200], [(251, 257)] * 300],
    ids=["one odd length", "one huge among tiny", "many odd"],
)
def test_no_chunk_is_a_large_part_of_a_cores_share(shapes):
    graph = so.Graph()
    weights, grads = ([make(shape) for shape in shapes] for make in (graph.zeros, graph.input))
    optimizer = so.chain(so.ClipByGlobalNorm(1.0), so.AdamW())
    program = so.lower(graph, optimizer.make_multiple(weights, grads, graph), target="cpu")
    sweeps = [kernel for kernel in program.kernels if not kernel.combines]
    longest = max(
        binding.size / kernel.chunks(binding) for kernel in sweeps for binding in kernel.bindings
    )
    # Cores take chunks by ticket, so the last of them ends at most one chunk after the first.
    assert longest < 0.1 * sum(map(math.prod, shapes)) / CORES
