"""Exports as plain C: each compiler and processor, and the library on the caller's arrays."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import symopt as so
from tests.codegen.examples import optimized
from tests.export.native import FLAGS, Native, Refusal, make
from tests.export.steps import every_kind

ON_X86 = platform.machine() == "x86_64"
UNDER_QEMU = ["CC=aarch64-linux-gnu-gcc", "RUN=qemu-aarch64 -L /usr/aarch64-linux-gnu"]
# The -march of each, and its other arguments to make.
BUILDS = {
    "gcc-aarch64": ("armv8-a", UNDER_QEMU if ON_X86 else ["CC=gcc"]),
    "clang": ("x86-64" if ON_X86 else "armv8-a", ["CC=clang", "OPENMP="]),
}
if ON_X86:
    BUILDS |= {
        "gcc": ("x86-64", ["CC=gcc", "OPENMP="]),
        "gcc-avx2": ("x86-64-v3", ["CC=gcc"]),
        "clang-avx2": ("x86-64-v3", ["CC=clang"]),
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return so.lower(*every_kind(), target="host").export(tmp_path_factory.mktemp("host"))


@pytest.mark.parametrize("name", BUILDS)
def test_make_check_passes_without_a_warning(exported, require, tmp_path, name):
    processor, arguments = BUILDS[name]
    for tool in filter(None, (each.partition("=")[2] for each in arguments)):
        require(shutil.which(tool.split()[0]), f"{tool.split()[0]} is not installed")
    if "avx2" in name and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no AVX2")
    folder = shutil.copytree(exported, tmp_path / "step")
    # Optimizing the kernels alone saves time.
    flags = f"{FLAGS} -O2 -march={processor}"
    kernels = make(folder, "build/symopt_program.o", flags, *arguments)
    checked = make(folder, "check", *arguments)
    assert kernels.stderr + checked.stderr == ""
    assert (checked.returncode, checked.stdout[:23]) == (0, "ok: 3 steps on the host")


def test_steps_on_the_callers_arrays_give_the_bits_of_execute(built):
    graph, updates, _ = optimized(opt := so.AdamW(0.01), [(150_001,), (3, 5), ()])
    step = so.Runtime(graph, "host").compile(updates)
    folder, rng = built(step.program), np.random.default_rng(0)
    native, mine = Native(folder, 2), np.empty(16, np.float32)
    mine[0], mine[1:] = 7, native.read("variable_1").ravel()
    native.call("attach", "variable_1", mine.ctypes.data, 4)
    for number in range(4):
        values = [np.asarray(rng.standard_normal(n.shape, np.float32)) for n in step.step.inputs]
        fed = list(values)
        if number == 1:
            values[0] = fed[0] = None
            fed[1] = native.library.symopt_from_buffer(values[1].ctypes.data - 8, 8, 60)
        if number == 2:
            opt.lr = 0.5
            native.call("set", "lr", 0.5)
            fed[1] = np.frombuffer(b"." + values[1].tobytes(), np.float32, offset=1)
        native.step(fed)
        step.run(values)
    for arguments, message in [((None, 0), "is NULL"), ((mine.ctypes.data, 2), "no multiple")]:
        with pytest.raises(Refusal, match=message):
            native.call("attach", "variable_1", *arguments)
    with pytest.raises(Refusal, match="'input_1' shares memory with 'variable_1'"):
        native.step([values[0], mine[:15], values[2]])
    with pytest.raises(Refusal, match="number of threads is -1"):
        Native(folder, -1)
    for name in native.variables:
        np.testing.assert_array_equal(native.read(name), step.runtime.read(name), name, strict=True)
    np.testing.assert_array_equal(mine, np.append(7, step.runtime.read("variable_1")))


def test_two_exports_link_into_one_program_with_no_opencl(built, tmp_path):
    first, second = (built(so.lower(*optimized(so.SGD(r), [(1,)]), target="host")) for r in (1, 4))
    (tmp_path / "main.c").write_text("""
#include <stdio.h>
#include "symopt.h"
extern const symopt_program other;
int main(void) {
  for (int k = 0; k < 2; ++k) {
    symopt *step;
    float weight = 10, grad = 2;
    const symopt_feed feed = symopt_from_host(&grad, sizeof grad);
    if (symopt_create(k ? &other : &symopt_exported, 0, NULL, &step) ||
        symopt_attach(step, "variable_0", &weight, 0) || symopt_step(step, &feed, 1))
      puts(symopt_error(step));
    printf("%g\\n", weight);
    symopt_destroy(step);
  }
}
""")
    for command in (
        ["cc", "-c", "-DSYMOPT_PROGRAM=other", second / "symopt_program.c", "-o", "other.o"],
        ["cc", f"-I{first}", "main.c", "other.o", first / "build/libsymopt.a", "-fopenmp", "-lm"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "8\n2\n"
