"""Every row, with its targets."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.dense import dense_row
from benchmarks.peers import (
    BITSANDBYTES,
    COMPILED,
    DEEPSPEED,
    DEFAULT,
    FBGEMM,
    FOREACH,
    FUSED,
    OPTAX,
    is_fused,
)
from benchmarks.recipes import RULES
from benchmarks.row import LIMIT, Faster, Row
from benchmarks.sparse import TORCH_SPARSE, sparse_row

_TUNED = ("GPT-2", "ResNet-50")
_QUICK_PEERS = (FUSED, DEEPSPEED, OPTAX)


def _fused(ratio: float) -> Faster:
    return Faster(ratio, (FUSED,))


def _limit(share: float) -> Faster:
    return Faster(share, (LIMIT,))


def _core() -> Iterator[Row]:
    for shapes in _TUNED:
        for rule in ("AdamW", "momentum SGD"):
            yield dense_row(rule, shapes, (FUSED, DEEPSPEED), _fused(1.2), _limit(0.95))
        yield dense_row("clip + AdamW", shapes, (FUSED,), _fused(1.8))
    for shapes, ratio in (("192 LoRA tensors", 4), ("1,000 tensors", 8), ("14 elements", 1.5)):
        yield dense_row("AdamW", shapes, (FUSED, DEEPSPEED), _fused(ratio))


def _rules() -> Iterator[Row]:
    for shapes in _TUNED:
        for name, recipe in RULES.items():
            targets, peers = [_limit(0.9)], [FUSED]
            if not is_fused(recipe) and (recipe.torch or recipe.optax):
                targets.append(Faster(2, (DEFAULT, OPTAX)))
                peers = [DEFAULT, OPTAX]
                # torch.compile takes half a minute for each rule on each model.
                if recipe.torch and (shapes == "ResNet-50" or name == "RMSprop"):
                    targets += [Faster(1.15, (COMPILED,)), Faster(10, (COMPILED,), "first")]
                    peers.append(COMPILED)
            yield dense_row(name, shapes, tuple(peers), *targets)
        yield dense_row("clip + AdamW + EMA", shapes, (FUSED,), _fused(1.75), _limit(0.9))
        built_in = ("symopt built-in", "Lion", "execute")
        yield dense_row(
            "Lion as a Rule", shapes, (), Faster(1 / 1.05, built_in[:1]), beside=built_in
        )


def _sparse() -> Iterator[Row]:
    for rule, peer, ratio in (
        ("row-wise Adagrad", FBGEMM, 2),
        ("Adagrad", TORCH_SPARSE, 8),
        ("Adam", TORCH_SPARSE, 8),
    ):
        for width in (16, 64, 128):
            for spread in ("uniform", "Zipf"):
                yield sparse_row(rule, spread, Faster(ratio, (peer,)), width=width)
        yield sparse_row(rule, "uniform", Faster(1), count=256)
        yield sparse_row(rule, "uniform", Faster(1), count=1_000_000, width=16)
        yield sparse_row(rule, "uniform", Faster(1), count=4096, tables=26)
        yield sparse_row(rule, "half-equal", Faster(1))


def _narrow() -> Iterator[Row]:
    yield dense_row("offload step", "GPT-2", (FUSED,), _fused(2.3))
    yield dense_row(
        "8-bit AdamW", "GPT-2", (FUSED, BITSANDBYTES), _fused(1.7), Faster(20, (BITSANDBYTES,))
    )
    yield dense_row("bf16-state AdamW", "GPT-2", (FUSED,), _fused(1.4))
    yield dense_row("all-bf16 AdamW", "GPT-2", (FUSED,), _fused(1.2))


def _gpu() -> Iterator[Row]:
    peers = (FUSED, FOREACH)
    for shapes in (*_TUNED, "Llama 500M"):
        yield dense_row("AdamW", shapes, peers, _fused(1), _limit(0.9))
        yield dense_row("clip + AdamW", shapes, peers, _fused(2))
    for rule in ("momentum SGD", "RMSprop", "Lion", "LAMB", "clip + AdamW + EMA"):
        yield dense_row(rule, "GPT-2", peers, _limit(0.9))
    for rule in ("8-bit AdamW", "bf16-state AdamW", "all-bf16 AdamW", "offload step"):
        yield dense_row(rule, "GPT-2", peers, _fused(1))
    for shapes in ("192 LoRA tensors", "1,000 tensors", "MobileNetV2", "one huge, 3,000 tiny"):
        yield dense_row("AdamW", shapes, peers, _fused(2))
    yield dense_row("AdamW", "14 elements", peers, _fused(1))
    for rule in ("Adagrad", "Adam"):
        for spread in ("uniform", "Zipf"):
            yield sparse_row(rule, spread, Faster(1))


class Suite(NamedTuple):
    title: str
    rows: list[Row]


SUITES = {
    "core": Suite("AdamW, SGD and clipping", list(_core())),
    "rules": Suite("Every rule", list(_rules())),
    "sparse": Suite("Sparse rows", list(_sparse())),
    "narrow": Suite("Narrow storage", list(_narrow())),
    "gpu": Suite("On a GPU", list(_gpu())),
}
