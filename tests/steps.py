"""One small optimizer step, for tests of what surrounds a kernel. They share its build."""

import numpy as np

import symopt as so
from symopt.runtime import compiler
from symopt.runtime.backends.opencl.kernels import build


def sgd_step(shapes=((3,),), opt=None, **runtime):
    """Subtracts `g0`, `g1`... from the zeros `w0`, `w1`..., unless `opt` is another rule."""
    graph = so.Graph()
    weights = [graph.zeros(shape, name=f"w{k}") for k, shape in enumerate(shapes)]
    grads = [graph.input(shape, name=f"g{k}") for k, shape in enumerate(shapes)]
    updates = (opt or so.SGD(1.0)).make_multiple(weights, grads, graph)
    return so.Runtime(graph, **runtime).compile(updates)


def adam_step(shapes, **runtime):
    """Several launches, state, and counts on the host."""
    return sgd_step(shapes, so.chain(so.ClipByGlobalNorm(1.0), so.Adam(0.1)), **runtime)


def ones(step):
    return {node: np.ones(node.shape, node.dtype) for node in step.step.inputs}


def count_builds():
    """Of kernels, in this process and on any back end."""
    return build.cache_info().misses + sum("first_chunk" in text for _, text in compiler.loaded)


def outcome(**runtime):
    """What one step makes of a zero weight, or why there can be none."""
    try:
        step = sgd_step(**runtime)
        step.execute(ones(step))
    except so.DeviceError as error:
        return f"DeviceError: {error}"
    return str(step.runtime.read("w0")[0])
