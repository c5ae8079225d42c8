"""Fine-tune distilgpt2 with transformers' Trainer, resume it, and compare with torch's AdamW.

Needs `pip install transformers accelerate`. The text is Python's own reference manual.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import symopt.torch

MODEL = "distilbert/distilgpt2"
LENGTH = 64


def losses(optimizer_class, data, steps, folder, resume=None):
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_steps=steps // 2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=data,
        optimizer_cls_and_kwargs=(optimizer_class, {"lr": 1e-4}),
    )
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = max(parser.parse_args().steps, 2)

    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    data = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        theirs = losses(torch.optim.AdamW, data, steps, folder)
        ours = losses(symopt.torch.AdamW, data, steps, folder)
        resumed = losses(
            symopt.torch.AdamW, data, steps, folder, f"{folder}/checkpoint-{steps // 2}"
        )

    print(f"{'step':>4} {'torch':>9} {'symopt':>9} {'resumed':>9}")
    for step, row in enumerate(zip(theirs, ours, resumed, strict=True), 1):
        print(f"{step:4}", *(f"{loss:9.5f}" for loss in row))
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"Largest difference from torch: {gap:.1e}. Resumed exactly: {resumed == ours}.")
    if gap > 1e-3 or resumed != ours:
        raise SystemExit("The curves differ.")


if __name__ == "__main__":
    main()
