"""The GPU schedule in a simulator that reports races, overruns and divergent barriers."""

import shutil

import pytest

from tests.codegen.examples import EXAMPLES

# Small groups make small chunks, so that tiny tensors still span several groups.
SCRIPT = """
import sys
import numpy as np
import symopt as so
from symopt.codegen import source
from tests.codegen.examples import EXAMPLES
from tests.random_graphs import SMALL_SHAPES, RandomGraph
from tests.reference import assert_matches_evaluator, random_feeds

def check(step, feeds, group_size):
    target = so.Target("gpu", group_size=group_size)
    assert_matches_evaluator(*step, feeds=feeds, device="oclgrind", target=target)

def check_example(name, group_size):
    step = EXAMPLES[name]()
    feeds = [random_feeds(step[0], np.random.default_rng(seed)) for seed in range(2)]
    feeds[1] |= dict.fromkeys(list(feeds[1])[::2])
    check(step, feeds, group_size)
"""


@pytest.fixture
def findings(python, require, tmp_path):
    """Findings leave the exit status alone, and the log is complete only at exit."""
    require(shutil.which("oclgrind"), "Oclgrind is not installed")

    def run(script):
        log = tmp_path / "oclgrind.log"
        python(
            SCRIPT + script, under=["oclgrind", "--data-races", "--uniform-writes", "--log", log]
        )
        return log.read_text()

    return run


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_kind_of_kernel_is_clean(findings, name, effort):
    if effort == 1 and list(EXAMPLES).index(name) % 3:
        pytest.skip("needs --effort 2; the export's tests run the same kernels under Oclgrind")
    assert findings(f"check_example({name!r}, 16)") == ""


def test_full_size_groups_are_clean(findings):
    assert findings("check_example('row_wise_dense', so.Target('gpu').group_size)") == ""


def test_random_graphs_are_clean(findings, effort):
    script = f"""
for seed in range({6 * effort}):
    case = RandomGraph(seed, 5, [*SMALL_SHAPES, (300,), (40, 7)])
    check(case.step, case.feeds(2), 8)
"""
    assert findings(script) == ""


def test_a_planted_race_is_found(findings):
    script = """
printer = source._PRINTERS["gpu"]
source._PRINTERS["gpu"] = lambda *a: "#define barrier(fence)\\n" + printer(*a)
graph = so.Graph()
step = so.Runtime(graph, "oclgrind").compile([], so.sum(graph.zeros(100)))
step.execute()
"""
    assert "data race" in findings(script)
