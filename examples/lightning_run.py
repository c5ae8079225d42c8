"""Train on scikit-learn's digits with Lightning, stop, resume, and compare with torch's AdamW.

Needs `pip install lightning scikit-learn`.
"""

import argparse
import tempfile

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn

import symopt.torch

EPOCHS, BATCH = 6, 100


class Digits(lightning.LightningModule):
    def __init__(self, optimizer_class):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer_class = optimizer_class
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        if optimizer_class is symopt.torch.AdamW:
            # Layers as small as these would be left alone without `max_tokens`.
            symopt.torch.lazy_gradients(self, max_tokens=BATCH)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self):
        optimizer = self.optimizer_class(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=EPOCHS * 15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="32-true", help="or bf16-mixed, or bf16-true")
    precision = parser.parse_args().precision

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    batches = torch.utils.data.DataLoader(list(zip(images, labels, strict=True))[:1500], BATCH)

    def fit(optimizer_class, epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision=precision,
            max_epochs=epochs,
            gradient_clip_val=1.0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Digits(optimizer_class), batches, ckpt_path=checkpoint)
        return trainer

    with tempfile.TemporaryDirectory() as folder:
        fit(symopt.torch.AdamW, EPOCHS // 2).save_checkpoint(f"{folder}/half.ckpt")
        runs = {
            "torch": fit(torch.optim.AdamW, EPOCHS),
            "symopt": fit(symopt.torch.AdamW, EPOCHS),
            "resumed": fit(symopt.torch.AdamW, EPOCHS, f"{folder}/half.ckpt"),
        }
    logits = {name: run.model.float().layers(images[1500:]) for name, run in runs.items()}
    for name, values in logits.items():
        loss = nn.functional.cross_entropy(values, labels[1500:]).item()
        accuracy = (values.argmax(1) == labels[1500:]).float().mean().item()
        print(f"{name:8} held-out loss {loss:.5f}, accuracy {accuracy:.1%}")
    if not torch.equal(logits["symopt"], logits["resumed"]):
        raise SystemExit("The resumed run differs.")


if __name__ == "__main__":
    main()
