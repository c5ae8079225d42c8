"""How an optimizer or transform declares what a user may set, and how values are checked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from symopt.errors import SettingError
from symopt.graph.node import Node
from symopt.optimizers.schedules import Schedule, as_number, checked_schedule

REQUIRED: Final[Any] = ...

ANY = "(-inf, inf)"
NON_NEGATIVE = "[0, inf)"
POSITIVE = "(0, inf)"
FRACTION = "[0, 1]"
BETA = "[0, 1)"

_MULTIPLIERS = {"lr": "lr_mult", "weight_decay": "decay_mult"}


class Interval:
    """A range of numbers, written as in mathematics: "[0, 1)"."""

    def __init__(self, text: str) -> None:
        parts = re.fullmatch(r"([\[(])([^,]+),([^,]+)([\])])", text.strip())
        if parts is None:
            raise SettingError(f"A range is written like '[0, 1)' or '(0, inf)', not {text!r}.")
        low, high = float(parts[2]), float(parts[3])
        self.text = text
        self.least = low if parts[1] == "[" else math.nextafter(low, math.inf)
        self.most = high if parts[4] == "]" else math.nextafter(high, -math.inf)

    def __contains__(self, number: float) -> bool:
        return self.least <= number <= self.most

    def check(self, label: str, number: float) -> float:
        if not self.least <= number <= self.most:
            raise SettingError(f"{label} must be in {self.text}, but is {number!r}.")
        return number


class Declaration:
    """A class attribute that stands for one value of each instance."""

    name = ""
    default: Any
    per_weight = True  # whether `configure` may override it
    common = (
        False  # whether all rules have it, so that a group's rule may leave it to the optimizer
    )
    scaled_by: str | None = None

    def __set_name__(self, owner: type | None, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else instance.get(self.name)

    def __set__(self, instance: Any, value: Any) -> None:
        instance.set(**{self.name: value})

    def parse(self, label: str, value: Any) -> Any:
        """`value` in its stored form. Raises, naming `label`, if it is not valid."""
        raise NotImplementedError


class Hyper(Declaration):
    """A number, or a schedule of the global step, that may change between steps.

    `within` is its range, such as "[0, 1)". A tuple as the default declares that many numbers,
    with one range for all or one for each. `scaled_by` names the multiplier of `configure` that
    applies to it; `lr` and `weight_decay` get theirs, and a lower bound of 0, from their names.
    A number whose default is None may be None. With `per_weight=False`, groups cannot set it.
    """

    def __init__(
        self,
        default: Any = REQUIRED,
        within: str | tuple[str, ...] | None = None,
        *,
        scaled_by: str | None = None,
        per_weight: bool = True,
    ) -> None:
        if scaled_by not in (None, *_MULTIPLIERS.values()):
            raise SettingError(f"scaled_by is 'lr_mult' or 'decay_mult', not {scaled_by!r}.")
        self.default = default
        self.length = len(default) if isinstance(default, tuple) else None
        self.scaled_by = scaled_by
        self.per_weight = per_weight
        self._within = within

    def __set_name__(self, owner: type | None, name: str) -> None:
        self.name = name
        self.scaled_by = self.scaled_by or _MULTIPLIERS.get(name)
        within = self._within or (NON_NEGATIVE if name in _MULTIPLIERS else ANY)
        ranges = [within] * (self.length or 1) if isinstance(within, str) else within
        self.intervals = [Interval(text) for text in ranges]

    def parse(self, label: str, value: Any) -> Any:
        if self.length is None:
            if type(value) is float:  # schedulers assign these by the hundred at every step
                return self.intervals[0].check(label, value)
            if value is None and self.default is None:
                return None
            return _number_or_schedule(label, value, self.intervals[0])
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if isinstance(items, str) or not isinstance(items, Sequence) or len(items) != self.length:
            raise SettingError(f"{label} must be {self.length} numbers, but is {value!r}.")
        return tuple(
            None
            if item is None and self.default[position] is None
            else _number_or_schedule(f"{label}[{position}]", item, self.intervals[position])
            for position, item in enumerate(items)
        )


class Epsilon(Hyper):
    """A guard against 0/0. One too small for float32, zero included, acts as the least normal."""

    def __init__(self, default: float) -> None:
        super().__init__(default, NON_NEGATIVE)


class Option(Declaration):
    """A choice that decides which equations are built, so that changing it needs a new graph.

    Its values are like its default: a flag, a number `within` a range, or one of `choices`.
    `parse(label, value)` replaces that check, and returns the value to keep.
    """

    def __init__(
        self,
        default: Any,
        *,
        choices: Sequence[Any] = (),
        within: str = ANY,
        parse: Callable[[str, Any], Any] | None = None,
        per_weight: bool = True,
        common: bool = False,
    ) -> None:
        self.default = default
        self.common = common
        self.per_weight = per_weight
        self.choices = choices
        self._interval = Interval(within)
        self._parse = parse

    def parse(self, label: str, value: Any) -> Any:
        if self._parse is not None:
            return self._parse(label, value)
        choices = self.choices or ((False, True) if isinstance(self.default, bool) else ())
        if choices:
            for choice in choices:
                if _spelling(choice) == _spelling(value):
                    return choice
            allowed = " or ".join(map(repr, choices))
            raise SettingError(f"{label} must be {allowed}, but is {value!r}.")
        if not isinstance(self.default, int | float):
            return value
        number = as_number(value)
        whole = isinstance(self.default, int)
        if number is None or (whole and not number.is_integer()):
            raise SettingError(f"{label} must be a {'whole ' * whole}number, but is {value!r}.")
        return type(self.default)(self._interval.check(label, number))


class DTypeOption(Option):
    """Its choices are names, for which the dtypes of NumPy and torch may stand."""

    def parse(self, label: str, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, np.generic):
            value = value.__name__
        elif isinstance(value, np.dtype) or type(value).__module__ == "torch":
            value = str(value).removeprefix("torch.")
        return super().parse(label, value)


def tensor_name(label: str, value: object) -> str | None:
    """Tensors are kept by name, which outlives a graph."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Node) and not value.name.startswith("<"):
        return value.name
    raise SettingError(f"{label} must be a variable or input, or its name, but is {value!r:.80}.")


def _spelling(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return value.lower() if isinstance(value, str) else value


def _number_or_schedule(label: str, value: object, interval: Interval) -> Any:
    number = as_number(value)
    parsed = checked_schedule(label, value) if number is None else number
    if isinstance(parsed, Schedule):  # later values are checked as steps reach them
        interval.check(f"{label} at step 0", parsed(0))
    return interval.check(label, parsed) if isinstance(parsed, float) else parsed
