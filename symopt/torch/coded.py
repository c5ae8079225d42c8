"""8-bit state in `optimizer.state`: a vector of codes, and beside it the number of their coding."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from symopt.errors import InputError
from symopt.graph.node import Node
from symopt.runtime.feeds import on_host
from symopt.runtime.stored import Stored, coding_of
from symopt.torch.places import IN_HOST_MEMORY, Place
from symopt.torch.tensors import local, values_of

CODING = "/coding"  # after a key: the key of the number that says how its bytes are coded

_KINDS = {1: "signed", 2: "square"}  # the number's last digit; the version comes before it

# What means the same for codes as for the values that they stand for.
_HARMLESS = re.compile(
    r"__(get|hash|len|repr|format)__|is_\w+|clone|contiguous|cpu|data_ptr|detach|dim|element_size|"
    r"equal|nelement|numel|pin_memory|share_memory_|size|storage_offset|stride|to|untyped_storage|"
    r"zero_|zeros_like"
)


class Codes(Tensor):
    """Refuses what would take the codes for values, such as setting rows or scaling."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        both = len(args) > 1 and isinstance(args[0], cls) and isinstance(args[1], cls)
        if not (
            _HARMLESS.fullmatch(name)
            or (both and name == "copy_" and args[0].shape == args[1].shape)
            or (both and name == "__set__" and args[0].data_ptr() == args[1].data_ptr())
        ):
            raise InputError(
                f"This state is stored as 8-bit codes, on which {name} has no meaning. To work on "
                "its values, set state_dtype to 'float32' in its group and call "
                "optimizer.state_dict(), which converts it. You can also replace it with a float "
                "tensor of the parameter's shape, or call zero_()."
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        codes: Tensor = copy.deepcopy(unguarded(self))
        return codes.as_subclass(Codes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unguarded(self).__reduce_ex__(protocol)


def unguarded(value: Any) -> Any:
    return value.as_subclass(Tensor) if type(value) is Codes else value


def coding_number(variable: Node) -> int | None:
    """A number, since torch's distributed checkpoints cannot flatten text."""
    if (coding := coding_of(variable)) is None:
        return None
    _, version, kind = coding.split("/")
    return 10 * int(version) + next(digit for digit in _KINDS if _KINDS[digit] == kind)


def stored_state(
    entry: Mapping[Any, Any], key: str, variable: Node, what: str, place: Place = IN_HOST_MEMORY
) -> Stored:
    """What needs no converting is left in `place`, if it lies there."""
    value, coding = entry[key], entry.get(key + CODING)
    if not isinstance(value, Tensor):
        raise InputError(f"{what} must be a tensor, but is a {type(value).__name__}.")
    held = local(unguarded(value))
    array = place.array(held, what) if place.holds(held) else values_of(held, what)
    if value.dtype != torch.uint8 and coding is not None:
        array = on_host(array)
        if array.shape == variable.shape:  # values have replaced the codes
            coding = None
        elif (array == (codes := array.clip(0, 255).astype("uint8"))).all():
            array = codes  # torch's own `load_state_dict` cast them to the parameter's dtype
    if isinstance(coding, int):
        coding = f"8bit/{coding // 10}/{_KINDS.get(coding % 10)}"
    stored = Stored(array, coding)
    try:
        stored.check(variable)
    except InputError as error:
        raise InputError(f"{what} does not fit: {error} Replace or delete it.") from None
    return stored if stored.fits(variable) else stored._replace(array=on_host(array))
