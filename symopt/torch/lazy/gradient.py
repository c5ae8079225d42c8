"""The tensor that `.grad` holds. It is its factors until something needs its elements."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from symopt.torch.lazy.factors import Factors

# Takes an operator's arguments, and returns NotImplemented if it needs the elements after all.
Shortcut = Callable[..., Any]


@dataclass
class Contents:
    """What a gradient and its views share, as they would a storage."""

    value: Factors | Tensor


class LazyGradient(Tensor):
    """Every operator without a shortcut writes the matrix out, once, and runs on that."""

    shortcuts: ClassVar[dict[str, Shortcut]] = {}  # by the name of an operator
    contents: Contents
    is_transposed: bool

    def __new__(cls, contents: Contents, dtype: torch.dtype, is_transposed: bool = False) -> Self:
        value = contents.value
        shape = value.shape
        strides = value.stride() if isinstance(value, Tensor) else (shape[1], 1)
        if is_transposed:
            shape, strides = shape[::-1], strides[::-1]
        device = value.device if isinstance(value, Tensor) else "cpu"
        # torch's documented way to make a tensor that has no memory
        self: Self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)  # type: ignore[arg-type]
        self.contents, self.is_transposed = contents, is_transposed
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    @property
    def factors(self) -> Factors | None:
        """None once it is written out."""
        value = self.contents.value
        if isinstance(value, Tensor):
            return None
        return value.transposed() if self.is_transposed else value

    def replace(self, factors: Factors) -> None:
        """As an operation in place: its views follow."""
        value = factors.transposed() if self.is_transposed else factors
        if value is None:
            self.contents.value = factors.dense().T.to(self.dtype).contiguous()
        else:
            self.contents.value = value if value.is_cheaper() else value.dense().to(self.dtype)

    def dense(self) -> Tensor:
        """A plain tensor with the memory that stands for this one from now on."""
        value = self.contents.value
        if not isinstance(value, Tensor):
            with torch.inference_mode(False):  # or it could never be written again
                value = self.contents.value = value.dense().to(self.dtype)
        return value.T if self.is_transposed else value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (shortcut := cls.shortcuts.get(func.name())) is not None:
            result = shortcut(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*written_out(args), **{k: written_out(v) for k, v in kwargs.items()})
        is_in_place = func.name().partition(".")[0].endswith("_") and isinstance(result, Tensor)
        return args[0] if is_in_place else result

    # What follows reaches a tensor's memory or layout without an operator.

    @property
    def data(self) -> Tensor:
        return self.dense().detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        contents = Contents(written_out(value).detach())
        vars(Tensor.__base__)["data"].__set__(self, LazyGradient(contents, value.dtype))
        self.contents, self.is_transposed = contents, False

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.data, memo)


def written_out(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(written_out, argument))
    return argument.dense() if isinstance(argument, LazyGradient) else argument


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.data, name)(*args, **kwargs)


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: LazyGradient, *args: Any, **kwargs: Any) -> Tensor:
        self.data = getattr(self.data, name)(*written_out(args), **kwargs)
        return self

    return method


for _name in (
    *("__array__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__", "as_subclass"),
    *("data_ptr", "is_shared", "numpy", "storage", "tolist", "untyped_storage"),
):
    setattr(LazyGradient, _name, _reading(_name))
for _name in (
    *("apply_", "as_strided_", "map_", "resize_", "resize_as_", "set_", "share_memory_"),
    *("squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
):
    setattr(LazyGradient, _name, _in_place(_name))
