"""From Triton source to kernels that can be launched."""

import dataclasses
import functools
import hashlib
import linecache
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from symopt.errors import DeviceError
from symopt.graph.operations import OPERATIONS


def import_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise DeviceError(
            f"torch's GPU tensors need Triton, which cannot be imported ({error}). It comes with "
            "torch's GPU builds for Linux; otherwise install symopt-cl[triton]."
        ) from None
    return triton


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET has kernels run in Python, on the CPU."""
    return bool(import_triton().knobs.runtime.interpret)


@functools.lru_cache(maxsize=64)
def load(source: str) -> ModuleType:
    """Triton reads a kernel's text back through `inspect`, which finds it in `linecache`."""
    name = f"symopt_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path, module = f"<{name}>", ModuleType(name)
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), vars(module))
    if is_interpreted():
        vars(module)["libdevice"] = _NumPyFunctions()
    return module


def prepare(kernel: Any, programs: int, *arguments: Any) -> Callable[[], Any]:
    """Compiles now, so that a step never fails between two launches. Returns the launch.

    The caller keeps the tensors among the arguments alive.
    """
    if is_interpreted():
        return np.errstate(all="ignore")(functools.partial(kernel[(programs,)], *arguments))
    try:
        options = build_options(kernel, import_triton().runtime.driver.active.get_current_target())
        launch = kernel.warmup(*arguments, grid=(programs,), **options)[programs, 1, 1]
    except Exception as error:  # from Triton, a vendor's assembler or the C compiler
        raise DeviceError(f"Triton could not build {kernel.__name__}: {error}") from error
    # The built kernel skips Triton's search of its cache, and addresses its checks of tensors.
    return functools.partial(
        launch, *(x if isinstance(x, int) else x.data_ptr() for x in arguments)
    )


def build_options(kernel: Any, gpu: Any) -> dict[str, Any]:
    """Without fusion, a product and a sum round as they do on every other back end."""
    return {"num_warps": max(kernel.threads // gpu.warp_size, 1), "enable_fp_fusion": False}


class _NumPyFunctions:
    """The interpreter cannot call the vendors' maths libraries, so NumPy's functions stand in."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = np.fmod if name == "fmod" else OPERATIONS[name].numpy
        language = import_triton().language

        def call(*blocks: Any) -> Any:
            widest = language.broadcast(*blocks)[0] if blocks[1:] else blocks[0]
            data = function(*(block.handle.data for block in blocks))
            return language.tensor(dataclasses.replace(widest.handle, data=data), widest.type)

        return call
