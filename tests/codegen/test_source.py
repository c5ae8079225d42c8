"""Generated source is reviewed as files, and depends on nothing but the structure of a step."""

from pathlib import Path

import pytest

import symopt as so
from tests.codegen.examples import EXAMPLES, optimized

GOLDEN = Path(__file__).with_name("golden")
SUFFIXES = {"cpu": "cpu.cl", "gpu": "gpu.cl", "host": "c", "triton": "triton"}


@pytest.mark.parametrize("target", SUFFIXES)
@pytest.mark.parametrize("name", ["adamw", "clipped_momentum", "row_wise_sparse"])
def test_golden_kernels(request, name, target):
    source, path = (
        so.lower(*EXAMPLES[name](), target=target).source,
        GOLDEN / f"{name}.{SUFFIXES[target]}",
    )
    if request.config.getoption("--update-golden"):
        path.write_text(source)
    assert source == path.read_text(), "if the change is meant, run pytest with --update-golden"


def test_source_is_the_same_under_any_hash_seed(python):
    script = """
        import hashlib, symopt as so
        from tests.codegen.examples import EXAMPLES
        from tests.random_graphs import RandomGraph
        steps = [make() for make in EXAMPLES.values()] + [RandomGraph(k, 8).step for k in range(6)]
        for step in steps:
            for target in ("host", "gpu"):
                print(hashlib.sha256(so.lower(*step, target=target).source.encode()).hexdigest())
    """
    first, *others = (python(script, PYTHONHASHSEED=seed).split() for seed in range(2))
    assert others == [first]


@pytest.mark.parametrize("target", SUFFIXES)
def test_source_holds_no_shape_count_or_hyperparameter(target):
    def source(shapes, lr):
        opt = so.chain(so.ClipByGlobalNorm(lr), so.AdamW(lr))
        return so.lower(*optimized(opt, shapes), target=target).source

    assert source([(3,), (4, 5)], 0.1) == source([(k, 7) for k in range(2, 200)], 0.37)


def test_names_stay_out_of_the_code(schedule):
    graph, name = so.Graph(), 'wé\n*/ #error "{0}" %s \\'
    weight = graph.zeros(3, name=name)
    update = graph.update(weight, graph.label(weight - graph.input(3, name=f"{name}g"), name))
    runtime = so.Runtime(graph, **schedule)
    runtime.compile(update).execute({f"{name}g": [1, 2, 3]})
    assert runtime.read(name).tolist() == [-1, -2, -3]
