import functools
import shutil
import subprocess

import pytest

import symopt as so
from tests.export.native import build


@pytest.fixture(scope="session")
def built(require, tmp_path_factory):
    require(shutil.which("make") and shutil.which("cc"), "there is no C compiler or make")

    @functools.cache
    def objects(target):
        """The files that every export shares are compiled once."""
        if target != "host":
            probe = subprocess.run(
                ["cc", "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True
            )
            require(probe.returncode == 0, "ocl-icd-opencl-dev is not installed")
        empty = so.lower(so.Graph(), [], target=target)
        return build(empty.export(tmp_path_factory.mktemp("empty"))) / "build"

    def export_and_build(program, **options):
        folder = program.export(tmp_path_factory.mktemp("export"), **options)
        return build(folder, objects("host" if program.target.kind == "host" else "cpu"))

    return export_and_build


@pytest.fixture(scope="session")
def queue():
    return so.Runtime(so.Graph(), "cpu").queue
