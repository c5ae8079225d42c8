"""A test that tensors still have their data where they had it."""

from collections.abc import Sequence

from torch import Tensor


class Places:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._addresses = [tensor.data_ptr() for tensor in tensors]

    def hold(self) -> bool:
        return [tensor.data_ptr() for tensor in self._tensors] == self._addresses
