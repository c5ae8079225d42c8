"""Random graphs against the evaluator. `--effort` tries more of them."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import symopt as so
from tests.random_graphs import RandomGraph, RandomNetwork
from tests.reference import assert_each_step_matches_evaluator

SEEDS = st.integers(0, 2**32)


@pytest.mark.parametrize(("kind", "count"), [(RandomGraph, 4), (RandomNetwork, 1)])
def test_random_graphs_match_the_evaluator(schedule, effort, kind, count):
    # Shrinking a seed would build many kernels, and lead to no simpler graph.
    @settings(max_examples=count * effort, phases=[Phase.generate])
    @given(SEEDS)
    def check(seed):
        case = kind(seed, 5 if kind is RandomGraph else 2)
        assert_each_step_matches_evaluator(*case.step, case.feeds(), **schedule)

    check()


def test_longer_graphs_pass_the_verifier_and_print(effort):
    @settings(max_examples=100 * effort, phases=[Phase.generate])
    @given(SEEDS, st.integers(0, 16), st.sampled_from(["cpu", "gpu"]))
    def check(seed, length, target):
        program = so.lower(*RandomGraph(seed, length).step, target=target)
        assert program.source.count("__kernel") == len(program.kernels)

    check()
