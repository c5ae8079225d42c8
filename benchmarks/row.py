"""A row of a table: what is measured, what it should reach, and what came out."""

from collections.abc import Callable
from dataclasses import dataclass, field

SYMOPT, LIMIT = "symopt", "limit"


@dataclass(frozen=True)
class Setup:
    device: str
    threads: int
    on_gpu: bool = False
    quick: bool = False  # small sizes and few rounds, to check that rows run
    without: tuple[str, ...] = ()  # parts of the names of contenders to leave out


@dataclass
class Outcome:
    """`values[metric][contender]`: less is better. Most metrics are seconds."""

    values: dict[str, dict[str, float]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why a contender has no value

    def peers(self, metric: str = "step") -> dict[str, float]:
        values = self.values.get(metric, {})
        return {name: value for name, value in values.items() if is_peer(name)}

    def speedup(self, against: tuple[str, ...] = (), metric: str = "step") -> float | None:
        """symopt beside the best of `against`, or of all peers."""
        values = self.values.get(metric, {})
        others = [values[name] for name in against or self.peers(metric) if name in values]
        return min(others) / values[SYMOPT] if others and SYMOPT in values else None


def is_peer(contender: str) -> bool:
    return contender != LIMIT and not contender.startswith(SYMOPT)


@dataclass(frozen=True)
class Faster:
    """symopt is at least `ratio` times as fast as the best of `against`, or of all peers."""

    ratio: float
    against: tuple[str, ...] = ()
    metric: str = "step"

    def reached(self, outcome: Outcome) -> float | None:
        return outcome.speedup(self.against, self.metric)

    def is_met(self, reached: float) -> bool:
        return reached >= self.ratio


@dataclass(frozen=True)
class AtMost:
    bound: float
    metric: str = "step"

    def reached(self, outcome: Outcome) -> float | None:
        return outcome.values.get(self.metric, {}).get(SYMOPT)

    def is_met(self, reached: float) -> bool:
        return reached <= self.bound


Target = Faster | AtMost


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Setup], Outcome]
    targets: tuple[Target, ...] = ()
