"""Fit a line: linear regression, in symopt alone.

The book takes 30 passes of plain SGD on batches of 2. Their noise keeps the weights off the
least-squares solution, so the same compiled step then finishes on whole batches.

Data: the diabetes study of Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression"
(Annals of Statistics, 2004), as shipped in scikit-learn.
"""

import numpy as np
from chapter import Array, Build, Data, Model, Run, Weights, dense_layers, fit, main
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import symopt as so

BATCH = 2
RATE = 1e-3 * BATCH  # the book sums the loss over a batch, where this takes the mean
FINISHING_RATE, FINISHING_STEPS = 0.2, 4000


def load() -> Data:
    table = np.column_stack(load_diabetes(return_X_y=True))
    train, held = train_test_split(table, test_size=0.2, random_state=0)
    train, held = (np.float32((t - train.mean(0)) / train.std(0)) for t in (train, held))
    return Data(train[:, :-1], train[:, -1:], held[:, :-1], held[:, -1:])


def with_symopt(data: Data, passes: int) -> Model:
    graph = so.Graph()
    x, y = graph.input((None, 10), name="x"), graph.input((None, 1), name="y")
    w, b = (graph.variable(value, name) for name, value in dense_layers(10, 1).items())
    prediction = x @ w + b
    loss = so.mean_squared_error(prediction, y)

    opt = so.Momentum(RATE, momentum=0)
    updates = opt.minimize(loss)

    runtime = so.Runtime(graph)
    step, predict = runtime.compile(updates, [loss]), runtime.compile([], [prediction])
    return Model(
        step=lambda features, targets: float(step.execute({x: features, y: targets})[0]),
        predict=lambda features: predict.execute({x: features})[0],
        weights=lambda: {v.name: runtime.read(v) for v in (w, b)},
        set_rate=lambda rate: opt.set(lr=rate),
    )


def with_torch(data: Data, passes: int) -> Model:
    import torch
    from under_torch import as_model, parameters

    p = parameters(dense_layers(10, 1))
    opt = torch.optim.SGD(p.values(), RATE)
    return as_model(p, lambda x: x @ p["w0"] + p["b0"], torch.nn.functional.mse_loss, opt)


def r_squared(predictions: Array, targets: Array) -> float:
    return float(1 - np.mean((predictions - targets) ** 2) / np.var(targets))


def train(build: Build, data: Data, passes: int) -> Run:
    model = build(data, passes)
    book = fit(model, data, passes, BATCH, r_squared)
    model.set_rate(FINISHING_RATE)
    finish = fit(model, data, FINISHING_STEPS, len(data.x), r_squared)
    return Run(book.losses + finish.losses, book.scores + finish.scores, finish.weights)


def least_squares(data: Data) -> Weights:
    solution = np.linalg.lstsq(np.column_stack([data.x, np.ones(len(data.x))]), data.y)[0]
    return {"w0": solution[:-1], "b0": solution[-1]}


if __name__ == "__main__":
    data, run = main(
        __doc__, load, train, with_symopt, with_torch, passes=30, metric="R2", scale="log"
    )
    distance = max(abs(run.weights[k] - best).max() for k, best in least_squares(data).items())
    print(f"Before the finishing steps, the held-out R2 was {run.scores[-FINISHING_STEPS - 1]:.4f}")
    print(f"No weight is further than {distance:.1e} from the least-squares solution")
