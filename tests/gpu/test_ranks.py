"""Reductions over ranks, on values that stay on the device."""

import os
import subprocess
import sys

import pytest
import torch

import symopt as so
import symopt.torch
from symopt.torch.distributed import AllGather
from tests.closeness import assert_same_change
from tests.gpu.streams import never_waiting
from tests.gpu.twins import Twins


def test_a_norm_spans_ranks_without_a_wait(place, monkeypatch):
    monkeypatch.setattr(AllGather, "on_device", lambda _, own: torch.stack([own, 3 * own]))
    twins, rule = Twins(place, [(5,)]), so.chain(so.ClipByGlobalNorm(0.1), so.SGD(1.0))
    optimizer = symopt.torch.Optimizer(twins.ours, rule, partitioned=True, **twins.keywords)
    twins.train(optimizer, steps=1)
    with never_waiting(place):
        optimizer.step()
    grad = twins.theirs[0].grad
    assert_same_change(optimizer.report["grad_norm"], 2 * grad.norm(), tolerance=1e-6)
    twins.theirs[0].data -= 2 * 0.1 * grad / (2 * grad.norm())
    twins.assert_agree()


def test_fsdp_and_ddp_on_two_ranks(place, thorough, tmp_path, pytestconfig):
    thorough()
    if place.type != "cpu" and torch.accelerator.device_count() < 2:
        pytest.skip("needs two GPUs")
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    command, meeting = [sys.executable, "-m", "tests.gpu.ranks"], (tmp_path / "meeting").as_uri()
    options = {"cwd": pytestconfig.rootpath, "env": os.environ | loopback}
    ranks = [subprocess.Popen([*command, rank, meeting, place.type], **options) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
