"""Fine-tune distilgpt2 with transformers' Trainer, resume it, and compare with torch's AdamW.

Needs `pip install transformers accelerate`. The text is Python's own reference manual.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import symopt as so
import symopt.torch

LENGTH = 64


def losses(name, data, steps, folder, with_symopt, resume=None):
    model = AutoModelForCausalLM.from_pretrained(name)
    optimizer = torch.optim.AdamW, {"lr": 1e-4}
    if with_symopt:
        symopt.torch.lazy_gradients(model)
        rule = so.chain(so.SkipNonFinite(), so.AdamW(lr=1e-4))
        optimizer = symopt.torch.Optimizer, {"rule": rule}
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
    trainer = Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    arguments = parser.parse_args()
    name, steps = arguments.model, max(arguments.steps, 2)

    tokens = AutoTokenizer.from_pretrained(name)(topics["execmodel"], verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    data = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        theirs = losses(name, data, steps, folder, with_symopt=False)
        ours = losses(name, data, steps, folder, with_symopt=True)
        halfway = f"{folder}/checkpoint-{steps // 2}"
        resumed = losses(name, data, steps, folder, with_symopt=True, resume=halfway)

    print(f"{'step':>4} {'torch':>9} {'symopt':>9} {'resumed':>9}")
    for step, row in enumerate(zip(theirs, ours, resumed, strict=True), 1):
        print(f"{step:4}", *(f"{loss:9.5f}" for loss in row))
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"Largest difference from torch: {gap:.1e}. Resumed exactly: {resumed == ours}.")
    if gap > 1e-3 or resumed != ours:
        raise SystemExit("The curves differ.")


if __name__ == "__main__":
    main()
