"""Builds exports, and calls their C library through ctypes."""

import ctypes
import json
import shutil
import subprocess
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_void_p

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np

import symopt as so

FLAGS = "CFLAGS=-Werror -Wshadow -Wstrict-prototypes"
STATUSES = ["ok", "bad name", "bad value", "no value", "system", "device"]


def make(folder, *arguments):
    return subprocess.run(
        ["make", "-s", "-C", folder, FLAGS, *arguments], capture_output=True, text=True
    )


def build(folder, objects=None):
    """`objects` is the build folder of another export, whose library files are the same."""
    if objects is not None:
        ignored = shutil.ignore_patterns("*program*", "*.a", "*.so", "example")
        shutil.copytree(objects, folder / "build", ignore=ignored, copy_function=shutil.copy)
    made = make(folder)
    assert (made.returncode, made.stderr) == (0, "")
    linked = sorted((folder / "build").glob("*.o"))
    libraries = ["-fopenmp" if (folder / "symopt_host.c").exists() else "-lOpenCL", "-lm"]
    subprocess.run(
        ["cc", "-shared", "-o", folder / "build/step.so", *linked, *libraries], check=True
    )
    return folder


class Feed(ctypes.Structure):
    _fields_ = (
        ("source", c_int),
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("buffer", c_void_p),
        ("offset", c_size_t),
        ("sparse", c_int),
        ("indices", c_void_p),
        ("rows", c_size_t),
    )


_SIGNATURES = {
    "create": (c_int, c_void_p, c_void_p, c_char_p, POINTER(c_void_p)),
    "destroy": (None, c_void_p),
    "error": (c_char_p, c_void_p),
    "set": (c_int, c_void_p, c_char_p, c_double),
    "get": (c_int, c_void_p, c_char_p, POINTER(c_double)),
    "read": (c_int, c_void_p, c_char_p, c_void_p, c_size_t),
    "read_floats": (c_int, c_void_p, c_char_p, c_void_p, c_size_t),
    "write": (c_int, c_void_p, c_char_p, c_void_p, c_size_t),
    "attach": (c_int, c_void_p, c_char_p, c_void_p, c_size_t),
    "set_batch_size": (c_int, c_void_p, c_size_t),
    "step": (c_int, c_void_p, POINTER(Feed), c_size_t),
    "read_output": (c_int, c_void_p, c_size_t, c_void_p, c_size_t),
    "from_host": (Feed, c_void_p, c_size_t),
    "from_buffer": (Feed, c_void_p, c_size_t, c_size_t),
    "sparse_rows": (Feed, c_void_p, c_size_t, Feed),
    "skip": (Feed,),
}


class Refusal(Exception):
    pass


class Native:
    """An exported step on a pyopencl queue, or a number of threads. The manifest gives shapes."""

    def __init__(self, folder, queue, initial="initial.bin"):
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.variables = {each["name"]: each for each in self.manifest["variables"]}
        self.library = ctypes.CDLL(str(folder / "build/step.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.library, f"symopt_{name}")
            function.restype, function.argtypes = result, arguments
        self.handle, self.batch = c_void_p(), 0
        program = byref(c_int.in_dll(self.library, "symopt_exported"))
        path = initial and bytes(folder / initial)
        queue = getattr(queue, "int_ptr", queue)
        self._check(self.library.symopt_create(program, queue, path, byref(self.handle)))

    def __del__(self):
        self.library.symopt_destroy(self.handle)

    def _check(self, status):
        if status:
            raise Refusal(f"{STATUSES[status]}: {self.library.symopt_error(self.handle).decode()}")

    def call(self, name, *arguments):
        encoded = [each.encode() if isinstance(each, str) else each for each in arguments]
        self._check(getattr(self.library, f"symopt_{name}")(self.handle, *encoded))

    def get(self, name):
        value = c_double()
        self.call("get", name, byref(value))
        return value.value

    def read(self, name):
        """As `Runtime.read` gives it."""
        variable = self.variables[name]
        if variable["dtype"] in ("8bit", "bfloat16", "float16") and variable["role"] != "weight":
            array = np.empty(variable["shape"], np.float32)
            self.call("read_floats", name, array.ctypes.data, array.size)
        else:
            array = np.empty(variable["shape"], variable["dtype"])
            self.call("read", name, array.ctypes.data, array.nbytes)
        return array

    def write(self, name, array):
        self.call("write", name, array.ctypes.data, array.nbytes)

    def state(self):
        return {name: self.read(name).tobytes() for name in self.variables}

    def feed(self, value):
        if isinstance(value, Feed):
            return value
        if value is None:
            return self.library.symopt_skip()
        if isinstance(value, so.SparseRows):
            indices = value.indices
            values = self.feed(value.values)
            return self.library.symopt_sparse_rows(indices.ctypes.data, indices.size, values)
        if isinstance(value, np.ndarray):
            return self.library.symopt_from_host(value.ctypes.data, value.nbytes)
        return self.library.symopt_from_buffer(value.base_data.int_ptr, value.offset, value.nbytes)

    def step(self, values, batch=None):
        if batch is not None:
            self.call("set_batch_size", batch)
            self.batch = batch
        self.call("step", (Feed * len(values))(*map(self.feed, values)), len(values))

    def output(self, position):
        output = self.manifest["outputs"][position]
        shape = [
            n if isinstance(n, int) else n["factor"] * self.batch ** n["batch_power"]
            for n in output["shape"]
        ]
        array = np.empty(shape, output["dtype"])
        self.call("read_output", position, array.ctypes.data, array.nbytes)
        return array
