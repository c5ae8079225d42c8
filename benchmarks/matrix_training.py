"""Loss against wall time for AdamW, Muon and SOAP on a small language model, as a plot.

The model is a transformer that predicts the bytes of Python's language reference. Each rule tries
the same number of rates, three times apart, for the same number of steps, and keeps its best.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import symopt as so
import symopt.torch
from benchmarks.pages import DOCS, ROOT
from benchmarks.quality_tasks import byte_windows

_WIDTH, _LAYERS, _CONTEXT, _BATCH = 128, 2, 64, 16
_RATES = (1e-3, 3e-3, 1e-2, 3e-2)
_POINTS = 10

# The rule of the blocks' matrices. All other weights take AdamW at the same rate.
RULES: dict[str, Callable[[float], so.Optimizer]] = {
    "AdamW": lambda lr: so.AdamW(lr, betas=(0.9, 0.95), weight_decay=0.01),
    "Muon": lambda lr: so.Muon(lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
    "SOAP": lambda lr: so.SOAP(lr, weight_decay=0.01),
}
Curve = list[tuple[float, float]]  # seconds of training, and the held-out loss


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, 4, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def train(rule: str, lr: float, steps: int) -> Curve:
    """The first two steps, which build the kernels, and the evaluations are not timed."""
    torch.manual_seed(0)
    model, (training, held_out) = LanguageModel(), byte_windows(_CONTEXT + 1)
    matrices = {param for param in model.blocks.parameters() if param.ndim == 2}
    groups = [
        {"params": [p for p in model.parameters() if p in matrices], "optimizer": RULES[rule](lr)},
        {"params": [p for p in model.parameters() if p not in matrices]},
    ]
    recipe = so.chain(so.ClipByGlobalNorm(1.0), RULES["AdamW"](lr))
    optimizer = symopt.torch.Optimizer(groups, recipe)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), 1, 2 * (1 - step / steps))
    )
    curve, elapsed = [], 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (_BATCH,))]).backward()
        optimizer.step()
        scheduler.step()
        elapsed += (time.perf_counter() - start) * (step > 2)
        if step % max(steps // _POINTS, 1) == 0:
            with torch.no_grad():
                curve.append((elapsed, float(model(held_out[:: len(held_out) // 96]))))
    return curve


def draw(curves: dict[str, dict[float, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for rule, by_rate in curves.items():
        rate = min(by_rate, key=lambda rate: by_rate[rate][-1][1])
        axes.plot(*zip(*by_rate[rate], strict=True), marker=".", label=f"{rule}, lr={rate:g}")
    axes.set(xlabel="Seconds of training", ylabel="Held-out loss (nats a byte)")
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.matrix_training", description=__doc__
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default the docs and results")
    options = parser.parse_args()
    curves: dict[str, dict[float, Curve]] = {rule: {} for rule in RULES}
    for rate in _RATES:
        for rule in RULES:
            curves[rule][rate] = train(rule, rate, options.steps)
            seconds, loss = curves[rule][rate][-1]
            print(f"{rule}, lr={rate:g}: loss {loss:.3f} after {seconds:.1f} s", flush=True)
    results = options.out or ROOT / "benchmarks" / "results"
    (results / "matrix-training.json").write_text(json.dumps(curves) + "\n")
    draw(curves, (options.out or DOCS) / "matrix-rules.svg")


if __name__ == "__main__":
    main()
