"""The kernels build for real GPUs, which shows what the interpreter cannot."""

import pytest

SCRIPT = """
import re, sys
import symopt as so
from tests.codegen.examples import EXAMPLES, optimized
from tests.gpu.compile_offline import GPUS, assembly
from tests.optimizers.table import TABLE

def built(step, gpu):
    target = so.Target("triton", tensor_cores=gpu.startswith("sm"))
    return assembly(so.lower(*step, target=target), gpu)
"""


def test_adamw_moves_16_bytes_at_once_and_rounds_exactly(triton, python):
    script = """
for gpu in GPUS:
    text = built(EXAMPLES["adamw"](), gpu)["update_0"]
    if gpu.startswith("sm"):
        assert text.count("ld.global.v4") == 4 and text.count("st.global.v4") == 3
        assert "div.rn.f32" in text and "sqrt.rn.f32" in text
        assert not re.search(r"\\.approx|div\\.full|fma\\.|\\.ftz|\\.local", text)
    else:
        assert text.count("buffer_load_dwordx4") == 4 and text.count("buffer_store_dwordx4") == 3
        assert "v_div_fixup_f32" in text and "ScratchSize: 0" in text
built(EXAMPLES["sequential_sparse"](), "sm_90")
x = (graph := so.Graph()).input((70, 9))
gram = built((graph, [], [x @ x.T]), "sm_80")["compute_0"]
assert "tf32" in gram and "cp.async.cg" in gram
"""
    python(SCRIPT + script, TRITON_INTERPRET=None)


@pytest.mark.parametrize(
    ("steps", "gpu"),
    [
        *(("make() for make in EXAMPLES.values()", gpu) for gpu in ("sm_80", "sm_90", "gfx942")),
        ("optimized(case.make(), [(9, 5)]) for case in TABLE.values()", "sm_90"),
    ],
    ids=["kinds-sm_80", "kinds-sm_90", "kinds-gfx942", "rules-sm_90"],
)
def test_every_kind_of_kernel_and_every_rule_builds(triton, thorough, on_gpu, python, steps, gpu):
    if on_gpu:
        pytest.skip("the other tests build them for the GPU at hand")
    thorough()
    python(SCRIPT + f"for step in ({steps}): built(step, {gpu!r})", TRITON_INTERPRET=None)
