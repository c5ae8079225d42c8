"""Steps run on torch's own OpenMP threads."""

import ctypes.util
import sys

import pytest
import torch

import symopt.torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SCRIPT = """
import functools, os, sys, numpy as np, symopt as so
if sys.argv[1] == "symopt first":
    so.bind(so.SGD(1.0), [np.zeros(3, "f")]).step([np.ones(3, "f")])
import torch

def busy():
    '''The time that each thread has run.'''
    tasks = os.listdir("/proc/self/task")
    return {k: int(open(f"/proc/self/task/{k}/schedstat").read().split()[0]) for k in tasks}

def workers(step):
    grad.add_(0)
    before = busy()
    for _ in range(10):
        step()
    after = busy()
    assert before.keys() == after.keys() <= pool  # an older torch ends those that it needs no more
    spent = [after[each] - before[each] for each in after]
    return sum(each > sum(spent) / 10 for each in spent)

torch.set_num_threads(3)
param, grad = torch.zeros(1 << 22), torch.ones(1 << 22)
if sys.argv[1] == "drop-in":
    import symopt.torch
    param.requires_grad_().grad = grad
    usual, limited = (symopt.torch.SGD([param], 1.0, threads=n).step for n in (None, 2))
else:
    steppers = (so.bind(so.SGD(1.0), [param.numpy()], threads=n) for n in (None, 2))
    usual, limited = (functools.partial(each.step, [grad.numpy()]) for each in steppers)
pool = busy().keys()
usual(), limited()
assert (param == -2).all()
assert any(workers(usual) > 1 for _ in range(50))  # on a busy machine one may do all the work
assert workers(limited) <= 2
torch.set_num_threads(1)
assert workers(usual) == 1 == torch.get_num_threads()
"""


@pytest.mark.parametrize("order", ["drop-in", "symopt first"])
def test_steps_use_torchs_threads_and_follow_its_count(python, order):
    python(SCRIPT, order, OMP_WAIT_POLICY="passive", SYMOPT_DEVICE=None)


def test_a_preloaded_openmp_serves_both(python, require):
    """LLVM's library is Intel's, under another name."""
    found = ctypes.util.find_library("iomp5") or ctypes.util.find_library("omp")
    require(found, "neither Intel's nor LLVM's OpenMP is installed")
    python(SCRIPT, "torch first", LD_PRELOAD=found, KMP_BLOCKTIME=0, SYMOPT_DEVICE=None)


def test_a_step_on_torchs_threads_can_be_profiled():
    param = torch.zeros(1 << 20, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = symopt.torch.SGD([param], 1.0, device="host")
    optimizer.step()
    step = optimizer._bound().step.executable
    step.runtime.device.bandwidth = 1e9
    profile = step.profile({step.step.inputs[0]: param.grad.numpy()}, steps=2)
    assert [each.seconds > 0 for each in profile.kernels.values()] == [True]
    assert (param == -3).all()
