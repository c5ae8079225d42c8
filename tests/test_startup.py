"""What keeps starting quick: few imports, and no cycle collection while a graph is built."""

import gc
import os
import threading

import pytest

import symopt as so
from symopt.graph.collector import without_collection


def test_importing_symopt_loads_only_numpy_and_three_small_packages(python):
    script = """
        import sys, numpy
        before = set(sys.modules)
        import symopt
        added = set(sys.modules) - before
        packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
        print(*sorted(name for name in packages if name[0] != "_"))
        print(*sorted(added & {"asyncio", "multiprocessing", "numpy.ma", "numpy.random"}))
    """
    assert python(script) == "ml_dtypes numpy safetensors symopt zlib_ng\n\n"


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_paused_in_a_rule_and_then_left_as_it_was(enabled):
    class Failing(so.Optimizer):
        def make(self, weight, grad, graph):
            raise KeyboardInterrupt(gc.isenabled())

    graph = so.Graph()
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyboardInterrupt, match="False"):
            Failing(1.0).make(graph.zeros(2), graph.input(2), graph)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pause_in_another_thread_outlasts_neither_that_call_nor_a_fork():
    inside, leave = threading.Event(), threading.Event()
    other = threading.Thread(target=without_collection(lambda: inside.set() or leave.wait(60)))
    other.start()
    inside.wait(60)
    if not (child := os.fork()):
        os._exit(0 if gc.isenabled() else 1)
    without_collection(lambda: leave.set() or other.join())()
    assert gc.isenabled()
    assert os.waitpid(child, 0)[1] == 0
