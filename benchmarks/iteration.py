"""Rows that time a whole iteration: forward, backward, clip, AdamW and `zero_grad`.

Each contender has a process of its own, since the allocator and the peak memory are a process's.
"""

import ctypes
import itertools
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

import symopt.torch
from benchmarks.models import Residual, llama
from benchmarks.peers import COMPILED, FUSED
from benchmarks.recipes import MAX_NORM
from benchmarks.row import SYMOPT, AtMost, Faster, Outcome, Row, Setup, Target
from benchmarks.runner import allow_threads
from benchmarks.timing import Step, race, reason, wait_for_idle_threads
from symopt.torch.lazy.gradient import LazyGradient

# All but FUSED, which is torch as people run it, have the tuned allocator.
TUNED, KEPT, HOOKS = "torch, tuned allocator", "torch, kept gradients", "torch, backward hooks"
PEAK, GRADIENTS = "bytes a parameter", "share"
_LENGTH = 128  # of a sequence
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's

Task = tuple[nn.Module, Callable[[nn.Module], Tensor]]  # with the loss on its next batch


def _mlp(tokens: int, is_small: bool) -> Task:
    """18 matrices, 57M parameters."""
    width, depth = (256, 1) if is_small else (1024, 9)
    blocks = (
        Residual(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))
        for _ in range(depth)
    )
    batches = itertools.cycle(torch.randn(5, 2, tokens, width).unbind())

    def loss(model: nn.Module) -> Tensor:
        inputs, targets = next(batches)
        return mse_loss(model(inputs), targets)

    return nn.Sequential(*blocks), loss


def _texts(tokens: int, vocabulary: int) -> Iterator[Tensor]:
    while True:
        yield torch.randint(vocabulary, (tokens,)).view(-1, min(tokens, _LENGTH))


def _distilgpt2(tokens: int, is_small: bool) -> Task:
    """transformers' model, with random weights: 82M parameters, and a tied embedding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 192, "vocab_size": 1000} if is_small else {"n_layer": 6}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    texts = _texts(tokens, config.vocab_size)
    return GPT2LMHeadModel(config), lambda model: model(text := next(texts), labels=text).loss


def _llama(tokens: int, is_small: bool) -> Task:
    """83M parameters."""
    width, depth, vocabulary = (256, 1, 1000) if is_small else (1024, 4, 16000)
    texts = _texts(tokens, vocabulary)

    def loss(model: nn.Module) -> Tensor:
        return cross_entropy(model(next(texts)).flatten(0, 1), next(texts).flatten())

    return llama(width, depth, vocabulary)[0], loss


TASKS = {"MLP": _mlp, "distilgpt2": _distilgpt2, "Llama": _llama}


@dataclass(frozen=True)
class Case:
    model: str
    tokens: int
    clips: bool = True
    state_dtype: str = "float32"  # these two are symopt's; torch keeps to float32
    weight_dtype: str = "float32"

    def __str__(self) -> str:
        notes = (
            not self.clips and "no clipping",
            self.weight_dtype != "float32" and f"{self.weight_dtype} weights",
            self.state_dtype == "8bit" and "8-bit state",
        )
        return ", ".join([self.model, f"{self.tokens:,} tokens", *filter(None, notes)])


def iteration(case: Case, contender: str, is_small: bool) -> tuple[nn.Module, Callable[[], float]]:
    """The model, and one iteration. That returns the bytes that gradients of matrices took."""
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, case.weight_dtype if contender == SYMOPT else "float32"))
    model, loss = TASKS[case.model](case.tokens, is_small)
    torch.set_default_dtype(torch.float32)
    params = list(model.parameters())
    run = torch.compile(model) if contender == COMPILED else model
    if contender == SYMOPT:
        symopt.torch.lazy_gradients(model)
        optimizer = symopt.torch.AdamW(params, 1e-4, state_dtype=case.state_dtype)
    else:
        optimizer = torch.optim.AdamW(params, 1e-4, fused=True)
    for param in params if contender == HOOKS else ():
        own = torch.optim.AdamW([param], 1e-4, fused=True)
        param.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())

    def step() -> float:
        loss(run).backward()
        if case.clips:
            nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        held = sum(_bytes(p.grad) for p in params if p.ndim == 2 and p.grad is not None)
        optimizer.zero_grad(set_to_none=contender != KEPT)
        return held

    return model, step


def _bytes(grad: Tensor) -> int:
    if isinstance(grad, LazyGradient) and (factors := grad.factors) is not None:
        return sum(each.nbytes for pair in (factors.product, factors.rows) for each in pair or ())
    return grad.nbytes


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(case: Case, contender: str, setup: Setup, pipe: Connection) -> None:
    try:
        allow_threads(setup)
        if contender not in (SYMOPT, FUSED):
            os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch then asks for huge pages
            ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        if contender != COMPILED:  # so that the libraries' own memory is not counted
            iteration(Case(**vars(case) | {"tokens": 8}), contender, is_small=True)[1]()
        before = _resident("VmRSS")
        model, step = iteration(case, contender, setup.quick)
        count = sum(p.numel() for p in model.parameters())
        dense = sum(4 * p.numel() for p in model.parameters() if p.ndim == 2)
        step()
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
        while pipe.recv():
            start = time.perf_counter()
            held = step()
            elapsed, peak = time.perf_counter() - start, _resident("VmHWM") - before
            wait_for_idle_threads()
            pipe.send({"step": elapsed, PEAK: peak / count, GRADIENTS: held / dense})
    except Exception as error:
        pipe.send(reason(error))


def _worker(case: Case, contender: str, setup: Setup, stack: ExitStack) -> Step:
    context = multiprocessing.get_context("fork")  # this process has run nothing of torch's
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(case, contender, setup, theirs), daemon=True)
    process.start()
    theirs.close()
    stack.callback(process.kill)

    def step() -> object:
        ours.send(True)
        if isinstance(answer := ours.recv(), str):
            raise RuntimeError(answer)
        return answer

    return step


def iteration_row(case: Case, *more_peers: str) -> Row:
    peers = (FUSED, TUNED, *([] if case.clips else [HOOKS]), *more_peers)

    def measure(setup: Setup) -> Outcome:
        with ExitStack() as stack:
            workers = {n: partial(_worker, case, n, setup, stack) for n in (SYMOPT, *peers)}
            return race(workers, setup)

    targets: list[Target] = [Faster(1, (FUSED,))]
    if case.weight_dtype != "float32":
        targets = [AtMost(4.5, PEAK)]
    elif case.tokens <= 32:
        targets = [Faster(2.3 if case.state_dtype == "8bit" else 2, (FUSED,)), Faster(1.5)]
    if case.tokens <= 128:
        targets.append(AtMost(0.1, GRADIENTS))
    return Row(str(case), measure, tuple(targets))


def usual_rows() -> Iterator[Row]:
    for model, counts in {
        "MLP": (8, 32, 128, 512),
        "distilgpt2": (32,),
        "Llama": (32, 128),
    }.items():
        for tokens in counts:
            yield iteration_row(Case(model, tokens))
    yield iteration_row(Case("MLP", 32, clips=False))
    for model in "MLP", "distilgpt2":
        yield iteration_row(Case(model, 32, state_dtype="8bit"))
    yield iteration_row(Case("MLP", 32, state_dtype="8bit", weight_dtype="bfloat16"))


def sweep_rows() -> Iterator[Row]:
    """With every peer. torch.compile needs a minute a row, and 4,096 tokens take as long."""
    for model in TASKS:
        for tokens in 8, 32, 128, 256, 1024, 4096:
            yield iteration_row(Case(model, tokens), *((KEPT, COMPILED) if tokens <= 32 else ()))
        yield iteration_row(Case(model, 32, clips=False))
        yield iteration_row(Case(model, 32, state_dtype="8bit"))
        yield iteration_row(Case(model, 32, state_dtype="8bit", weight_dtype="bfloat16"))
