"""How a GPU skips or refuses a step by itself, and how the host hears of it without waiting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symopt.codegen.passes.schedules.programs import REFUSAL, SKIP
from symopt.graph.node import INT64
from symopt.runtime.backends.triton.memory import TorchMemory, is_capturing

Raiser = Callable[[np.int64], Any]  # takes the bits of the value that was refused


class Status:
    """After a refusal the device takes no step until the host has raised the error."""

    def __init__(self, memory: TorchMemory, raisers: Sequence[Raiser]) -> None:
        self._raisers = list(raisers)  # for the refusals 1, 2 and so on
        self.words = memory.zeros((REFUSAL + 1 + len(raisers),), INT64)
        self._skip, self._refusal = self.words[SKIP], self.words[REFUSAL]
        self._echo = memory.pinned(INT64.itemsize).view(torch.int64).zero_()[0]
        self._last_echo = self._echo.numpy()
        self._may_skip = False

    def skip_if(self, flag: Tensor | None) -> None:
        if flag is not None:
            self._skip.copy_(flag.reshape(()), non_blocking=True)
        elif self._may_skip:
            self._skip.zero_()
        self._may_skip |= flag is not None  # for ever, since a captured graph may set it again

    def refuse_outside(self, refusal: int, indices: Tensor, limit: int) -> None:
        """Refuse the coming step unless each index is in [0, limit)."""
        least, most = torch.aminmax(indices)
        is_outside = (least < 0) | (most >= limit)
        value = self.words[REFUSAL + refusal]
        value.copy_(torch.where(is_outside, torch.where(least < 0, least, most), value))
        self._refusal.masked_fill_(is_outside, refusal)

    def stops_kernels(self) -> bool:
        return bool(self.words[: REFUSAL + 1].any())

    def poll(self) -> None:
        """Raise a refusal that has reached the host by now, and ask for the next."""
        if self._raisers:
            self._echo.copy_(self._refusal, non_blocking=True)
            if self._last_echo and not is_capturing(self.words.device):
                self.check()

    def check(self) -> None:
        """Wait for the device, and raise what it has refused."""
        if not self._raisers or not (words := self.words.tolist())[REFUSAL]:
            return
        self._refusal.zero_()
        self._echo.copy_(self._refusal)
        try:
            self._raisers[words[REFUSAL] - 1](np.int64(words[REFUSAL + words[REFUSAL]]))
        except Exception as error:
            error.add_note("The device took neither that step nor any that was started after it.")
            raise
