"""`make check`: the exported example against the evaluator's values."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyopencl
import pytest

import symopt as so
from tests.codegen.examples import EXAMPLES, optimized
from tests.export.native import make
from tests.export.steps import every_kind

# Calls that say what they were asked, on a device that claims to be a GPU with room for anything.
AS_A_LARGE_GPU = r"""
#include <stdio.h>
#include "symopt.h"
#define WRAP(result, name, ...) result __real_##name(__VA_ARGS__); result __wrap_##name(__VA_ARGS__)
WRAP(cl_int, clGetDeviceInfo, cl_device_id id, cl_uint what, size_t n, void *to, size_t *size) {
  if (what == CL_DEVICE_TYPE) return *(cl_device_type *)to = CL_DEVICE_TYPE_GPU, CL_SUCCESS;
  if (what != CL_DEVICE_SINGLE_FP_CONFIG) return __real_clGetDeviceInfo(id, what, n, to, size);
  return *(cl_device_fp_config *)to = CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_SUCCESS;
}
WRAP(cl_int, clBuildProgram, cl_program p, cl_uint n, void *ids, char *options, void *f, void *x) {
  puts(options);
  return __real_clBuildProgram(p, n, ids, options, f, x);
}
WRAP(cl_mem, clCreateBuffer, cl_context context, cl_mem_flags flags, size_t n, void *p, int *code) {
  return __real_clCreateBuffer(context, flags, 64, p, code);
}
WRAP(cl_int, clEnqueueFillBuffer, void *q, void *b, char *with, size_t n, size_t at, size_t bytes) {
  printf("%d %zu %zu\n", with[n - 1] != 0, at, bytes);
  return CL_SUCCESS;
}
int main(void) {
  cl_platform_id platform;
  cl_device_id device;
  symopt *step;
  const symopt_feed unmade = {0}; /* is refused once the variables have their memory */
  clGetPlatformIDs(1, &platform, NULL);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  return symopt_create(&symopt_exported, queue, NULL, &step) ||
         symopt_step(step, &unmade, 1) != SYMOPT_BAD_VALUE;
}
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


@pytest.mark.parametrize("example", [every_kind, EXAMPLES["clipped_momentum"]])
def test_the_cpu_schedule_passes_on_a_real_driver(built, monkeypatch, example):
    for wheel in Path(pyopencl.__file__).parent.glob(".libs/libpocl*.so"):
        monkeypatch.setenv("OCL_ICD_VENDORS", str(wheel))  # the system's loader does not know it
    monkeypatch.setenv("SYMOPT_DEVICE", "cpu")
    monkeypatch.delenv("POCL_DEVICES", raising=False)
    checked = make(built(so.lower(*example(), target=so.Target("cpu", "host"))), "check")
    assert (checked.returncode, checked.stdout[:11]) == (0, "ok: 3 steps"), checked


def test_a_gpu_is_asked_to_round_correctly_and_fills_under_2_gib_at_a_time(
    built, require, tmp_path
):
    require(shutil.which("oclgrind"), "Oclgrind is not installed")
    graph, size, opt = so.Graph(), 2**29 + 16, so.Adagrad(initial_accumulator_value=0.5)
    update = opt.make(graph.zeros(size), graph.input(size), graph)
    folder = built(so.lower(graph, [update], target="gpu"), check_steps=0)
    (tmp_path / "main.c").write_text(AS_A_LARGE_GPU)
    calls = ("clGetDeviceInfo", "clBuildProgram", "clCreateBuffer", "clEnqueueFillBuffer")
    library = [f"-I{folder}", folder / "build/libsymopt.a", "-lOpenCL", "-lm"]
    wraps = [f"-Wl,--wrap={name}" for name in calls]
    subprocess.run(["cc", "-w", "main.c", *library, *wraps], cwd=tmp_path, check=True)
    options, *lines = subprocess.check_output(["oclgrind", tmp_path / "a.out"]).splitlines()
    assert b"-cl-fp32-correctly-rounded-divide-sqrt" in options
    is_state, starts, sizes = np.array([line.split() for line in lines], np.int64).T
    assert sizes.max() < 2**31
    assert sizes[is_state == 0].sum() >= 8 * size
    assert [0, *(starts + sizes)[is_state == 1]] == [*starts[is_state == 1], 4 * size]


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
