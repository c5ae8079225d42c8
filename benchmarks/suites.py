"""Every row, with its targets."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import adaptive, costs, iteration, matrix_rules, torch_gpu
from benchmarks.dense import dense_row
from benchmarks.loops import loop_row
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
from benchmarks.row import LIMIT, AtMost, Faster, Row
from benchmarks.sparse import TORCH_SPARSE, sparse_row
from benchmarks.training import training_row
from benchmarks.workers import averaging_row, sharded_row

_TUNED = ("GPT-2", "ResNet-50")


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
    for shapes in ("ResNet-50", "GPT-2"):
        for name, recipe in RULES.items():
            targets, peers = [_limit(0.9)], [FUSED]
            if not is_fused(recipe) and (recipe.torch or recipe.optax):
                targets.append(Faster(2, (DEFAULT, OPTAX)))
                peers = [DEFAULT, OPTAX]
                # torch.compile takes half a minute for each rule on each model.
                if recipe.torch and shapes == "ResNet-50":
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


def _fronts() -> Iterator[Row]:
    peers = (FUSED, DEEPSPEED)
    never_slower = Faster(1, (FUSED,), "iteration")
    for model in ("ViT-S", "Llama 26M"):
        by_default = Faster(5, (DEFAULT,))
        yield loop_row("AdamW", model, (*peers, DEFAULT), _fused(1.15), by_default, never_slower)
        yield loop_row("clip + AdamW", model, peers, _fused(1.75), never_slower)
    yield loop_row("AdamW", "192 LoRA tensors", peers, _fused(2), never_slower)
    yield dense_row("AdamW", "192 LoRA tensors", peers, _fused(3), front="symopt.torch")
    for groups in (1, 500):
        yield loop_row("AdamW", "1,000 tensors", peers, _fused(6), never_slower, groups=groups)
    for model in ("14 elements", "MLP 235k", "MobileNetV2"):
        yield loop_row("AdamW", model, peers, never_slower)
    for shapes in ("ResNet-50", "192 LoRA tensors", "1,000 tensors", "14 elements"):
        yield _beside_execute("AdamW", shapes, "bind", 1 / 1.1)


def _beside_execute(rule: str, shapes: str, front: str, ratio: float) -> Row:
    beside = ("symopt execute", rule, "execute")
    return dense_row(rule, shapes, (), Faster(ratio, beside[:1]), front=front, beside=beside)


def _minimize() -> Iterator[Row]:
    yield training_row((13, 1), 20, _fused(3))
    yield training_row((64, 128, 10), 32, _fused(2))
    yield training_row((784, 256, 128, 10), 128, _fused(1))


def _export() -> Iterator[Row]:
    for shapes in ("ResNet-50", "192 LoRA tensors", "14 elements"):
        yield _beside_execute("AdamW", shapes, "exported C", 1)
    for rule in ("clip + AdamW", "8-bit AdamW"):
        yield _beside_execute(rule, "ResNet-50", "exported C", 1)
    yield Row("export clip + AdamW, MobileNetV2", costs.export_time)


def _workers() -> Iterator[Row]:
    yield sharded_row("Llama 26M", _fused(1.7))
    for shapes in _TUNED:
        yield averaging_row(shapes, _fused(1.5))


def _costs() -> Iterator[Row]:
    no_slower = Faster(1 / 1.1, (costs.EARLY,))
    yield Row("AdamW after 2,000 zero gradients", costs.after_zero_gradients, (no_slower,))
    yield from costs.start_rows()
    yield Row("extra memory, 120M parameters", costs.memory_overhead, (AtMost(0.02, "share"),))
    small = AtMost(2.2, "bytes a parameter")
    yield Row("8-bit state, GPT-2", partial(costs.state_size, "8-bit AdamW"), (small,))
    for action in ("save", "load"):
        yield Row(f"{action} a checkpoint, ResNet-50", partial(costs.checkpoint, action))


def _matrix() -> Iterator[Row]:
    ahead = Faster(1)
    fused, unfused = (FUSED, DEEPSPEED, OPTAX), (FOREACH, DEFAULT, COMPILED, DEEPSPEED, OPTAX)
    for name, recipe in RULES.items():
        targets = [ahead] if recipe.torch or recipe.optax else []
        yield dense_row(name, "Llama 26M", fused if is_fused(recipe) else unfused, *targets)
    for name in ("clip + AdamW", "clip + AdamW + EMA"):
        yield dense_row(name, "Llama 26M", (*fused, COMPILED), ahead)
    for name in ("8-bit AdamW", "bf16-state AdamW", "all-bf16 AdamW", "offload step"):
        yield dense_row(name, "ViT-S", (FUSED, DEEPSPEED, BITSANDBYTES), ahead)
    for shapes in ("14 elements", "MLP 235k", "MobileNetV2", "ViT-S", "prime sizes"):
        yield dense_row("AdamW", shapes, fused, ahead)
    yield dense_row("AdamW", "Llama 500M", (FUSED,), ahead)  # memory allows no second peer
    for name in ("AdamW", "clip + AdamW"):  # XLA takes minutes to compile thousands of tensors
        yield dense_row(name, "one huge, 3,000 tiny", (FUSED, DEEPSPEED), ahead)
    yield dense_row("clip + AdamW", "prime sizes", fused, ahead, front="bind")
    yield dense_row("momentum SGD", "MobileNetV2", fused, ahead, front="bind")
    for name, shapes in (("AdamW", "prime sizes"), ("clip + AdamW", "MobileNetV2")):
        yield dense_row(name, shapes, fused, ahead, front="exported C")
    for layout in ("transposed", "misaligned"):
        for front in ("bind", "symopt.torch"):
            yield dense_row("AdamW", "ViT-S", (FUSED, DEEPSPEED), ahead, front=front, layout=layout)
    for name, model in (
        ("Adam", "14 elements"),
        ("momentum SGD", "MLP 235k"),
        ("Adam", "ViT-S"),
        ("clip + AdamW + EMA", "ViT-S"),
    ):
        yield loop_row(name, model, (FUSED, DEEPSPEED), ahead)
    yield loop_row("RMSprop", "MobileNetV2", (FOREACH, DEFAULT), ahead)
    for name in ("row-wise Adagrad", "Adagrad", "Adam"):
        yield sparse_row(name, "Zipf", ahead, width=100, count=30_011)
        yield sparse_row(name, "uniform", ahead, width=24, count=2039, tables=7)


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
    is_long: bool = False  # it runs only when it is named


SUITES = {
    "matrix": Suite("The matrix, on other shapes", list(_matrix())),
    "core": Suite("AdamW, SGD and clipping", list(_core())),
    "sparse": Suite("Sparse rows", list(_sparse())),
    "narrow": Suite("Narrow storage", list(_narrow())),
    "fronts": Suite("PyTorch and NumPy", list(_fronts())),
    "minimize": Suite("Whole training steps", list(_minimize())),
    "export": Suite("Exported C", list(_export())),
    "workers": Suite("Several workers", list(_workers())),
    "costs": Suite("Starting, memory and checkpoints", list(_costs())),
    "rules": Suite("Every rule", list(_rules())),
    "adaptive": Suite("Adafactor and Prodigy", list(adaptive.rows())),
    "muon": Suite(
        "Muon, and the start and scratch of matrix rules", list(matrix_rules.muon_rows())
    ),
    "soap": Suite("SOAP", list(matrix_rules.factor_rows("SOAP")), True),
    "shampoo": Suite("Shampoo", list(matrix_rules.factor_rows("Shampoo")), True),
    "iteration": Suite("The whole iteration", list(iteration.usual_rows())),
    "iteration-sweep": Suite("Iterations of every size", list(iteration.sweep_rows()), True),
    "triton": Suite("torch's tensors on a GPU", list(torch_gpu.rows())),
    "gpu": Suite("On a GPU", list(_gpu())),
}
