"""A step through the exported C library, loaded into this process to take turns with the rest."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import symopt as so
from benchmarks.fronts import update_graph
from benchmarks.recipes import Recipe
from benchmarks.tensors import Tensors
from benchmarks.timing import Step
from symopt.runtime.devices import open_device

# So that Python need not know the layout of a feed.
_FEEDS = """
#include <stdlib.h>
#include "symopt.h"
symopt_feed *host_feeds(void **data, const size_t *bytes, size_t count) {
  symopt_feed *feeds = malloc(count * sizeof *feeds);
  for (size_t k = 0; k < count; ++k) feeds[k] = symopt_from_host(data[k], bytes[k]);
  return feeds;
}
"""


def exported_step(recipe: Recipe, tensors: Tensors) -> Step:
    device = open_device(tensors.setup.device, tensors.setup.threads, None)
    graph, weights, updates = update_graph(recipe, tensors)
    library = _built(so.lower(graph, updates, target=device.target))
    handle, pointer, size = ctypes.c_void_p(), ctypes.c_void_p, ctypes.c_size_t

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"On {device.name}: {library.symopt_error(handle).decode()}")

    program = ctypes.byref(ctypes.c_char.in_dll(library, "symopt_exported"))
    queue = device.threads if device.queue is None else pointer(device.queue.int_ptr)
    check(library.symopt_create(program, queue, None, ctypes.byref(handle)))
    for weight, value in zip(weights, tensors.weights(), strict=True):
        data = pointer(value.ctypes.data)
        check(library.symopt_write(handle, weight.name.encode(), data, size(value.nbytes)))
    count = len(tensors.grads)
    addresses = (pointer * count)(*(grad.ctypes.data for grad in tensors.grads))
    sizes = (size * count)(*(grad.nbytes for grad in tensors.grads))
    arguments = handle, pointer(library.host_feeds(addresses, sizes, size(count))), size(count)
    return lambda: check(library.symopt_step(*arguments))


def _built(program: so.Program) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as temporary:
        folder = program.export(Path(temporary, "step"), check_steps=0)
        (folder / "symopt_host_feeds.c").write_text(_FEEDS)
        is_plain = program.target.kind == "host"
        flags = f"CFLAGS=-O2 {os.environ.get('CFLAGS', '-march=native')}"
        subprocess.run(["make", "-s", flags, "build/libsymopt.a"], cwd=folder, check=True)
        command = ["cc", "-shared", "-o", "step.so", *map(str, sorted(folder.glob("build/*.o")))]
        libraries = ["-fopenmp" if is_plain else "-lOpenCL", "-lm"]
        subprocess.run([*command, *libraries], cwd=folder, check=True)
        library = ctypes.CDLL(str(folder / "step.so"))
    library.symopt_error.restype = ctypes.c_char_p
    library.host_feeds.restype = ctypes.c_void_p
    return library
