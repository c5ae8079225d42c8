"""The keywords that `so.bind` and `symopt.torch.Optimizer` have in common."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from symopt.codegen.target import Target
from symopt.graph.graph import Graph
from symopt.nesting import leaves
from symopt.runtime.devices import NEAR_HOST_ARRAYS
from symopt.runtime.runtime import Runtime


@dataclass(frozen=True)
class Options:
    device: Any = None
    threads: int | None = None
    target: Target | str | None = None
    report: tuple[str, ...] = ()  # values exposed for each weight that a step returns
    duplicates: str | Mapping[str, str] = "sum"  # these two for all tables, or by name
    unlisted: str | Mapping[str, str] = "skip"

    @staticmethod
    def checked(
        device: Any, threads: int | None, target: Any, report: str | Iterable[str], *modes: Any
    ) -> "Options":
        names = (report,) if isinstance(report, str) else tuple(report)
        by_name: list[Any] = [dict(leaves(m)) if isinstance(m, Mapping) else m for m in modes]
        options = Options(device, threads, target, names, *by_name)
        for name in (*options.named_tables(), "a table"):
            duplicates: Any
            unlisted: Any
            duplicates, unlisted = options.sparse_modes(name)
            Graph().sparse_input(1, name=name, duplicates=duplicates, unlisted=unlisted)
        return options

    def named_tables(self) -> list[str]:
        modes = (self.duplicates, self.unlisted)
        return [name for mode in modes if isinstance(mode, Mapping) for name in mode]

    def sparse_modes(self, name: str) -> tuple[str, str]:
        duplicates, unlisted = self.duplicates, self.unlisted
        return (
            duplicates.get(name, "sum") if isinstance(duplicates, Mapping) else duplicates,
            unlisted.get(name, "skip") if isinstance(unlisted, Mapping) else unlisted,
        )

    def runtime(self, graph: Graph) -> Runtime:
        device = NEAR_HOST_ARRAYS if self.device is None else self.device
        return Runtime(graph, device, threads=self.threads, target=self.target)
