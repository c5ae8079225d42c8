"""Running the planted faults takes minutes, so this only checks that they can still be planted."""

import pytest

from tests.mutants.faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.description)
def test_a_fault_still_fits_the_source(fault):
    compile(fault.planted(), fault.file, "exec")
    assert (ROOT / fault.tests[0]).is_file()
