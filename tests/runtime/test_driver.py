"""A driver that is missing, broken or forked gives an error: never an abort or a hang."""

import os
import re

import pytest

import symopt as so

ONE_STEP = "from tests.steps import outcome; print(outcome(device='pocl'))"


@pytest.fixture(autouse=True)
def pocl(require):
    require("PoCL" in so.Runtime(so.Graph(), "cpu").device.name, "these are PoCL's faults")


def test_importing_and_lowering_start_no_driver_and_import_no_torch(python):
    script = """
        import sys, symopt as so
        from tests.steps import outcome, sgd_step
        assert "__kernel" in sgd_step(device="numpy", target="gpu").program.source
        outcome(device="numpy")
        print(sorted({"pyopencl", "torch", "jax"} & sys.modules.keys()))
    """
    assert python(script) == "[]\n"


def test_starting_keeps_the_users_settings_and_signal_handlers(python):
    script = """
        import os, signal, sys
        from tests.steps import outcome
        signal.signal(signal.SIGUSR1, lambda *_: print("signalled"))
        before = dict(os.environ)
        print(outcome(device="cpu"), before.items() <= os.environ.items(), "torch" in sys.modules)
        signal.raise_signal(signal.SIGUSR1)
    """
    assert python(script, POCL_DEVICES="pthread") == "-1.0 True False\nsignalled\n"


def test_no_driver(python, tmp_path):
    (tmp_path / "gone.icd").write_text(str(tmp_path / "libgone.so"))
    said = python(ONE_STEP, OCL_ICD_VENDORS=tmp_path / "gone.icd", OCL_ICD_FILENAMES=None)
    assert said.startswith("DeviceError: No OpenCL driver offers a device")
    assert "apt-get install pocl-opencl-icd" in said


def test_no_linker_even_with_a_warm_cache(python, tmp_path):
    assert python(ONE_STEP) == "-1.0\n"
    said = python(ONE_STEP, PATH=tmp_path)
    if re.search(r"PoCL [3-6]\.|PoCL 7\.[01]", so.Runtime(so.Graph(), "pocl").device.name):
        assert said.startswith("DeviceError: No OpenCL device works") and "linker" in said
    else:  # later ones link by themselves
        assert said == "-1.0\n"


def test_a_home_that_cannot_be_written(python, tmp_path):
    home = tmp_path / "home"
    home.touch()  # nothing can be made under a file, even by root
    variables = {"HOME": home, "XDG_CACHE_HOME": None, "POCL_CACHE_DIR": None}
    assert "set POCL_CACHE_DIR" in python(ONE_STEP, **variables)
    assert python(ONE_STEP, **variables | {"POCL_CACHE_DIR": tmp_path / "cache"}) == "-1.0\n"


def test_the_probe_ignores_modules_in_the_working_folder(python, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('the wrong random')")
    script = f"import os, sys; sys.path.remove(''); os.chdir(sys.argv[1]); {ONE_STEP}"
    assert python(script, tmp_path, XDG_CACHE_HOME=tmp_path) == "-1.0\n"


IN_A_CHILD = """
import os, signal, threading, warnings
import symopt as so
from symopt.runtime.backends.opencl import device as devices, driver
from tests.steps import ones, outcome, sgd_step
warnings.simplefilter("ignore", DeprecationWarning)

def in_a_child(action):
    if os.fork() == 0:
        signal.alarm(60)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        try:
            print(action(), flush=True)
        except so.DeviceError as error:
            print("DeviceError:", error, flush=True)
        raise SystemExit  # a full exit, which drops what the child inherited
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
class TestFork:
    def test_before_the_driver_starts_is_harmless(self, python):
        assert python(IN_A_CHILD + "in_a_child(lambda: outcome(device='cpu'))") == "-1.0\n"

    def test_after_a_step_the_child_is_refused_and_the_parent_goes_on(self, python):
        script = """
for target in (None, "gpu"):
    step = sgd_step(device="cpu", target=target)
    step.execute(ones(step))
    in_a_child(lambda: step.execute(ones(step)))
    in_a_child(lambda: step.runtime.compile([]))
    in_a_child(lambda: outcome(device="cpu"))
    step.execute(ones(step))
    assert step.runtime.read("w0")[0] == -2
in_a_child(lambda: step.runtime.read("w0"))
"""
        said = python(IN_A_CHILD + script).splitlines()
        assert [line.startswith("DeviceError") and "'spawn'" in line for line in said] == [True] * 7

    def test_after_other_code_started_the_driver(self, python):
        script = """
import ctypes, pyopencl as cl
device = next(d for p in cl.get_platforms() if p.name == driver.POCL for d in p.get_devices())
queue = cl.CommandQueue(cl.Context([device]))
devices._SECONDS_TO_ANSWER = 0.2
def beside_a_native_thread(device):
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_size_t()), None, libc.pause, None)
    return outcome(device=device, target="gpu")
in_a_child(lambda: beside_a_native_thread(device.name))
in_a_child(lambda: beside_a_native_thread(queue))
"""
        said = python(IN_A_CHILD + script, POCL_DEVICES=None).splitlines()
        assert ["forked after OpenCL had started" in line for line in said] == [True] * 2
