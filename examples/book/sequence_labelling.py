"""Sequence labelling: sparse embeddings, rate multipliers, L2 and ModelAverage.

It tags each word of a Cantonese utterance with its part of speech, from a window of three words.
A word has two vectors: a frozen one, which stands for the book's pretrained embedding, and one that
is trained on the rows that a batch looks up. Scores are those of the averaged weights.

Data: the Hong Kong Cantonese Corpus (CC BY 4.0), as shipped in pycantonese, with its tags mapped to
the universal set. K. K. Luke and May L. Y. Wong, "The Hong Kong Cantonese Corpus: Design and Uses"
(Journal of Chinese Linguistics Monograph Series 25, 2015). Every fifth conversation is held out.
"""

from collections import Counter

import numpy as np
import pycantonese
from chapter import (
    Array,
    Build,
    Data,
    Model,
    Run,
    Weights,
    accuracy,
    dense_layers,
    fit,
    main,
    steps_in_a_pass,
)
from numpy.lib.stride_tricks import sliding_window_view
from pycantonese.pos_tagging import hkcancor_to_ud
from scipy.sparse import coo_array
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

import symopt as so

TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT VERB X".split()  # noqa: SIM905
WORDS, WINDOW, WIDTH, HIDDEN = 4000, 3, 32, 64
EDGE, UNKNOWN = 0, 1  # the rows before those of the commonest words

BATCH = 10  # utterances; the number of words, which is symopt's batch size, differs at each step
RATE, DECAY = 0.02, 8e-4  # for the sum of the words' losses, as in the book
MULTIPLIERS = {("w0", "b0", "frozen_w0"): 1e-3, ("w1", "b1"): 0.1}
AVERAGED_SHARE, MAX_WINDOW = 0.5, 10_000


def load() -> Data:
    """The training arrays hold one array for each utterance, and the held-out ones are joined."""
    conversations = pycantonese.hkcancor().tokens(by_utterance=True, by_file=True)
    train = [u for k, utterances in enumerate(conversations) if k % 5 for u in utterances]
    held = [u for utterances in conversations[::5] for u in utterances]
    commonest = Counter(token.word for u in train for token in u).most_common(WORDS - 2)
    rows = {word: row for row, (word, _) in enumerate(commonest, 2)}

    def encoded(utterances: list) -> tuple[Array, Array]:
        x, y = np.empty((2, len(utterances)), object)
        for k, tokens in enumerate(utterances):
            words = np.array([EDGE, *(rows.get(t.word, UNKNOWN) for t in tokens), EDGE])
            x[k] = sliding_window_view(words, WINDOW)
            y[k] = [TAGS.index(hkcancor_to_ud(t.pos) if t.pos else "PUNCT") for t in tokens]
        return x, y

    return Data(*encoded(train), *map(np.concatenate, encoded(held)))


def first_weights(data: Data) -> Weights:
    """The frozen vectors say which words come before and after a word in the training text."""
    before, word, after = np.concatenate(data.x).T
    pairs = (np.tile(word, 2), np.concatenate([before, WORDS + after]))
    counts = coo_array((np.ones(2 * len(word)), pairs), (WORDS, 2 * WORDS)).tocsr()
    vectors = normalize(randomized_svd(counts.log1p(), WIDTH, random_state=0)[0])
    layers = dense_layers(WINDOW * WIDTH, HIDDEN, len(TAGS))
    return layers | {
        "frozen": np.float32(vectors),
        "frozen_w0": layers["w0"].copy(),
        "table": np.zeros((WORDS, WIDTH), np.float32),
    }


def network(trained, frozen, p, tanh):
    """From each window's vectors. The same lines serve symopt's nodes and torch's tensors."""
    trained, frozen = (vectors.reshape(-1, WINDOW * WIDTH) for vectors in (trained, frozen))
    return tanh(trained @ p["w0"] + frozen @ p["frozen_w0"] + p["b0"]) @ p["w1"] + p["b1"]


def min_window(data: Data) -> int:
    return min(steps_in_a_pass(data, BATCH), MAX_WINDOW)


def with_symopt(data: Data, passes: int) -> Model:
    graph = so.Graph()
    x, y = graph.input((None, WINDOW), "int64", "words"), graph.input((None,), "int64", "tags")
    p = {name: graph.variable(value, name) for name, value in first_weights(data).items()}
    logits = network(so.lookup(p["table"], x, sparse=True), p["frozen"][x], p, so.tanh)
    loss = so.cross_entropy(logits, y)

    average = so.ModelAverage(AVERAGED_SHARE, min_window=min_window(data), max_window=MAX_WINDOW)
    opt = so.chain(so.L2(DECAY), so.Momentum(RATE, momentum=0), average)
    for names, multiplier in MULTIPLIERS.items():
        opt.configure(names, lr_mult=multiplier)
    updates = opt.minimize(loss * so.size(y), exclude="frozen")

    runtime = so.Runtime(graph)
    training, tagging = runtime.compile(updates, [loss]), runtime.compile([], [logits])

    def step(words: Array, tags: Array) -> float:
        return float(training.execute({x: np.concatenate(words), y: np.concatenate(tags)})[0])

    def predict(words: Array) -> Array:
        with opt.apply(runtime):
            return tagging.execute({x: words})[0]

    def weights() -> Weights:
        with opt.apply(runtime):
            return {name: runtime.read(name) for name in p}

    return Model(step, predict, weights)


def with_torch(data: Data, passes: int) -> Model:
    """torch.optim has neither decay for sparse gradients nor this average: both are spelt out."""
    import torch
    from torch.nn.functional import cross_entropy, embedding
    from under_torch import parameters

    p = parameters(first_weights(data))
    frozen = p.pop("frozen").detach()
    groups = [
        {"params": [p[name] for name in names], "lr": RATE * multiplier, "weight_decay": DECAY}
        for names, multiplier in MULTIPLIERS.items()
    ]
    opt = torch.optim.SGD([*groups, {"params": [p["table"]]}], RATE)
    current = {name: np.zeros(param.shape) for name, param in p.items()}
    finished, steps, in_current, in_finished = current, 0, 0, 0

    def forward(words: Array, p: dict) -> torch.Tensor:
        x = torch.from_numpy(words)
        return network(embedding(x, p["table"], sparse=True), frozen[x], p, torch.tanh)

    def step(words: Array, tags: Array) -> float:
        nonlocal current, finished, steps, in_current, in_finished
        y = torch.from_numpy(np.concatenate(tags))
        opt.zero_grad()
        loss = cross_entropy(forward(np.concatenate(words), p), y)
        (loss * len(y)).backward()
        grad = p["table"].grad = p["table"].grad.coalesce()
        grad.values().add_(p["table"].detach()[grad.indices()[0]], alpha=DECAY)
        opt.step()

        current = {name: total + p[name].detach().numpy() for name, total in current.items()}
        steps, in_current = steps + 1, in_current + 1
        if in_current >= max(min_window(data), min(MAX_WINDOW, int(steps * AVERAGED_SHARE))):
            finished, in_finished, in_current = current, in_current, 0
            current = {name: np.zeros_like(total) for name, total in current.items()}
        return loss.item()

    def weights() -> Weights:
        means = {name: (current[name] + finished[name]) / (in_current + in_finished) for name in p}
        return {name: np.float32(mean) for name, mean in means.items()} | {"frozen": frozen.numpy()}

    return Model(step, lambda x: forward(x, parameters(weights())).detach().numpy(), weights)


def train(build: Build, data: Data, passes: int) -> Run:
    return fit(build(data, passes), data, passes, BATCH)


def commonest_tag_accuracy(data: Data) -> float:
    counts = np.zeros((WORDS, len(TAGS)))
    np.add.at(counts, (np.concatenate(data.x)[:, WINDOW // 2], np.concatenate(data.y)), 1)
    return accuracy(counts[data.held_x[:, WINDOW // 2]], data.held_y)


if __name__ == "__main__":
    data, _ = main(__doc__, load, train, with_symopt, with_torch, passes=8)
    print(f"Giving each word its commonest tag scores {commonest_tag_accuracy(data):.4f}")
