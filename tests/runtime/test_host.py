"""The host back end: its compiler, its cache, its threads, and its arithmetic in C."""

import ctypes
import os
import platform
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy

import symopt as so
from symopt.cli import main
from symopt.runtime import compiler
from symopt.runtime.backends.host import device as host
from symopt.runtime.backends.host import library
from tests.reference import state_of
from tests.steps import adam_step, ones, outcome, sgd_step

LARGE = [700_001, 3]
ANSWER = "int answer(void) { return 42; }"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def after_steps(step, count=3):
    for _ in range(count):
        step.execute(ones(step))
    return state_of(step.runtime)


def test_arrays_step_on_the_host_without_opencl(python):
    script = """
        import os, sys, numpy as np, symopt as so
        before, w = dict(os.environ), np.zeros(3, "f")
        stepper = so.bind(so.SGD(1.0), [w])
        stepper.step([w + 1])
        print(w[0], stepper.runtime.target.kind, "pyopencl" in sys.modules, os.environ == before)
        print(so.Runtime(so.Graph()).target.kind)
    """
    said = python(script, SYMOPT_DEVICE=None, OCL_ICD_VENDORS="gone.so", OCL_ICD_FILENAMES=None)
    assert said == "-1.0 host False True\nhost\n"


def test_without_a_compiler_opencl_is_used_and_with_neither_both_remedies_are_given(monkeypatch):
    monkeypatch.delenv("SYMOPT_DEVICE", raising=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert so.bind(so.SGD(1.0), [np.zeros(3, "f")]).runtime.target.kind == "cpu"
    assert "apt-get install gcc" in outcome(device="host")
    monkeypatch.setattr("symopt.runtime.backends.opencl.driver.platforms", dict)
    with pytest.raises(so.DeviceError, match=r"(?s)apt-get install gcc.*install pocl-opencl-icd"):
        so.bind(so.SGD(1.0), [np.zeros(3, "f")]).step([np.zeros(3, "f")])


def test_the_doctor_accepts_the_host_alone_unless_opencl_is_asked_for(monkeypatch, capsys):
    monkeypatch.setattr("symopt.runtime.backends.opencl.driver.platforms", dict)
    monkeypatch.delenv("SYMOPT_DEVICE", raising=False)
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert all(each in said for each in ("pocl-opencl-icd", "passes the self", "Runtime: host"))
    monkeypatch.setenv("SYMOPT_DEVICE", "cpu")  # as the Makefile does, before it installs PoCL
    assert main(["doctor"]) != 0


def test_a_target_must_fit_its_device(monkeypatch):
    monkeypatch.delenv("SYMOPT_DEVICE", raising=False)
    assert so.Runtime(so.Graph(), target="host").queue is None
    assert "not the target 'gpu'" in outcome(device="host", target="gpu")
    assert "cannot run the target 'host'" in outcome(device="cpu", target="host")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are flags for x86-64")
@pytest.mark.parametrize("command", ["gcc", "clang"])
def test_other_compilers_and_flags_give_the_same_bits(command, monkeypatch, require):
    require(shutil.which(command), f"{command} is not installed")
    usual = adam_step(LARGE, device="host")
    monkeypatch.setenv("CC", command)
    monkeypatch.setenv("CFLAGS", "-march=x86-64-v2 -ffast-math")
    other = adam_step(LARGE, device="host")
    assert other.runtime.device.name == f"host ({command})"
    assert after_steps(other) == after_steps(usual)
    has_avx = "int avx(void) {\n#ifdef __AVX__\nreturn 1;\n#endif\nreturn 0; }"
    assert not other.runtime.device.compiler.load(has_avx).avx()
    assert np.float32(1e-38) / np.float32(100) > 0


def test_the_launcher_also_works_without_openmp(monkeypatch):
    expected = after_steps(adam_step(LARGE, device="host"))
    monkeypatch.setattr(library, "_build", lambda compiler, source: compiler.load(source))
    monkeypatch.setattr(host, "launcher_library", library.LauncherLibrary)
    assert so.Runtime(so.Graph(), "host").threads == 1
    assert after_steps(adam_step(LARGE, device="host", threads=2)) == expected


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "arm64-apple-macos", "x86_64-apple-macos"])
def test_the_launcher_compiles_for_other_systems(triple, require):
    require(shutil.which("clang"), "clang is not installed")
    source = library.__file__.replace("library.py", "launcher.c")
    flags = ["-std=c99", "-ffreestanding", "-Wall", "-Wextra", "-Werror", "-c", "-o", os.devnull]
    subprocess.run(["clang", f"--target={triple}", *flags, source], check=True)


class TestCache:
    @pytest.fixture
    def folder(self, monkeypatch, tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr(compiler, "loaded", {})
        return tmp_path / "symopt" / "host"

    def load(self):
        compiler.loaded.clear()
        return compiler.system_compiler().load(ANSWER)

    def test_it_is_private_and_spares_the_second_build(self, folder, monkeypatch):
        self.load()
        assert {stat.S_IMODE(each.stat().st_mode) & 0o77 for each in folder.parent.rglob("*")} == {
            0
        }
        monkeypatch.setattr(subprocess, "Popen", None)
        assert self.load().answer() == 42

    def test_flags_and_processor_features_are_in_the_key(self, folder, tmp_path):
        wrapper = tmp_path / "cc"
        for features, flags in [("", []), ("", ["-g"]), ("-D__NEW_FEATURE__", [])]:
            wrapper.write_text(f'#!/bin/sh\nexec cc {features} "$@"')
            wrapper.chmod(0o700)
            compiler.Compiler([str(wrapper)], flags).load(ANSWER)
        assert len(list(folder.iterdir())) == 3

    def test_a_folder_that_others_can_write_is_not_used(self, folder):
        assert str(folder) in self.load()._name
        folder.chmod(0o777)
        assert str(folder) not in self.load()._name

    def test_an_unwritable_one_only_costs_time(self, folder):
        folder.parent.touch()  # nothing can be made under a file, even by root
        assert self.load().answer() == 42

    def test_so_does_one_from_which_nothing_may_run(self, folder, monkeypatch):
        def refusing(path, mode, opener=ctypes.CDLL):
            if str(folder) in path:
                raise OSError("failed to map segment from shared object")
            return opener(path, mode)

        monkeypatch.setattr(ctypes, "CDLL", refusing)
        assert [self.load().answer() for _ in range(2)] == [42, 42]

    def test_a_damaged_file_is_built_again(self, folder):
        compiler.system_compiler()._cached(ANSWER).write_text("not a library")
        assert self.load().answer() == 42

    def test_eight_processes_may_fill_it_at_once(self, folder):
        script = (
            "import sys, types; sys.modules['symopt'] = package = types.ModuleType('symopt')\n"
            f"package.__path__ = {list(so.__path__)}  # its own start would take a second\n"
            "from symopt.runtime.compiler import system_compiler\n"
            f"print(system_compiler().load({ANSWER!r}).answer())"
        )
        with ThreadPoolExecutor(8) as pool:
            said = pool.map(subprocess.check_output, [[sys.executable, "-c", script]] * 8)
        assert list(said) == [b"42\n"] * 8
        assert [path.suffix for path in folder.iterdir()] == [".so"]


def test_a_step_is_one_call_into_c(monkeypatch):
    schedule = so.CosineDecay(0.1, 10)
    step = sgd_step([3, 5], so.chain(so.SkipNonFinite(), so.AdamW(schedule)), device="host")
    monkeypatch.setattr("symopt.runtime.launcher.Calculator", None)
    after_steps(step)
    assert step.runtime.read("w1/adamw/step") == 3


def test_python_schedules_and_refusals_work_as_on_the_evaluator():
    for rate in (lambda t: 0.2 - t / 8, 0.2 - sympy.Symbol("t") / 8):
        steps = [sgd_step(opt=so.SGD(rate), device=device) for device in ("host", "numpy")]
        for step in steps:
            before = after_steps(step, 2)
            with pytest.raises(so.SettingError, match=r"scheduled SGD.lr must be"):
                step.execute(ones(step))
            assert state_of(step.runtime) == before
        assert state_of(steps[0].runtime) == state_of(steps[1].runtime)


THREADS = """
import os, signal, warnings, symopt as so
from tests.reference import state_of
from tests.steps import adam_step, ones
warnings.simplefilter("ignore", DeprecationWarning)
threads = lambda: set(os.listdir("/proc/self/task"))
small, large = (adam_step([size], device="host") for size in (1000, 700_001))
take = lambda step: step.execute(ones(step))
first = threads()
"""


@on_linux
def test_threads_start_for_large_steps_only_and_a_forked_child_can_step(python):
    script = """
take(small)
assert threads() == first
for count in (1, 3, 5):
    large.runtime.threads = count
    take(large)
    assert len(threads() - first) == count - 1
if os.fork() == 0:
    signal.alarm(30)
    fresh = adam_step([700_001], device="host", threads=2)
    for step in (large, fresh, fresh, fresh, fresh):
        take(step)
    os._exit(state_of(large.runtime) != state_of(fresh.runtime))
print(os.wait()[1])
"""
    assert python(THREADS + script) == "0\n"


@on_linux
def test_a_child_can_step_after_other_code_used_openmp_in_its_parent(python):
    script = """
        import os, signal
        from symopt.runtime.compiler import Compiler
        from tests.steps import outcome
        source = 'volatile int x; void run(void) { _Pragma("omp parallel num_threads(2)") x = 1; }'
        Compiler(["gcc"], ["-fopenmp"]).load(source).run()
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(outcome(shapes=[700_001], device="host", threads=2) != "-1.0")
        print(os.wait()[1])
    """
    assert python(script) == "0\n"


@on_linux
def test_binding_threads_to_cores_does_not_leave_one_core(python):
    script = """
take(large)
print(len(os.sched_getaffinity(0)), len(threads() - first) + 1)
print(so.Runtime(so.Graph(), "cpu").threads)
"""
    cores = so.Runtime(so.Graph(), "cpu").threads
    said = python(
        THREADS + script, OMP_PROC_BIND="true", OMP_PLACES="threads", OMP_NUM_THREADS=None
    )
    assert said.split() == ["1", str(cores), str(cores)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads an x86-64 register")
@pytest.mark.parametrize("size", [3, 700_001])
def test_the_callers_rounding_mode_is_kept_and_does_not_reach_kernels(size):
    mode = compiler.system_compiler().load(
        "int swap(int x) { int y = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(x); return y; }"
    )
    step, twin = (adam_step([size], device="host") for _ in range(2))
    feeds = {"g0": np.linspace(1, 2, size, dtype="f")}
    twin.execute(feeds)
    upwards = 0x5F80
    usual = mode.swap(upwards)
    try:
        step.execute(feeds)
    finally:
        after = mode.swap(usual)
    assert after & ~0x3F == upwards
    assert state_of(step.runtime) == state_of(twin.runtime)
