"""Fine-tune GPT-2 without writing out its gradients, and show torch's loss curve beside ours.

Needs `pip install transformers`, and matplotlib for --plot. The text is Python's reference manual.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import symopt.torch


def train(model, optimizer, batches):
    """An ordinary loop, the same for both. Returns the losses, and the time of an iteration."""
    torch.manual_seed(0)  # for dropout
    model.train()
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, statistics.median(seconds)


def with_torch(name, batches):
    model = AutoModelForCausalLM.from_pretrained(name)
    return train(model, torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), batches)


def with_symopt(name, batches):
    model = AutoModelForCausalLM.from_pretrained(name)
    symopt.torch.lazy_gradients(model)
    return train(model, symopt.torch.AdamW(model.parameters(), lr=5e-5), batches)


def plot(theirs, ours, path):
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    axes.plot(theirs, linewidth=4, alpha=0.4, label="torch's fused AdamW")
    axes.plot(ours, linewidth=1, color="black", label="symopt with lazy gradients")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=32, help="in each step")
    parser.add_argument("--plot", metavar="FILE", help="where to draw the curves")
    arguments = parser.parse_args()

    text = "\n".join(topics[name] for name in ("execmodel", "types", "specialnames"))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, arguments.tokens, arguments.tokens)
    batches = [rows[step % len(rows), None] for step in range(max(arguments.steps, 1))]
    theirs, their_time = with_torch(arguments.model, batches)
    ours, our_time = with_symopt(arguments.model, batches)

    print(f"{'step':>4} {'torch':>9} {'symopt':>9}")
    for step, (a, b) in enumerate(zip(theirs, ours, strict=True), 1):
        print(f"{step:4} {a:9.5f} {b:9.5f}")
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"Largest difference from torch: {gap:.1e}.")
    print(
        f"An iteration took {their_time * 1e3:.0f} ms with torch, and {our_time * 1e3:.0f} ms here."
    )
    if arguments.plot:
        plot(theirs, ours, arguments.plot)


if __name__ == "__main__":
    main()
