"""`make check`: the exported example against the evaluator's values."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import symopt as so
from tests.codegen.examples import EXAMPLES, optimized
from tests.export.native import make

# PoCL's wheel is known only to pyopencl's own loader, and on some processors works only once
# symopt has started it. So the example's main() runs in a process that has done that.
ON_THE_DEFAULT_DRIVER = """
import ctypes, os, pathlib, sys
import pyopencl
from symopt.runtime.devices import open_device
os.environ["SYMOPT_DEVICE"] = open_device("cpu", None, None).queue.device.name
if "OCL_ICD_VENDORS" not in os.environ and not any(pathlib.Path("/etc/OpenCL/vendors").glob("*")):
    os.environ["OCL_ICD_VENDORS"] = str(pathlib.Path(pyopencl.__file__).parent / ".libs")
sys.exit(ctypes.CDLL("build/step.so").main())
"""


@pytest.fixture
def under_oclgrind(require):
    require(shutil.which("oclgrind"), "Oclgrind is not installed")

    def check(folder):
        tool = "oclgrind --data-races --uniform-writes --log oclgrind.log"
        return make(folder, "check", f"RUN=env SYMOPT_DEVICE= {tool}")

    return check


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_kind_of_step_passes_under_oclgrind(built, under_oclgrind, name):
    folder = built(so.lower(*EXAMPLES[name](), target=so.Target("gpu", group_size=16)))
    checked = under_oclgrind(folder)
    assert checked.stdout.startswith("ok: 3 steps on Oclgrind"), checked
    assert (checked.returncode, (folder / "oclgrind.log").read_text()) == (0, "")


@pytest.mark.parametrize("name", ["adamw", "clipped_momentum", "row_wise_sparse", "narrow"])
def test_the_cpu_schedule_passes_on_a_real_driver(built, pytestconfig, monkeypatch, name):
    folder = built(so.lower(*EXAMPLES[name](), target=so.Target("cpu", "host")))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    checked = subprocess.run(
        [sys.executable, "-c", ON_THE_DEFAULT_DRIVER], cwd=folder, capture_output=True, text=True
    )
    assert (checked.returncode, checked.stdout[:11]) == (0, "ok: 3 steps"), checked


def test_a_rate_that_is_off_by_one_percent_fails(built, under_oclgrind):
    def program(lr):
        return so.lower(*optimized(so.Adam(lr), [(40,)]), target=so.Target("gpu", group_size=16))

    right, wrong = built(program(1e-3)), built(program(1.01e-3))
    shutil.copy(right / "check.bin", wrong)
    checked = under_oclgrind(wrong)
    assert checked.returncode != 0
    assert checked.stdout.startswith("variable_0[")
    assert "FAILED" in checked.stdout


def test_a_gradient_that_is_all_rounding_error_passes_and_hides_no_fault(built, under_oclgrind):
    def program(lr):
        graph, rng = so.Graph(), np.random.default_rng(0)
        w, shift = (graph.variable(rng.standard_normal(s, np.float32)) for s in [(4, 7), (1,)])
        loss = so.cross_entropy(graph.input((None, 4)) @ w + shift, graph.input((None,), "int64"))
        updates = so.SGD(lr, momentum=0.9).minimize(loss)
        return so.lower(graph, updates, target=so.Target("gpu", group_size=16))

    right, wrong = built(program(0.1)), built(program(0.101))
    assert under_oclgrind(right).returncode == 0
    shutil.copy(right / "check.bin", wrong)
    assert "FAILED" in under_oclgrind(wrong).stdout


def test_an_export_with_nothing_recorded_does_not_pass(built):
    checked = make(built(so.lower(*EXAMPLES["adamw"]()), check_steps=0), "check")
    assert checked.returncode != 0
    assert "no check steps" in checked.stderr


def test_two_exports_link_into_one_cpp_program(built, require, under_oclgrind, tmp_path):
    require(shutil.which("c++"), "there is no C++ compiler")
    target = so.Target("gpu", group_size=16)
    first, second = (built(so.lower(*optimized(so.SGD(r), [(1,)]), target=target)) for r in (1, 4))
    (tmp_path / "main.cpp").write_text("""
#include <cstdio>
#include "symopt.h"
extern "C" const symopt_program other;
int main() {
  cl_platform_id platform;
  cl_device_id device;
  clGetPlatformIDs(1, &platform, nullptr);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr);
  cl_context context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, nullptr);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, nullptr);
  const symopt_program *programs[] = {&symopt_exported, &other};
  for (const symopt_program *program : programs) {
    symopt *step;
    float weight = 10, grad = 2;
    const symopt_feed feed = symopt_from_host(&grad, sizeof grad);
    if (symopt_create(program, queue, nullptr, &step) ||
        symopt_write(step, "variable_0", &weight, sizeof weight) || symopt_step(step, &feed, 1) ||
        symopt_read(step, "variable_0", &weight, sizeof weight))
      std::puts(symopt_error(step));
    std::printf("%g\\n", weight);
    symopt_destroy(step);
  }
}
""")
    library = [f"-I{first}", first / "build/libsymopt.a", "-lOpenCL"]
    for command in (
        ["cc", "-c", "-DSYMOPT_PROGRAM=other", second / "symopt_program.c", "-o", "other.o"],
        ["c++", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.cpp", "other.o", *library],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(["oclgrind", tmp_path / "a.out"], text=True) == "8\n2\n"
