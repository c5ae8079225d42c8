"""Recognize digits: a multilayer perceptron with Momentum and L2, in symopt alone.

200 passes over these 1,437 images are about as many steps as the book's 5 over MNIST.

Data: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the
UCI Machine Learning Repository, as shipped in scikit-learn.
"""

import numpy as np
from chapter import Build, Data, Model, Run, Weights, dense_layers, fit, main
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import symopt as so

WIDTHS = (64, 128, 64, 10)
BATCH = 128
# The book sums the loss over a batch, so it writes these as 0.1 / 128 and 0.0005 * 128.
RATE, DECAY, MOMENTUM = 0.1, 5e-4, 0.9


def load() -> Data:
    pixels, labels = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split(
        np.float32(pixels / 16), labels, test_size=0.2, random_state=0
    )
    return Data(x, y, held_x, held_y)


def first_weights(data: Data) -> Weights:
    return {name: value.astype(data.x.dtype) for name, value in dense_layers(*WIDTHS).items()}


def network(x, p, relu):
    """The same lines serve symopt's nodes and torch's tensors."""
    hidden = relu(x @ p["w0"] + p["b0"])
    hidden = relu(hidden @ p["w1"] + p["b1"])
    return hidden @ p["w2"] + p["b2"]


def with_symopt(data: Data, passes: int) -> Model:
    graph = so.Graph()
    x, y = graph.input((None, 64), data.x.dtype, "pixels"), graph.input((None,), "int64", "labels")
    p = {name: graph.variable(value, name) for name, value in first_weights(data).items()}
    logits = network(x, p, so.relu)
    loss = so.cross_entropy(logits, y)

    updates = so.chain(so.L2(DECAY), so.Momentum(RATE, momentum=MOMENTUM)).minimize(loss)

    runtime = so.Runtime(graph)
    step, predict = runtime.compile(updates, [loss]), runtime.compile([], [logits])
    return Model(
        step=lambda pixels, labels: float(step.execute({x: pixels, y: labels})[0]),
        predict=lambda pixels: predict.execute({x: pixels})[0],
        weights=lambda: {name: runtime.read(name) for name in p},
    )


def with_torch(data: Data, passes: int) -> Model:
    import torch
    from under_torch import as_model, parameters

    p = parameters(first_weights(data))
    opt = torch.optim.SGD(p.values(), RATE, momentum=MOMENTUM, weight_decay=DECAY)
    return as_model(p, lambda x: network(x, p, torch.relu), torch.nn.functional.cross_entropy, opt)


def train(build: Build, data: Data, passes: int) -> Run:
    return fit(build(data, passes), data, passes, BATCH)


if __name__ == "__main__":
    main(__doc__, load, train, with_symopt, with_torch, passes=200)
