"""Small models with every kind of layer that has factors, and their comparison with plain torch."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import symopt.torch
from symopt.torch.lazy.gradient import LazyGradient

WIDTH, WORDS = 12, 19


class Transposed(nn.Module):
    """As GPT-2's Conv1D."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return torch.addmm(self.bias, x.reshape(-1, WIDTH), self.weight).view(x.shape)


class Around(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.use(self.layer, x)


def _linear(bias=True):
    return nn.Linear(WIDTH, WIDTH, bias)


def _attention():
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True)


LAYERS = {
    "linear": _linear,
    "no bias": lambda: _linear(False),
    "transposed": Transposed,
    "twice": lambda: Around(_linear(), lambda f, x: f(f(x).tanh())),
    "both ways": lambda: Around(_linear(), lambda f, x: f(x).tanh() @ f.weight),
    "on the left": lambda: Around(
        _linear(False), lambda f, x: (f.weight @ x.reshape(-1, WIDTH).T).T.reshape(x.shape)
    ),
    "in place": lambda: Around(_linear(), lambda f, x: f(x).relu_()),
    "self-attention": lambda: Around(_attention(), lambda f, x: f(x, x, x)[0]),
    "cross-attention": lambda: Around(_attention(), lambda f, x: f(x, y := x.sin(), y)[0]),
    "checkpoint": lambda: Around(_linear(), lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "reentrant": lambda: Around(_linear(), lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "penalty": lambda: Around(_linear(), lambda f, x: f(x) + f.weight.square().mean()),
}


def language_model(kinds, tied=True, **table):
    embedding, head = nn.Embedding(WORDS, WIDTH, **table), nn.Linear(WIDTH, WORDS, bias=False)
    if tied:
        head.weight = embedding.weight
    layers = [Around(LAYERS[kind](), lambda f, x: x + f(x).tanh()) for kind in kinds]
    return nn.Sequential(embedding, *layers, head)


def twins(model, max_tokens=24):
    """The model with lazy gradients, and a copy without."""
    plain = copy.deepcopy(model)
    symopt.torch.lazy_gradients(model, max_tokens=max_tokens)
    return model, plain


def loss_of(model, words):
    return nn.functional.cross_entropy(model(words).flatten(0, -2), words.flip(-1).flatten())


def is_factored(grad):
    return isinstance(grad, LazyGradient) and grad.factors is not None


def assert_near(ours, theirs, tolerance=1e-11):
    """Relative to the largest element."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
