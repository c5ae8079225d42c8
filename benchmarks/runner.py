"""Running each row in a fresh process, with the same cores for every contender."""

import importlib.metadata
import multiprocessing
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.row import SYMOPT, Outcome, Setup
from benchmarks.timing import reason

T = TypeVar("T")

_PACKAGES = ("torch", "optax", "jax", "deepspeed", "fbgemm-gpu-cpu", "bitsandbytes", "torchao")
_GPT2 = "transformers.models.gpt2.modeling_gpt2"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "symopt-benchmarks")


_LIMITS = {
    "AVX2": {"CFLAGS": "-march=haswell", "ATEN_CPU_CAPABILITY": "avx2"},
    "small pages": {"NUMPY_MADVISE_HUGEPAGE": "0"},
}


def prepare(device: str, threads: int, limits: Iterable[str] = ()) -> None:
    """Sets what every later process inherits."""
    for limit in limits:
        os.environ |= _LIMITS[limit]
    if hasattr(os, "sched_setaffinity"):  # XLA has no other way to be told its cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ |= {"OMP_NUM_THREADS": str(threads), "SYMOPT_DEVICE": device}
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed runs ninja
    for name, value in {
        "TORCHINDUCTOR_CACHE_DIR": str(_CACHE / "inductor"),
        "JAX_COMPILATION_CACHE_DIR": str(_CACHE / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
        "DS_ACCELERATOR": "cpu",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }.items():
        os.environ.setdefault(name, value)


def preload(on_gpu: bool) -> None:
    """Imported once and then forked, which saves seconds a row."""
    # These may look for a GPU, and CUDA does not survive a fork.
    peers = [] if on_gpu else ["torch._dynamo", "optax", "deepspeed", _GPT2]
    multiprocessing.set_forkserver_preload(["benchmarks.suites", *peers])


def measure(suite: str, number: int, setup: Setup) -> Outcome:
    try:
        return in_fresh_process(_measure, suite, number, setup)
    except Exception as error:  # a row that crashes must not cost the rows after it
        return Outcome(missing={SYMOPT: reason(error)})


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def _measure(suite: str, number: int, setup: Setup) -> Outcome:
    from benchmarks.suites import SUITES

    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as nowhere:  # some peers chat, from C too
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    allow_threads(setup)
    return SUITES[suite].rows[number].measure(setup)


def allow_threads(setup: Setup) -> None:
    """A forked child keeps to one thread, in case its parent had started OpenMP. Ours has not."""
    from symopt.runtime.backends.host.device import HostDevice
    from symopt.runtime.devices import open_device

    if setup.device == "host":
        HostDevice(None).library.may_use_threads = True
        assert open_device("host", setup.threads, None).threads == setup.threads


def describe_machine(device: str, threads: int) -> dict[str, Any]:
    from symopt.runtime.devices import open_device

    opened = open_device(device, threads, None)
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    kind = "cpu" if opened.target.on_cpu else "gpu"
    return {"device": opened.name, "kind": kind, "threads": threads, "versions": versions}
