"""The three problems of the quality study.

The text is the Python language reference that ships as `pydoc_data.topics`, copyright the Python
Software Foundation, under the PSF License.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn


@dataclass
class Task:
    model: nn.Module
    training_loss: Callable[[], Tensor]  # on the next batch
    final_loss: Callable[[], Tensor]  # on held-out data
    lr: float
    steps: int


def distilgpt2(seed: int) -> Task:
    """All six blocks learn, on 2 x 32 tokens a step. The embeddings are frozen."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.transformer.wte.requires_grad_(False).bfloat16()
    model.transformer.wpe.requires_grad_(False)
    training, held_out = _split(_tokens(), window=32)
    batches = torch.Generator().manual_seed(seed)

    def loss(windows: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return torch.as_tensor(model(windows, labels=windows).loss)

    return Task(
        model,
        lambda: loss(training[torch.randint(len(training), (2,), generator=batches)]),
        lambda: torch.stack([loss(part) for part in held_out[::3][:128].split(16)]).mean(),
        lr=5e-5,
        steps=200,
    )


def from_scratch(seed: int) -> Task:
    """An MLP that predicts a byte from the eight before it."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(256, 32),
        nn.Flatten(),
        *(nn.Linear(256, 256), nn.GELU()),
        *(nn.Linear(256, 256), nn.GELU()),
        nn.Linear(256, 256),
    )
    training, held_out = byte_windows(9)

    def loss(windows: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return nn.functional.cross_entropy(model(windows[:, :8]).float(), windows[:, 8])

    return Task(
        model,
        lambda: loss(training[torch.randint(len(training), (128,))]),
        lambda: loss(held_out),
        lr=2e-3,
        steps=1500,
    )


def six_decades(seed: int) -> Task:
    """A noisy quadratic whose gradients span six decades within every 16 neighbouring elements.

    The final loss weighs all elements equally, so one that is starved or blown up shows.
    """
    torch.manual_seed(seed)
    weight = nn.Parameter(torch.zeros(64, 256))
    target = torch.randn(weight.shape)
    scale = torch.logspace(0, -6, 16).repeat(16)
    return Task(
        nn.ParameterList([weight]),
        lambda: (scale * (weight - target - torch.randn(weight.shape)) ** 2).sum(),
        lambda: ((weight - target) ** 2).mean(),
        lr=2e-2,
        steps=1000,
    )


def byte_windows(length: int) -> tuple[Tensor, Tensor]:
    """Every run of that many bytes, in the text to train on and in the rest."""
    training, held_out = _split(torch.tensor(list(_text().encode())), window=512)
    return training.flatten().unfold(0, length, 1), held_out.flatten().unfold(0, length, 1)


def _text() -> str:
    return "\n".join(dict.fromkeys(topics.values()))


@cache
def _tokens() -> Tensor:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return torch.tensor(tokenizer(_text(), verbose=False)["input_ids"])


def _split(sequence: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Windows to train on, and every tenth one held out."""
    windows = sequence.unfold(0, window, window)
    held = torch.arange(len(windows)) % 10 == 0
    return windows[~held], windows[held]
