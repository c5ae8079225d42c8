"""What a GPU's stream allows and forbids. With no GPU, both are imitated on CPU tensors."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from symopt.runtime.backends.triton import launcher, memory, status
from symopt.runtime.backends.triton.arrays import TensorArray
from symopt.torch import places

WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not set(WAITING) & set(func.tags), f"{func} waits for the device"
        return func(*args, **kwargs or {})


@contextmanager
def never_waiting(place):
    """Fails if the block reads a tensor's values on the host, or makes a copy that blocks."""
    with ExitStack() as stack:
        if place.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
        for owner, name in [
            (TensorArray, "get"),
            (memory.TorchMemory, "upload"),
            (torch.Tensor, "tolist"),
            (places, "as_array"),
            (torch.accelerator, "synchronize"),
        ]:
            fails = AssertionError(f"{name} waits for the device")
            stack.enter_context(mock.patch.object(owner, name, side_effect=fails))
        stack.enter_context(_NoReads())
        yield


class _Recording(TorchDispatchMode):
    """Each operation and launch, with the very tensors that it had."""

    def __init__(self):
        super().__init__()
        self.work, self.is_in_kernel = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})

        def again():
            fresh = func(*args, **kwargs or {})
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if not self.is_in_kernel and func.namespace == "aten":
            self.work.append(again)
        return result


def captured(place, step):
    """Takes `step`, and returns a function that repeats its work on the device, and no more."""
    if place.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        graph.replay()
        return graph.replay
    from triton.runtime.interpreter import InterpretedFunction

    recording, run = _Recording(), InterpretedFunction.run

    def launch(*args, **kwargs):
        recording.work.append(lambda: run(*args, **kwargs))
        recording.is_in_kernel = True
        run(*args, **kwargs)
        recording.is_in_kernel = False

    with ExitStack() as stack:
        for module in (launcher, memory, status, places):
            stack.enter_context(mock.patch.object(module, "is_capturing", return_value=True))
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
        with never_waiting(place), recording:
            step()
    return torch.no_grad()(lambda: [each() for each in recording.work])
