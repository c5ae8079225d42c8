"""The base class of every optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from symopt.errors import GraphError, SettingError
from symopt.graph.graph import Graph, graph_of
from symopt.graph.node import Node
from symopt.graph.outer import thin_if_cheaper
from symopt.graph.storage import ROUNDINGS, STATE_DTYPES
from symopt.optimizers.config import prepare_config, write_config
from symopt.optimizers.declarations import DTypeOption, Hyper, Option, tensor_name
from symopt.optimizers.groups import Grouped
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.pipeline import build_updates
from symopt.optimizers.scope import Scope
from symopt.symbolic.autodiff import grad, trainable
from symopt.symbolic.equations import Equations

Variables = Node | str | Iterable[Node | str]

_ENTRY_POINTS = {"make": "_enter_make", "make_multiple": "_enter_make_multiple"}


class Updates(list[Node]):
    """The new weights. `pairs` has each weight with its gradient, as it is before transforms."""

    def __init__(self, updates: Iterable[Node], pairs: Iterable[tuple[Node, Node]]) -> None:
        super().__init__(updates)
        self.pairs = list(pairs)


def _looked_up(variables: Variables, graph: Graph) -> list[Node]:
    return list(map(graph.lookup, [variables] if isinstance(variables, Node | str) else variables))


def _holds_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(getattr(item, "shape", ()) or isinstance(item, Mapping) for item in value)
    return isinstance(value, Iterator)


def require_optimizer(label: str, value: object) -> None:
    if isinstance(value, Optimizer):
        return
    if isinstance(value, type) and issubclass(value, Optimizer):
        given = f"the class itself: call it, as in {value.__name__}()"
    elif isinstance(value, str):
        given = f"{value!r}: so.create makes one by name"
    else:
        given = f"of type {type(value).__name__}"
    raise SettingError(f"{label} must be an optimizer such as so.Adam(), but is {given}.")


class Optimizer(Grouped):
    """The base of every rule. A subclass declares `Hyper` and `Option` attributes, and `make`.

    Every optimizer also takes `maximize`, which negates gradients before anything else sees them,
    and `step_variable`, an integer variable of the graph to use as the global step. `state_dtype`
    narrows its state, `rounding` says how a 16-bit weight keeps small updates, and `seed` keys the
    noise of stochastic rounding.
    """

    lr = Hyper()
    maximize = Option(False, common=True)
    step_variable = Option(None, parse=tensor_name, per_weight=False)
    state_dtype = DTypeOption("float32", choices=STATE_DTYPES, common=True)
    rounding = Option("stochastic", choices=ROUNDINGS, common=True)
    seed = Option(0, within="[0, 4294967295]", common=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._refuse_unused("make", "make_multiple", Optimizer)
        if "make_multiple" in vars(cls) and "joint" not in vars(cls):
            cls.joint = True

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            # Callers of `opt.make` get the pipeline. The class keeps the rule as it was written,
            # which is what the pipeline, `super().make` and `Adam.make(self, ...)` call.
            return object.__getattribute__(self, _ENTRY_POINTS.get(name, name))

    def _check_positional(self, args: tuple[Any, ...]) -> None:
        if args and _holds_tensors(args[0]):  # as torch.optim's classes are called
            raise SettingError(
                f"so.{type(self).__name__} is only the rule, and takes no parameters. Give both to "
                "so.bind(rule, arrays) or symopt.torch.Optimizer(parameters, rule), or use a class "
                "of symopt.torch."
            )

    @classmethod
    def _is_positional(cls, name: str) -> bool:
        return name == "lr"  # frameworks disagree about the order of the others

    def make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        """Add the update of `weight` to `graph`, and return the new weight."""
        raise NotImplementedError(f"{type(self).__name__} must implement make.")

    def make_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        """`make` for many weights. Override it for a rule in which tensors interact."""
        return [self.make(weight, grad, graph) for weight, grad in zip(weights, grads, strict=True)]

    def _enter_make(self, weight: Node, grad: Node, graph: Graph) -> Node:
        if self._is_building(graph) and graph.scope.is_running(self):
            return type(self).make(self, weight, grad, graph)
        return self._enter_make_multiple([weight], [grad], graph)[0]

    def _enter_make_multiple(
        self, weights: Sequence[Node], grads: Sequence[Node], graph: Graph
    ) -> list[Node]:
        if self._is_building(graph):
            scope: Scope = graph.scope
            if scope.is_running(self):
                return type(self).make_multiple(self, weights, grads, graph)
            return scope.dispatch(self, weights, grads)
        updates = self._build(weights, grads, graph)
        graph.optimizers[self] = None
        return updates

    def _is_building(self, graph: Graph) -> bool:
        scope = getattr(graph, "scope", None)  # the pipeline refuses what is no graph
        return scope is not None and self in scope.rules

    def minimize(
        self, loss: Node, variables: Variables | None = None, exclude: Variables = ()
    ) -> Updates:
        """Add the gradients of the scalar `loss` to its graph, and the updates that use them.

        `variables` are those to train, by default all that `loss` has a gradient by, and `exclude`
        those to leave out. Both take nodes or names.
        """
        reached, graph = trainable(loss), graph_of(loss)
        chosen = reached if variables is None else _looked_up(variables, graph)
        left_out = set(_looked_up(exclude, graph))
        weights = [weight for weight in dict.fromkeys(chosen) if weight not in left_out]
        if not weights:
            raise GraphError(f"There is no variable to train for the loss {loss!r}.")
        grads = list(map(thin_if_cheaper, grad(loss, weights)))
        return Updates(self.make_multiple(weights, grads, graph), zip(weights, grads, strict=True))

    def _build(self, weights: Iterable[Node], grads: Iterable[Node], graph: Graph) -> list[Node]:
        return build_updates(self, weights, grads, graph)

    def hyper(self, weight: Node | None, graph: Graph) -> Hypers:
        return Scope.of(self, graph).hypers(self, weight)

    def global_step(self, graph: Graph) -> Node:
        """The variable that counts the steps taken, and that schedules read."""
        return Scope.of(self, graph).global_step()

    def config(self) -> dict[str, Any]:
        """Every current setting and group, as JSON data that `so.create` accepts."""
        return write_config(self)

    def prepare_config(self, config: Mapping[str, Any]) -> Callable[[], None]:
        """Check that `config` fits, and return a function that loads it and cannot fail."""
        return prepare_config(self, config)

    def load_config(self, config: Mapping[str, Any]) -> None:
        """Take all settings from a `config()` of the same kind of optimizer, or change nothing."""
        self.prepare_config(config)()

    def equations(self) -> Equations:
        """The update of a weight in no group: text when printed, LaTeX in a notebook."""
        graph = Graph()
        weight, grad = graph.zeros((2, 3), name="<weight>"), graph.input((2, 3), name="<grad>")
        self._add_named_tensors(weight, graph)
        return Equations([self.make(weight, grad, graph)])

    def _add_named_tensors(self, weight: Node, graph: Graph) -> None:
        """Stand-ins, in the graph of `equations`, for the user's tensors that options name."""
        if self.step_variable is not None:
            graph.variable(0, name=self.step_variable)

    def _repr_latex_(self) -> str:
        return self.equations()._repr_latex_()
