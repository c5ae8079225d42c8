"""The advice for faults of a driver that a test cannot bring about, from the driver's own words."""

import pytest

from symopt.runtime.backends.opencl.driver import POCL
from symopt.runtime.backends.opencl.probe import INSTALL_POCL, diagnose


@pytest.mark.parametrize(
    ("platform", "log", "advice"),
    [
        (POCL, "error: unknown target CPU 'generic'", f"older than the processor: {INSTALL_POCL}"),
        (
            POCL,
            "k.so: failed to map segment from shared object",
            "noexec mount: set POCL_CACHE_DIR",
        ),
        ("Another vendor", "building\nout of luck", "It said: building out of luck"),
    ],
)
def test_a_failed_probe_says_what_to_do(platform, log, advice):
    assert advice in diagnose(platform, log)
