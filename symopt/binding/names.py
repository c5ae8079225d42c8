"""The names of bound weights, and the matching of nested gradients and masks to them."""

from collections.abc import Mapping
from operator import is_
from typing import Any

from symopt.errors import InputError, near_matches
from symopt.nesting import children, descendants, is_container


class Names(list[str]):
    """The path of each weight in `params`, and how the containers there were filled."""

    def __init__(self, params: Any) -> None:
        items = list(descendants(params))
        super().__init__(name for name, item in items if not is_container(item))
        containers = [("", params), *(each for each in items if is_container(each[1]))]
        self.has_positions = not all(isinstance(each, Mapping) for _, each in containers)
        # By path, the length of each list or tuple, and None for each dict.
        self.lengths = {
            name: None if isinstance(each, Mapping) else len(each) for name, each in containers
        }
        self._contents = [
            (each, list(each), list(each.values()))
            if isinstance(each, Mapping)
            else (each, None, list(each))
            for _, each in containers
        ]

    def are_current(self) -> bool:
        """Whether each container still holds the same objects under the same keys."""
        for container, keys, items in self._contents:
            if not (
                (len(container) == len(items) if keys is None else list(container) == keys)
                and all(map(is_, container if keys is None else container.values(), items))
            ):
                return False
        return True

    def gathered(self, given: Any, what: str) -> list[Any]:
        """A value for each name. A dict may leave some out, and have paths as its keys."""
        values = dict.fromkeys(self)
        self._gather(values, given, "", what)
        return list(values.values())

    def _gather(self, values: dict[str, Any], given: Any, path: str, what: str) -> None:
        length = self.lengths[path]
        if not (isinstance(given, Mapping) or (is_container(given) and len(given) == length)):
            wanted = "a dict" if length is None else f"a list of {length}, or a dict"
            size = f" of {len(given)}" if is_container(given) else ""
            place = f" under {path!r}" if path else ""
            raise InputError(
                f"The {what}{place} must be nested as the weights are: "
                f"{wanted}, not a {type(given).__name__}{size}."
            )
        for name, value in children(given, path):
            if name in values:
                if values[name] is not None:
                    raise InputError(f"The {what} name {name!r} twice.")
                values[name] = value
            elif not name or name not in self.lengths:
                raise InputError(f"There is no weight {name!r}. {near_matches(name, self)}")
            elif value is not None:
                self._gather(values, value, name, what)
