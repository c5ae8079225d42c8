"""Optimizers as JSON data: written, created anew, or loaded into one that exists."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from functools import partial
from typing import Any, TypeVar

from symopt.errors import SettingError, SymoptError, near_matches
from symopt.optimizers.component import Component, Composite
from symopt.optimizers.groups import Group, Grouped
from symopt.optimizers.schedules import Schedule, is_sympy
from symopt.optimizers.symbols import State

_T = TypeVar("_T")
_NOTHING: Any = object()
_STRUCTURE = ("type", "definition", "groups", "shared")

MOST_VALUES, DEEPEST = 1_000_000, 100


def create(config: str | Mapping[str, Any], /, **values: Any) -> Any:
    """An optimizer or transform, by name in any letter case or from what `config()` returned.

    `values` are keyword arguments for it, or for a chain's optimizer, and take precedence.
    """
    if isinstance(config, str):
        try:
            return find_class(config, Component)(**values)
        except TypeError as error:
            raise SettingError(str(error)) from None
    _check_size(config)
    if issubclass(_class_of(config), Composite):
        stages = [
            {**stage, **values} if issubclass(_class_of(stage), Grouped) else stage
            for stage in _list("'stages'", config.get("stages"))
        ]
        values = {"stages": stages}
    reader = _Reader()
    component = reader.component({**config, **values}, _NOTHING)
    reader.commit()
    return component


def write_config(component: Component) -> dict[str, Any]:
    # A transform that several groups share must stay one: it may take a norm over them all.
    counting = _Writer()
    counting.component(component)
    shared = [used for used, uses in counting.uses.items() if uses > 1]
    config = _Writer(shared).component(component)
    _check_size(config)  # what is written can be read
    return config


def prepare_config(optimizer: Grouped, config: Mapping[str, Any]) -> Callable[[], None]:
    _check_size(config)
    reader = _Reader()
    reader.load(optimizer, config)
    return reader.commit


def _check_size(config: object) -> None:
    """Counts a part each time that it is used, so that cycles and YAML's aliases end here too."""
    level: list[Any] = [config]
    count = 0
    for _ in range(DEEPEST):
        parts = [part.values() if isinstance(part, Mapping) else part for part in level]
        parts = [part for part in parts if isinstance(part, list | tuple | ValuesView)]
        count += sum(map(len, parts))
        if count > MOST_VALUES:
            raise SettingError(f"A config may hold at most {MOST_VALUES:,} values.")
        level = [item for part in parts for item in part]
        if not level:
            return
    raise SettingError(f"A config may nest at most {DEEPEST} levels deep.")


def find_class(name: object, base: type[_T]) -> type[_T]:
    """symopt's class of this name, or else the user's newest."""
    classes = sorted(subclasses(base), key=lambda cls: cls.__module__.startswith("symopt."))
    by_name = {cls.__name__: cls for cls in classes if _is_usable(cls)}
    found = {bare_name(known): cls for known, cls in by_name.items()}.get(bare_name(name))
    if found is None:
        raise SettingError(f"Nothing is named {name!r}. {near_matches(name, by_name)}")
    return found


def subclasses(base: type[_T]) -> Iterator[type[_T]]:
    for cls in base.__subclasses__():
        yield cls
        yield from subclasses(cls)


def _is_usable(cls: type) -> bool:
    bases = ("base", "component", "groups", "stages", "wrapper")
    return cls.__module__ not in [f"symopt.optimizers.{module}" for module in bases]


def bare_name(name: object) -> str:
    """What is compared of a class's name: letter case, dashes and underscores do not count."""
    return str(name).lower().replace("_", "").replace("-", "").strip()


def _class_of(config: object) -> type[Component]:
    if not isinstance(config, Mapping) or "type" not in config:
        raise SettingError(f"A config is a mapping with a 'type', not {config!r:.80}.")
    return find_class(config["type"], Component)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _STRUCTURE}


def _list(label: str, value: object) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise SettingError(f"{label} in a config must be a list, not {value!r:.80}.")
    return list(value)


class _Writer:
    def __init__(self, shared: Iterable[Component] = ()) -> None:
        self.uses: Counter[Component] = Counter()
        self._shared = {component: number for number, component in enumerate(shared)}

    def component(self, component: Component) -> dict[str, Any]:
        self.uses[component] += 1
        if isinstance(component, Composite):
            return {"type": "Chain", "stages": self.value(component.stages)}
        config = {"type": type(component).__name__, **self.values(component.own_values())}
        if isinstance(component, Grouped) and component.wrapped:
            config["inner"] = self.component(component.wrapped)
        if definition := component.definition():
            config["definition"] = self.values(definition)
        if isinstance(component, Grouped) and component.groups:
            config["groups"] = [
                {"weights": list(group.weights), **self.values(group.values())}
                for group in component.groups
            ]
        if component in self._shared:
            config["shared"] = self._shared[component]
        return config

    def values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in values.items()}

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, tuple | list):
            return [self.value(item) for item in value]
        if isinstance(value, Component):
            return self.component(value)
        if isinstance(value, State):
            return {"state": self.values(vars(value))}
        if isinstance(value, Schedule) and dataclasses.is_dataclass(value):
            return {"schedule": type(value).__name__, **self.values(vars(value))}
        if is_sympy(value):
            from symopt.symbolic.trees import to_tree

            return {"sympy": to_tree(value)}
        return {"python": getattr(value, "__name__", type(value).__name__)}


class _Reader:
    """Checks everything, and changes what already exists only in `commit`."""

    def __init__(self) -> None:
        self._changes: list[Callable[[], object]] = []
        self._shared: dict[object, Component] = {}

    def commit(self) -> None:
        changes, self._changes = self._changes, []
        for change in changes:
            change()

    def component(self, config: Mapping[str, Any], current: Any) -> Component:
        """`current` if it is of this kind, so that references to it stay live, or a new one."""
        cls, number = _class_of(config), config.get("shared")
        if not isinstance(number, int | None):
            raise SettingError(f"'shared' in a config must be a whole number, not {number!r}.")
        if number in self._shared:
            return self._shared[number]
        if type(current).__name__ == cls.__name__ and self._same_definition(current, config):
            component: Component = current
            self.load(component, config)
        else:
            component = self._new(cls, config)
        if number is not None:
            self._shared[number] = component
        return component

    def _new(self, cls: type[Component], config: Mapping[str, Any]) -> Component:
        if issubclass(cls, Composite):
            return cls(*self.value("stages", self._stages(config), _NOTHING))
        values = self.values(_settings(config), {})
        definition = self.values(config.get("definition", {}), {})
        try:
            if "hyper" in definition:
                definition["hyper"] = {s: values.pop(s.name) for s in definition["hyper"]}
            if "state" in definition:
                definition["state"] = dict(definition["state"])
            component = cls(**definition, **values)
        except SymoptError:
            raise
        except (TypeError, KeyError, AttributeError, ValueError, OverflowError) as error:
            raise SettingError(f"The config of {cls.__name__} is wrong: {error}") from None
        self._load_groups(component, config)
        return component

    def load(self, component: Component, config: Mapping[str, Any]) -> None:
        name = type(component).__name__
        if bare_name(_class_of(config).__name__) != bare_name(name):
            raise SettingError(f"The config is for {config['type']}, not for {name}.")
        if isinstance(component, Composite):
            stages = self._stages(config)
            if len(stages) != len(component.stages):
                raise SettingError(
                    f"The config has {len(stages)} stages, and the chain {len(component.stages)}."
                )
            for stage, stage_config in zip(component.stages, stages, strict=True):
                self.load(stage, stage_config)
            return
        if not self._same_definition(component, config):
            raise SettingError(f"The config is for {name} with other equations.")
        if isinstance(config.get("shared"), int):
            self._shared[config["shared"]] = component
        given = _settings(config)
        if isinstance(component, Grouped) and component.wrapped and "inner" in given:
            self.load(component.wrapped, given.pop("inner"))
        values = component.parsed(self.values(given, component.values()))
        self._changes.append(partial(component.set, **values))
        self._load_groups(component, config)

    def _stages(self, config: Mapping[str, Any]) -> list[Any]:
        for key in config.keys() - {"type", "stages"}:
            raise SettingError(
                f"A chain's config has no key {key!r}. {near_matches(key, ['stages'])}"
            )
        return _list("'stages'", config.get("stages"))

    def _same_definition(self, component: Component, config: Mapping[str, Any]) -> bool:
        return bool(_Writer().values(component.definition()) == config.get("definition", {}))

    def _load_groups(self, optimizer: Component, config: Mapping[str, Any]) -> None:
        saved = _list("'groups'", config.get("groups", []))
        if not isinstance(optimizer, Grouped):
            if saved:
                raise SettingError(f"{type(optimizer).__name__} is no optimizer: it has no groups.")
            return
        groups = optimizer.groups
        if len(saved) < len(groups):
            raise SettingError(f"The config has {len(saved)} groups, the optimizer {len(groups)}.")
        for number, entry in enumerate(saved):
            if not isinstance(entry, Mapping) or "weights" not in entry:
                raise SettingError(
                    f"Group {number} of the config must be a mapping with 'weights'."
                )
            group = Group(groups, entry["weights"])
            if number >= len(groups):
                self._changes.append(partial(groups.add, group))
            elif set(group.weights) == set(groups[number].weights):
                group = groups[number]
            else:
                raise SettingError(f"Group {number} has other weights in the config than here.")
            given = {name: value for name, value in entry.items() if name != "weights"}
            values = Group(groups, group.weights).parsed(self.values(given, group.values()))
            # Its rule goes last, since the other names may be that rule's alone.
            for name in sorted(group.settings.keys() - values.keys(), key="optimizer".__eq__):
                self._changes.append(partial(delattr, group, name))
            self._changes.append(partial(group.set, **values))

    def values(self, config: Any, current: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(config, Mapping):
            raise SettingError(f"Expected a mapping in a config, but got {config!r:.80}.")
        return {
            name: self.value(name, value, current.get(name, _NOTHING))
            for name, value in config.items()
        }

    def value(self, name: str, data: Any, current: Any) -> Any:
        if isinstance(data, list | tuple):
            fits = isinstance(current, tuple) and len(current) == len(data)
            pairs = zip(data, current if fits else [_NOTHING] * len(data), strict=True)
            return tuple(self.value(name, item, old) for item, old in pairs)
        if name in ("optimizer", "inner") and isinstance(data, str):
            data = {"type": data}
        if not isinstance(data, Mapping):
            return data
        if "type" in data:
            return self.component(data, current)
        if "python" in data:
            written = _Writer().value(current)
            if current is _NOTHING or not (isinstance(written, dict) and "python" in written):
                raise SettingError(
                    f"{name} was the Python object {data['python']!r}, which a config cannot "
                    "hold. Pass it again."
                )
            return current
        if "sympy" in data:
            from symopt.symbolic.trees import from_tree

            return from_tree(data["sympy"])
        if "state" in data or "schedule" in data:
            cls: type = State if "state" in data else find_class(data["schedule"], Schedule)
            fields = data.get("state") or {k: v for k, v in data.items() if k != "schedule"}
            values = self.values(fields, vars(current) if type(current) is cls else {})
            known = inspect.signature(cls).parameters
            for key in values.keys() - known.keys():
                raise SettingError(f"{cls.__name__} has no {key!r}. {near_matches(key, known)}")
            try:
                return cls(**values)
            except TypeError as error:
                raise SettingError(f"The config of {name} is wrong: {error}") from None
        raise SettingError(f"{name} in a config has no 'type': {data!r:.80}.")
