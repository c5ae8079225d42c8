"""Whether a gradient is cheaper as its factors or written out."""

from dataclasses import dataclass

# Following a smaller matrix through Python takes longer than writing its gradient.
_SMALLEST = 1 << 17
# The time to allocate, write, scale and reread a gradient, as a number of tokens that the BLAS
# multiplies in that time.
_TRAFFIC = 128
_TILE_RATE = 0.7  # of the BLAS's


@dataclass(frozen=True)
class Cost:
    max_tokens: int | None = None  # in place of the estimate

    def covers(self, elements: int) -> bool:
        return elements >= (_SMALLEST if self.max_tokens is None else 1)

    def prefers_factors(self, shape: tuple[int, int], tokens: int, lookups: int = 0) -> bool:
        """For a product over `tokens`, to which `lookups` rows are added."""
        if self.max_tokens is not None:
            return max(tokens, lookups) <= self.max_tokens
        rows, columns = shape
        # The factors' size beside the product's, and also the work of their Gram matrices.
        share = tokens * (rows + columns) / (rows * columns)
        return share + lookups / rows <= 0.5 and tokens * (1 / _TILE_RATE - 1 + share) <= _TRAFFIC
