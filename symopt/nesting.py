"""Dicts, lists and tuples within one another. Each item is named by its path, as in `block/0/w`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_CONTAINERS = (Mapping, list, tuple)


def children(container: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The items of the container at `path`, each with its own path."""
    prefix = f"{path}/" if path else ""
    items: Iterable[Any] = (
        container.items() if isinstance(container, Mapping) else enumerate(container)
    )
    return ((f"{prefix}{key!s}", item) for key, item in items)


def is_container(item: object) -> bool:
    return isinstance(item, _CONTAINERS)


def descendants(container: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The items at every depth, each container before its own."""
    for name, item in children(container, path):
        yield name, item
        if is_container(item):
            yield from descendants(item, name)


def leaves(container: Any) -> Iterator[tuple[str, Any]]:
    return (each for each in descendants(container) if not is_container(each[1]))
