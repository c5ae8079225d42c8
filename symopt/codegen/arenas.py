"""Packing many tensors into few allocations."""

from collections.abc import Iterator, Sequence

ALIGNMENT = 64
_PAGE = 4096
# Streams that start at one offset within their pages evict each other from the cache.
_STAGGER = 9 * ALIGNMENT
_LEAST_STAGGERED = 64 * _PAGE


def packed(sizes: Sequence[int], largest: int) -> Iterator[list[tuple[int, int]]]:
    """The offsets and sizes in each arena. Only one that holds a single block passes `largest`."""
    placed: list[tuple[int, int]] = []
    end = 0
    for number, size in enumerate(sizes):
        offset = end + -end % ALIGNMENT
        if size >= _LEAST_STAGGERED:
            offset += (number * _STAGGER - offset) % _PAGE
        if placed and offset + size > largest:
            yield placed
            placed = []
        placed.append((offset if placed else 0, size))
        end = sum(placed[-1])
    if placed:
        yield placed
