"""Rows that time symopt.torch on torch's GPU tensors, with the wait for the GPU included."""

from collections.abc import Iterator
from functools import partial

from benchmarks.dense import dense_row
from benchmarks.peers import BITSANDBYTES, COMPILED, FOREACH, FUSED, TORCHAO
from benchmarks.row import LIMIT, Faster, Row
from benchmarks.sparse import sparse_row

_row = partial(dense_row, front="symopt.torch")
_AT_THE_LIMIT = Faster(0.9, (LIMIT,))


def rows() -> Iterator[Row]:
    """torch.compile takes up to a minute for a row, so only two have it."""
    eager = (FUSED, FOREACH)
    for shapes in ("GPT-2", "ResNet-50"):
        yield _row("AdamW", shapes, eager, Faster(1, (FUSED,)), _AT_THE_LIMIT)
    yield _row("clip + AdamW", "GPT-2", eager, Faster(2, (FUSED,)), _AT_THE_LIMIT)
    yield _row("clip + AdamW", "Llama 26M", (*eager, COMPILED), Faster(2, (FUSED,)))
    yield _row("8-bit AdamW", "GPT-2", (FUSED, BITSANDBYTES, TORCHAO), Faster(2, (FUSED,)))
    yield _row("all-bf16 AdamW", "GPT-2", eager, Faster(1, (FUSED,)))
    for shapes in ("192 LoRA tensors", "1,000 tensors"):
        yield _row("AdamW", shapes, eager, Faster(2, (FUSED,)))
    for rule in ("RMSprop", "NAdam", "Adadelta"):
        yield _row(rule, "GPT-2", (FOREACH,), Faster(3, (FOREACH,)), _AT_THE_LIMIT)
    yield _row("RAdam", "Llama 26M", (FOREACH, COMPILED), Faster(3, (FOREACH,)))
    for rule in ("Lion", "LAMB"):
        yield _row(rule, "GPT-2", (), _AT_THE_LIMIT)
    for spread in ("uniform", "Zipf"):
        yield sparse_row("Adam", spread, Faster(1))
