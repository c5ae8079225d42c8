"""One of torch's GPUs, or the CPU under Triton's interpreter."""

import hashlib
from dataclasses import replace

import torch

from symopt.codegen.target import Target, as_target
from symopt.errors import DeviceError
from symopt.graph.step import Step
from symopt.graph.tensor import Array
from symopt.program import Program
from symopt.runtime.backend import Device, Runner
from symopt.runtime.backends.triton.arrays import TensorArray
from symopt.runtime.backends.triton.kernels import import_triton, is_interpreted
from symopt.runtime.backends.triton.launcher import TritonLauncher
from symopt.runtime.backends.triton.memory import TorchMemory
from symopt.runtime.store import Store

GPU_TYPES = ("cuda", "xpu")  # torch calls AMD's GPUs "cuda" too
DEFAULT_TARGET = Target("triton")


class TritonDevice(Device):
    """`choice` is "triton" for torch's current GPU, or names one, as "triton:1" does."""

    memory: TorchMemory

    def __init__(self, choice: str, target: Target | str | None) -> None:
        fitted = DEFAULT_TARGET if target is None else as_target(target)
        if fitted.kind != "triton":
            raise DeviceError(f"The device 'triton' cannot run the target {fitted.kind!r}.")
        place, version = torch_device(choice), import_triton().__version__
        if place.type == "cpu":
            super().__init__(f"Triton {version}'s interpreter", fitted, TorchMemory(place))
            return
        if place.type == "cuda" and torch.version.hip is None:
            fitted = replace(fitted, tensor_cores=torch.cuda.get_device_capability(place)[0] >= 8)
        model = torch.get_device_module(place).get_device_name(place)
        super().__init__(f"{model} (Triton {version})", fitted, TorchMemory(place))
        self.fingerprint = hashlib.sha256(f"{self.name} {torch.__version__}".encode()).hexdigest()

    def build(self, step: Step, store: Store) -> Runner:
        return TritonLauncher(self, Program(step, self.target), store)

    def wait(self) -> None:
        if self.memory.device.type != "cpu":
            torch.accelerator.synchronize(self.memory.device)

    def resident(self, array: Array) -> TensorArray:
        copy = self.memory.new_array(array.shape, array.dtype)
        copy.set(array)
        return copy


def torch_device(choice: str) -> torch.device:
    _, _, number = choice.partition(":")
    if is_interpreted():
        if number:
            raise DeviceError(
                "Triton's interpreter runs on the CPU, and cannot reach a GPU's memory. Unset "
                "TRITON_INTERPRET."
            )
        return torch.device("cpu")
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type not in GPU_TYPES:
        raise DeviceError(
            "The device 'triton' needs a GPU that torch can use, and torch finds none. To run its "
            "kernels slowly on the CPU, set TRITON_INTERPRET=1 before Python starts."
        )
    if number not in ("", *map(str, range(count := torch.accelerator.device_count()))):
        raise DeviceError(f"There is no device {choice!r}: torch numbers its {count} GPUs from 0.")
    return torch.device(found.type, int(number or torch.accelerator.current_device_index()))
