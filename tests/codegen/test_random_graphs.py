"""Random graphs against the evaluator. `--effort` tries more of them."""

from contextlib import contextmanager

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import symopt as so
from tests.random_graphs import RandomGraph, RandomNetwork, as_one_step
from tests.reference import assert_matches_evaluator

TOGETHER = 25  # graphs in one step
APART = 10**6  # the seeds of different tests


@contextmanager
def naming(seeds):
    try:
        yield
    except Exception as error:
        error.add_note(f"With {seeds=}")
        raise


def check_graphs(first, count, **backend):
    def check(seeds):
        with naming(seeds):
            step, feeds = as_one_step(seeds, length=4)
            return assert_matches_evaluator(*step, feeds=feeds, **backend)

    for start in range(first, first + count, TOGETHER):
        seeds = range(start, min(start + TOGETHER, first + count))
        try:
            executable = check(seeds)
        except Exception:
            for seed in seeds:  # a graph that fails alone is easier to read
                check([seed])
            raise
    return executable


@pytest.mark.parametrize("part", range(4))
def test_hundreds_of_graphs_on_the_host(part, effort, monkeypatch):
    # Unoptimized C builds four times as fast, and the next test covers the optimizer.
    monkeypatch.setenv("CC", """sh -c 'exec cc "$@" -O0' cc""")
    step = check_graphs(part * APART, 50 * effort, device="host")
    assert "-O0" in step.runtime.device.name


def test_graphs_in_optimized_c(effort):
    check_graphs(4 * APART, 12 * effort, device="host")


def test_graphs_on_each_opencl_schedule(opencl, effort):
    check_graphs((5 + ("target" in opencl)) * APART, 5 * effort, **opencl)


@pytest.mark.slow_on("cpu")
@pytest.mark.parametrize(("device", "count"), [("host", 2), ("cpu", 1), ("gpu", 1)])
def test_networks(backends, effort, device, count):
    for seed in range(count * effort):
        with naming([seed]):
            case, backend = RandomNetwork(seed, 2), backends[device]
            assert_matches_evaluator(*case.step, feeds=case.feeds(), **backend)


def test_longer_graphs_pass_the_verifier_and_print(effort):
    @settings(max_examples=50 * effort, phases=[Phase.generate])
    @given(st.integers(0, 2**32), st.integers(0, 16), st.sampled_from(["cpu", "gpu"]))
    def check(seed, length, target):
        program = so.lower(*RandomGraph(seed, length).step, target=target)
        assert program.source.count("__kernel") == len({each.name for each in program.kernels})

    check()
