"""What optimizers and transforms share: named, checked values that a graph can read."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from symopt.errors import GraphError, SettingError, near_matches
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.settings import Setting
from symopt.optimizers.declarations import REQUIRED, Declaration
from symopt.optimizers.hypers import Hypers

# Attributes of instances, and the keys that configs use for themselves.
_RESERVED = ("settings", "groups", "type", "definition", "shared", "weights")


class Component:
    """Subclasses declare `Hyper` and `Option` attributes, and get a constructor for them."""

    joint = False  # whether one tensor's result depends on the other tensors
    declared: Mapping[str, Declaration] = {}
    settings: dict[str, Setting]
    __signature__: ClassVar[inspect.Signature | None]

    def __init_subclass__(cls) -> None:
        declared: dict[str, Declaration] = {}
        for base in reversed(cls.__mro__):
            declared |= {k: v for k, v in vars(base).items() if isinstance(v, Declaration)}
        for name in declared.keys() & vars(cls).keys():
            if not isinstance(vars(cls)[name], Declaration):  # a plain value is a new default
                declared[name] = copy.copy(declared[name])
                declared[name].default = vars(cls)[name]
                setattr(cls, name, declared[name])
        cls.declared = declared
        has_own_constructor = cls.__init__ is not Component.__init__
        cls.__signature__ = None if has_own_constructor else cls._signature(declared)

    def __init__(self, *args: Any, **values: Any) -> None:
        self._check_positional(args)
        for name in values:
            self.declaration(name)
        try:
            bound = self._signature(self.declared).bind(*args, **values)
        except TypeError as error:
            raise TypeError(
                f"{type(self).__name__}{self._signature(self.declared)}: {error}"
            ) from None
        bound.apply_defaults()
        owner = type(self).__name__
        vars(self)["settings"] = {name: Setting(f"{owner}.{name}", None) for name in self.declared}
        self.set(**bound.arguments)

    @classmethod
    def _refuse_unused(cls, one: str, many: str, base: type) -> None:
        """Only the base class's method for many tensors calls the one for a single tensor."""
        inherited = getattr(cls, many)
        is_ours = inherited.__module__.startswith("symopt.")
        if one in vars(cls) and is_ours and inherited is not getattr(base, many):
            raise SettingError(
                f"{cls.__name__}.{one} would never be called, since {inherited.__qualname__} "
                f"does all the work. Override {many} instead."
            )

    def _check_positional(self, args: tuple[Any, ...]) -> None:
        """Raise for arguments that are a known mistake, before they are matched to names."""

    @classmethod
    def _is_positional(cls, name: str) -> bool:
        return True

    @classmethod
    def _signature(cls, declared: Mapping[str, Declaration]) -> inspect.Signature:
        kinds = inspect.Parameter
        parameters = [
            inspect.Parameter(
                name,
                kinds.POSITIONAL_OR_KEYWORD if cls._is_positional(name) else kinds.KEYWORD_ONLY,
                default=kinds.empty if declaration.default is REQUIRED else declaration.default,
            )
            for name, declaration in declared.items()
        ]
        parameters.sort(key=lambda p: (p.kind, p.default is not kinds.empty))
        return inspect.Signature(parameters)

    @property
    def stage(self) -> str:
        """The middle part of the names of its state: `weight/stage/name`."""
        return type(self).__name__.lower()

    def hyper(self, weight: Node | None, graph: Graph) -> Hypers:
        """This weight's hyperparameters as scalar nodes, and its options as plain values."""
        if graph.scope is None:
            raise GraphError(f"{type(self).__name__} acts only as a stage of so.chain.")
        hypers: Hypers = graph.scope.hypers(self, weight)
        return hypers

    def declaration(self, name: str) -> Declaration:
        if name not in self.declared:
            hint = near_matches(name, self.declared)
            raise SettingError(f"{type(self).__name__} has no hyperparameter {name!r}. {hint}")
        return self.declared[name]

    def get(self, name: str) -> Any:
        self.declaration(name)
        return self.settings[name].read()

    def set(self, /, **values: Any) -> None:
        """Assign several values at once, or none if one of them is refused."""
        for name, value in self.parsed(values).items():
            self.settings[name].assign(value)

    def parsed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` as they would be stored. Raises if they cannot be."""
        parsed = {
            name: self.declaration(name).parse(self.settings[name].name, value)
            for name, value in values.items()
        }
        self.check_together(self.values() | parsed)
        return parsed

    def values(self) -> dict[str, Any]:
        """Every hyperparameter and option, by name."""
        return {name: setting.value for name, setting in self.settings.items()}

    def own_values(self) -> dict[str, Any]:
        """Without those that it shows of a rule which it wraps."""
        return self.values()

    def check_together(self, values: Mapping[str, Any]) -> None:
        """Raise `SettingError` for values that are valid one by one, but not together."""

    def definition(self) -> dict[str, Any]:
        """Constructor arguments that are not settings, for configs."""
        return {}

    def _declare(self, declared: Mapping[str, Declaration]) -> None:
        """Give this instance declarations of its own, before `__init__`."""
        for name, declaration in declared.items():
            reserved = hasattr(type(self), name) and name not in type(self).declared
            if reserved or hasattr(Hypers, name) or name in _RESERVED:
                raise SettingError(f"{name!r} cannot name a hyperparameter: symopt uses it.")
            declaration.__set_name__(None, name)
        vars(self)["declared"] = dict(declared)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            self.set(**{name: value})

    if not TYPE_CHECKING:  # so that type checkers still see misspelt attributes

        def __getattr__(self, name):
            if name == "settings":
                raise SettingError(f"{type(self).__name__} must call super().__init__ first.")
            if name.startswith("_"):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
            return self.get(name)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.values().items())
        return f"{type(self).__name__}({values})"


class Composite(Component):
    """Made of other components, which its constructor takes in order. It has no values itself."""

    stages: tuple[Component, ...]
