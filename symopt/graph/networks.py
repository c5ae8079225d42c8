"""Activations and losses. Each is a few operations, so its gradient follows by itself."""

import functools
import math
import operator

from symopt.errors import GraphError
from symopt.graph import reductions
from symopt.graph.functions import equal, exp, expm1, log, log1p, stop_gradient, tanh, where
from symopt.graph.indexing import one_hot
from symopt.graph.node import Node, Shape, as_node


def relu(x: Node) -> Node:
    """`max(x, 0)`. Its derivative at zero is zero."""
    return where(x <= 0, 0.0, x)


def leaky_relu(x: Node, negative_slope: float = 0.01) -> Node:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return where(x > 0, x, negative_slope * x)


def elu(x: Node, alpha: float = 1.0) -> Node:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return where(x > 0, x, alpha * expm1(where(x > 0, 0.0, x)))


def sigmoid(x: Node) -> Node:
    """`1 / (1 + exp(-x))`, computed without overflow."""
    return where(x > 0, 1.0, _small_exp(x)) / (1 + _small_exp(x))


def softplus(x: Node) -> Node:
    """`log(1 + exp(x))`, computed without overflow."""
    return relu(x) + log1p(_small_exp(x))


def silu(x: Node) -> Node:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def gelu(x: Node) -> Node:
    """The Gaussian error linear unit, in the tanh form that GPT-2 uses."""
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _small_exp(x: Node) -> Node:
    """exp(-|x|), written so that its slope at zero is not lost."""
    return exp(where(x > 0, -x, x))


def log_softmax(x: Node, axis: int = -1) -> Node:
    """The logarithm of `softmax`, computed without overflow."""
    shifted = x - stop_gradient(reductions.max(x, axis, keepdims=True))
    total = reductions.sum(exp(shifted), axis, keepdims=True)
    x.graph.flush_safe.add(total)  # its largest term is 1
    return shifted - log(total)


def softmax(x: Node, axis: int = -1) -> Node:
    """`exp(x)`, divided by its sum along `axis`."""
    return exp(log_softmax(x, axis))


def mean_squared_error(prediction: Node, target: Node) -> Node:
    """The mean of the squared differences.

    The shapes must be equal: broadcasting (n, 1) against (n,) is a silent, common mistake.
    """
    if as_node(target, prediction.graph).shape != prediction.shape:
        raise GraphError(f"The target {target!r} does not have the shape of {prediction!r}.")
    return reductions.mean((prediction - target) ** 2)


def cross_entropy(
    logits: Node,
    labels: Node,
    *,
    label_smoothing: float = 0.0,
    class_weights: Node | None = None,
    example_weights: Node | None = None,
) -> Node:
    """The mean loss of `logits`, with classes on the last axis, for the integer input `labels`.

    With weights it is a weighted mean, as in torch: an example counts by its own weight times that
    of its label. If no example counts, the loss is zero.
    """
    if not logits.shape or as_node(labels, logits.graph).shape != logits.shape[:-1]:
        raise GraphError(f"The labels {labels!r} must be one for each row of {logits!r}.")
    if not 0 <= label_smoothing <= 1:
        raise GraphError(f"label_smoothing must be in [0, 1], but is {label_smoothing!r}.")
    classes, scores = logits.shape[-1], log_softmax(logits)
    is_label = one_hot(labels, classes)
    terms = where(is_label, scores, 0.0)
    if label_smoothing:
        terms = (1 - label_smoothing) * terms + label_smoothing / classes * scores
    factors = []
    if class_weights is not None:
        factors.append(_weights("class_weights", class_weights, (classes,), logits))
    if example_weights is not None:
        by_example = _weights("example_weights", example_weights, labels.shape, logits)
        factors.append(by_example.reshape(*labels.shape, 1))
    if not factors:
        return -reductions.sum(terms) / reductions.size(labels)
    weights = stop_gradient(functools.reduce(operator.mul, factors))
    counted = reductions.sum(where(is_label, weights, 0.0))
    total = reductions.sum(where(equal(weights, 0), 0.0, weights * terms))
    return -total / where(equal(counted, 0), 1.0, counted)


def _weights(name: str, weights: Node, shape: Shape, logits: Node) -> Node:
    if as_node(weights, logits.graph).shape != shape:
        raise GraphError(f"{name} for {logits!r} need the shape {shape}, but are {weights!r}.")
    return weights
