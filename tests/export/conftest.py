import shutil
import subprocess

import pytest

import symopt as so
from tests.export.native import build


@pytest.fixture(scope="session")
def objects(require, tmp_path_factory):
    """The files that every export shares are compiled once."""
    require(shutil.which("make") and shutil.which("cc"), "there is no C compiler or make")
    probe = subprocess.run(["cc", "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True)
    require(probe.returncode == 0, "ocl-icd-opencl-dev is not installed")
    return build(so.lower(so.Graph(), []).export(tmp_path_factory.mktemp("empty"))) / "build"


@pytest.fixture(scope="session")
def built(objects, tmp_path_factory):
    def export_and_build(program, **options):
        return build(program.export(tmp_path_factory.mktemp("export"), **options), objects)

    return export_and_build


@pytest.fixture(scope="session")
def queue():
    return so.Runtime(so.Graph(), "cpu").queue
