"""Threads, processes and Ctrl-C: each step is whole, and its bits repeat."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import symopt as so
from tests.reference import random_feeds, state_of
from tests.steps import adam_step, ones, sgd_step

# Past the size below which a step stays on the calling thread.
LARGE = [700_001, 3, 16385]


def after_steps(count, shapes, **runtime):
    step = adam_step(shapes, **runtime)
    for _ in range(count):
        step.execute(ones(step))
    return state_of(step.runtime)


@pytest.mark.parametrize("device", ["host", "cpu"])
def test_the_same_bits_at_any_thread_count(python, device):
    script = """
        import hashlib, sys, numpy as np, symopt as so
        from tests.reference import random_feeds, state_of
        graph, shapes = so.Graph(), [(700_001,), (3,), (50_000, 19)]
        weights = [graph.zeros(shape) for shape in shapes]
        grads = [*map(graph.input, shapes[:2]), graph.sparse_input(shapes[2])]
        updates = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1)).make_multiple(weights, grads, graph)
        feeds = random_feeds(graph, np.random.default_rng(0))
        for threads in (1, 2, 3, 7, 64):
            runtime = so.Runtime(graph, sys.argv[1], threads=threads)
            assert runtime.device.threads == threads or "Intel" in runtime.device.name
            step = runtime.compile(updates)
            for _ in range(3):
                step.execute(feeds)
            print(hashlib.sha256(b"".join(state_of(runtime).values())).hexdigest())
    """
    digests = python(script, device, POCL_MAX_PTHREAD_COUNT=64).split()
    assert digests == digests[:1] * 5


@pytest.mark.parametrize("shapes", [[3, 3], LARGE], ids=["small", "large"])
def test_two_optimizers_on_two_threads(schedule, shapes):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda count: after_steps(count, shapes, **schedule), (40, 41)))
    assert results == [after_steps(count, shapes, **schedule) for count in (40, 41)]


@pytest.mark.parametrize("shapes", [[3, 3], LARGE], ids=["small", "large"])
def test_one_optimizer_from_two_threads(schedule, shapes):
    step = adam_step(shapes, **schedule)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: step.execute(ones(step)), range(40)))
    assert state_of(step.runtime) == after_steps(40, shapes, **schedule)


def test_processes_share_the_drivers_cold_cache(python, tmp_path, effort):
    count = 8 if effort > 1 else 2
    script = "from tests.steps import outcome; print(outcome(device='cpu'))"
    cold = {"XDG_CACHE_HOME": tmp_path, "POCL_CACHE_DIR": None}
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: python(script, **cold), range(count))) == ["-1.0\n"] * count


def interrupted(action, moment):
    """Whether `action` lasts until its `moment`th call or return, where it then gets Ctrl-C."""
    events = iter(range(moment, -1, -1))

    def interrupt(frame, event, argument):
        if event != "c_call" and next(events, None) == 0:
            sys.setprofile(None)
            signal.default_int_handler(signal.SIGINT, frame)

    with suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        action()
        sys.setprofile(None)
    return next(events, None) is None


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_a_whole_step_or_none(backend):
    step, twin = (adam_step([(3, 2), 5], **backend) for _ in range(2))
    for each in (step, twin):
        each.runtime.attach("w0", np.zeros((2, 3), np.float32).T)  # copied in and out
    rng, stepped = np.random.default_rng(0), set()
    for moment in range(0, 10_000, 61 if backend["device"] == "numpy" else 2):
        feeds = {n.name: value for n, value in random_feeds(step.runtime.graph, rng).items()}
        for each in (step, twin):  # so that the next step has tables to rewrite
            each.execute(feeds | {"g1": None})
        before = state_of(step.runtime)
        stopped = interrupted(lambda feeds=feeds: step.execute(feeds), moment)
        if changed := state_of(step.runtime) != before:
            twin.execute(feeds)
        assert state_of(step.runtime) == state_of(twin.runtime), moment
        stepped.add((stopped, changed))
        if not stopped:
            break
    assert stepped == {(True, False), (True, True), (False, True)}


@pytest.mark.parametrize("device", ["host", "cpu"])
def test_a_real_sigint_during_the_kernels(python, device):
    script = """
        import os, signal, sys, threading
        from tests.reference import state_of
        from tests.steps import adam_step, ones
        signal.signal(signal.SIGINT, signal.default_int_handler)
        step, twin = (adam_step([700_001, 3], device=sys.argv[1]) for _ in range(2))
        feeds = ones(step)
        for k in range(20):
            try:
                threading.Timer(k * 3e-4, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    step.execute(feeds)
            except KeyboardInterrupt:
                pass
        feeds = ones(twin)
        for _ in range(step.runtime.read("w0/adam/step")):
            twin.execute(feeds)
        print(state_of(step.runtime) == state_of(twin.runtime))
    """
    assert python(script, device) == "True\n"


@pytest.mark.parametrize("size", [3, 2_000_000], ids=["calling thread", "workers"])
def test_subnormals_leave_the_callers_floating_point_mode_alone(schedule, size):
    tiny = np.float32(1e-40)
    step = sgd_step([size], so.SGD(1.0), **schedule)
    step.execute({"g0": np.full(size, tiny)})
    assert set(step.runtime.read("w0")[:3].tolist()) <= {0, -float(tiny)}
    assert (tiny * np.float32(2)).view(np.int32) == 2 * tiny.view(np.int32) != 0
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.int32) != 0


def test_subnormals_are_flushed_only_while_that_is_harmless(schedule):
    opt = so.Adam(0.01)
    step = sgd_step(opt=opt, **schedule)
    grad = {"g0": np.full(3, 1e-18, np.float32)}
    step.execute(grad)
    flushed = step.runtime.read("w0/adam/exp_avg_sq")[0] == 0
    assert flushed or schedule["device"] != "host"  # OpenCL may ignore the request
    opt.eps = 0.0
    for _ in range(10):
        step.execute(grad)
    assert step.runtime.read("w0/adam/exp_avg_sq")[0] > 0
    np.testing.assert_allclose(step.runtime.read("w0"), -0.11, rtol=0.2)
