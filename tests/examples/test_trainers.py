"""The examples for trainers, on tiny models. Each library is imported by one process."""

import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

# Runs an example, and checks that every step of symopt's found this many gradients as factors.
RUN = """
import runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from tests.lazy.models import is_factored

def run(script, *arguments, factored):
    def count(optimizer, *_):
        if type(optimizer).__module__.startswith("symopt"):
            params = [p for group in optimizer.param_groups for p in group["params"]]
            counts.add(sum(is_factored(p.grad) for p in params))

    counts, sys.argv = set(), [script, *arguments]
    with register_optimizer_step_post_hook(count):
        runpy.run_path(script, run_name="__main__")
    assert counts == {factored}, counts
"""

TRANSFORMERS = """
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, set_seed

_, examples, folder = sys.argv
alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
tokenizer = Tokenizer(models.BPE({letter: k for k, letter in enumerate(alphabet)}, []))
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
set_seed(0)
GPT2LMHeadModel(GPT2Config(vocab_size=1024, n_positions=64, n_embd=256, n_layer=1, n_head=2)
).save_pretrained(folder)
for example in "finetune_gpt2.py", "finetune_trainer.py":
    run(f"{examples}/{example}", "--model", folder, "--steps", "4", factored=4)
"""


def test_transformers(python, require, tmp_path):
    require(find_spec("transformers"), "transformers is not installed")
    output = python(RUN + TRANSFORMERS, EXAMPLES, tmp_path, HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)
    gaps = re.findall(r"Largest difference from torch: (\S+)\.", output)
    assert len(gaps) == 2 and max(map(float, gaps)) < 1e-5
    assert "Resumed exactly: True" in output


def test_lightning(python, require):
    require(find_spec("lightning"), "lightning is not installed")
    script = RUN + "run(sys.argv[1], factored=2)"
    output = python(script, EXAMPLES / "lightning_run.py", OMP_NUM_THREADS=1)
    theirs, ours, _ = map(float, re.findall(r"held-out loss (\S+),", output))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    example = [EXAMPLES / "fsdp_torchrun.py", "--steps=31", f"--checkpoint={tmp_path / 'saved'}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    child = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *example],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(EXAMPLES.parent)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert child.returncode == 0, child.stdout + child.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", child.stdout)]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
    assert (tmp_path / "saved" / ".metadata").exists()
