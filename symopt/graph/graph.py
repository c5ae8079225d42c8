"""The graph: a description of variables and their updates, with no device and no buffers."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from symopt.errors import GraphError, StructureError, near_matches
from symopt.graph import reductions
from symopt.graph.elementwise import elementwise, raised
from symopt.graph.functions import not_equal, where
from symopt.graph.layout import reshape, transpose
from symopt.graph.node import (
    BOOL,
    FLOAT32,
    FLOAT64,
    Assignment,
    Node,
    Operand,
    Tier,
    all_of,
    as_node,
    broadcasts_to,
    cast,
    derive,
    intern,
    is_flag,
    joint_conditions,
    reachable,
    row_shape,
    unwrap,
)
from symopt.graph.operators import Functions
from symopt.graph.products import matmul
from symopt.graph.ranks import Spread
from symopt.graph.settings import Assumption, Cell, Setting
from symopt.graph.slices import subscript
from symopt.graph.state import Owner, States
from symopt.graph.tensor import weight_of

_FUNCTIONS = Functions(
    elementwise, raised, matmul, subscript, reshape, transpose, reductions.sum, reductions.mean
)


class Graph(States):
    """Describes a step: variables, inputs and the expressions that update them.

    A graph has no device and no memory; a `Runtime` runs it. A mistake raises `GraphError` on
    the line that makes it. The dicts `variables` and `inputs` hold its tensors by name.
    """

    def __init__(self) -> None:
        super().__init__(_FUNCTIONS)
        self.exposures: dict[str, dict[Node | None, Node]] = {}
        self.assumptions: dict[Hashable, Assumption] = {}
        # Run before compiling, for what can be judged only on the finished graph.
        self.checks: dict[Hashable, Callable[[], None]] = {}
        self.optimizers: dict[Any, None] = {}  # those that have built updates here
        self.scope: Any = None  # that of the optimizer which is building updates at present
        self.history: list[Node] = []  # every `assign`, each time that it was asked for
        # By weight, the conditions of a gradient that covers some rows, while a stage works on it.
        self.masked_gradients: dict[Node, tuple[Node, ...]] = {}
        self._companion_updates: dict[Node, Node] = {}  # by the update of their weight

    def update(
        self,
        variable: Node,
        value: Operand,
        state: Mapping[Node, Operand] | None = None,
        *,
        where: Node | None = None,
    ) -> Node:
        """Make `value` the next value of `variable`, and return a node for that new value.

        `state` maps further variables to their next values, which are stored along with it.

        `where` is a flag, or a mask with one boolean for each row. To update a variable twice in
        one step, pass the node that the first update returned as `variable`.
        """
        weight = self._target(variable)
        if state and variable in state:
            raise GraphError(f"{weight!r} has two values in one update.")
        counts = {v: new for v, (_, new) in self._counts.get(weight, {}).items()}
        values = {variable: value, **counts, **(state or {})}
        if self.scope is None and weight in self._first_values:  # else the pipeline stores them
            known = {*map(self._target, values), *(a.assignment.variable for a in self.history)}
            values |= {
                v: new for v, (_, new) in self._first_values[weight].items() if v not in known
            }
        nodes = {target: as_node(new, self) for target, new in values.items()}
        if where is not None:
            nodes[variable] = self.when(nodes[variable], where, like=weight)
        conditions = joint_conditions(nodes.values())
        masked = self.masked_gradients.get(weight_of(weight), ())
        if any(c.op == "present" and c in conditions for c in masked):
            conditions = tuple(dict.fromkeys(conditions + masked))  # reshaping drops masks
        if len(nodes) == 1 and nodes[variable] is variable:
            return self._assign(variable, variable, conditions)
        companion = self._companion(weight)
        if companion is not None:
            remainder = self._storage_of(weight).remainder(weight, cast(nodes[variable], FLOAT32))
            nodes[self._companion_updates.get(unwrap(variable), companion)] = remainder
        nodes = self._with_noise(weight, nodes, advance=unwrap(variable).op != "assign")
        assignments = {
            target: self._assign(
                target, new, for_count(target, conditions) if target in counts else conditions
            )
            for target, new in nodes.items()
        }
        first, *others = assignments.values()
        if companion is not None:
            self._companion_updates[first] = next(
                a for a in others if a.assignment.variable is companion
            )
        self._counts.pop(weight, None)
        if self.scope is None:
            self._first_values.pop(weight, None)
        return self.carry(first, others)

    def update_implied(
        self, grads: Mapping[Node, Node], since: int, owner: Owner | None = None
    ) -> None:
        """Advance the counts and store the first values that no update in `history[since:]` has.

        It covers the state of `owner`, by default of anyone, for the weights in `grads`. Each
        changes on the steps and rows that its weight's gradient covers, and shared state on all.
        """
        if not self._counts and not self._first_values:
            return
        last = {assign.assignment.variable: assign for assign in self.history[since:]}
        covering = {self._target(weight): [grad] for weight, grad in grads.items()}
        for weight, grad in [*covering.items(), (None, [])]:
            for implied in (self._counts, self._first_values):
                own = implied.get(weight, {})
                for variable in [v for v, (by, _) in own.items() if owner in (None, by)]:
                    _, new = own.pop(variable)
                    conditions = for_count(variable, joint_conditions([*grad, new]))
                    if variable not in last:
                        self._assign(variable, new, conditions)
                    elif implied is self._first_values:
                        self._keep_first_value(last[variable], new, conditions)

    def _keep_first_value(self, update: Node, first: Node, conditions: tuple[Node, ...]) -> None:
        """State must start at its first step, even if its `update` does not happen in that one."""
        if any(c not in conditions for c in update.assignment.conditions):
            self._assign(update, where(not_equal(update, update), first, update), conditions)

    def undo(self, assign: Node, flag: Node) -> Node:
        """A further update that, where `flag` holds, keeps the value from before the step."""
        value, undone = assign.assignment.variable, assign.args[1]
        if undone.op == "keyed":  # the last update of a variable says how it is rounded
            value = derive("keyed", (value, *undone.args[1:]))
        return self._assign(assign, value, (flag,))

    def distribute(self, tensors: Iterable[Node], spread: Spread) -> None:
        """Say how a weight and its gradient lie across processes, before any rule sees them."""
        self.spreads.update({as_node(tensor, self): spread for tensor in tensors})

    def when(self, value: Node, condition: Node, like: Node | None = None) -> Node:
        """Return `value`, such that updates computed from it act only where `condition` holds.

        `condition` is a boolean scalar, or a mask with one boolean for each row.
        """
        like = value if like is None else like
        condition = as_node(condition, self)
        rows = row_shape(like.shape)
        if condition.shape == like.shape[:1]:
            condition = reshape(condition, rows)
        if condition.dtype != BOOL or condition.shape not in ((), rows, like.shape):
            raise GraphError(
                f"The condition on {like!r} must be a boolean flag, or one boolean for each row "
                f"or element, but is {condition!r}."
            )
        conditions = tuple(dict.fromkeys((*joint_conditions([value, condition]), condition)))
        return derive("when", (value, condition), conditions=conditions)

    def carry(self, value: Node, updates: Iterable[Node]) -> Node:
        """Return `value` as a node that also runs `updates` in any step that uses it."""
        carried = tuple(as_node(update, self) for update in updates)
        return derive("carry", (value, *carried)) if carried else value

    def hyper(self, setting: Setting, position: int | None = None) -> Node:
        """The scalar in `setting`, or at `position` in it, as it is at each step."""
        return intern(self, "hyper", (), Cell(setting, position), (), FLOAT64)

    def assume(self, setting: Setting, view: Callable[[Any], object]) -> None:
        """Record that the graph was built on `view(setting.value)`."""
        if (setting, view) not in self.assumptions:
            self.assumptions[setting, view] = Assumption(setting, view, setting.value)
            setting.views[view] = None

    def check_assumptions(self) -> None:
        for assumption in self.assumptions.values():
            if not assumption.holds():
                setting = assumption.setting
                raise StructureError(
                    f"{setting.name} was {assumption.built_with!r} when this graph was built and "
                    f"is now {setting.value!r}, which needs other kernels. Set it back, or build "
                    "a new graph; so.bind does that by itself."
                )

    def expose(self, name: str, node: Node, weight: Node | None = None) -> Node:
        """Offer `node` to `exposed`. It costs nothing unless it is made an output."""
        self.exposures.setdefault(name, {})[None if weight is None else self._target(weight)] = node
        return self.label(node, name)

    def exposed(self, name: str, weight: Node | None = None) -> Node:
        """A value that a rule offers, such as "grad_norm", to pass to `compile` as an output."""
        if name not in self.exposures:
            raise GraphError(f"No rule exposes {name!r}. {near_matches(name, self.exposures)}")
        offered = self.exposures[name]
        key = None if weight is None else self._target(weight)
        if key not in offered:
            scope = "the whole step" if None in offered else "some weights"
            asked = "the whole step" if weight is None else repr(weight)
            raise GraphError(f"{name!r} is exposed for {scope}, but not for {asked}.")
        return offered[key]

    def _assign(self, previous: Node, value: Node, conditions: tuple[Node, ...]) -> Node:
        variable = self._target(previous)
        if unwrap(previous).op == "refined":
            previous = variable
        if not broadcasts_to(value.shape, variable.shape):
            raise GraphError(f"Cannot update {variable!r} with a value of shape {value.shape}.")
        if variable.dtype.kind != "f" and value.dtype != variable.dtype:
            raise GraphError(f"Cannot update {variable!r} with a value of dtype {value.dtype}.")
        shape, dtype, precision = variable.shape, variable.dtype, variable.precision
        conditions = tuple([c for c in conditions if broadcasts_to(c.shape, shape)])
        args = (all_of(self, conditions), cast(value, dtype), previous)
        tier = max(args[0].tier, value.tier, previous.tier)
        # The new value exists whichever gradients were given, but a skipped step skips its users.
        flags = tuple(filter(is_flag, conditions))
        attr = Assignment(variable, conditions)
        assign = intern(self, "assign", args, attr, shape, dtype, tier, precision, flags)
        self.history.append(assign)
        return assign


def graph_of(node: Node) -> Graph:
    assert isinstance(node.graph, Graph)
    return node.graph


def for_count(count: Node, conditions: tuple[Node, ...]) -> tuple[Node, ...]:
    """Without the conditions that test `count` itself, which would stop it for good."""

    def tests_count(node: Node) -> bool:
        if node.tier is Tier.HOST:
            return count in reachable([node])
        return node.op in ("and", "or", "not") and any(map(tests_count, node.args))

    return tuple([c for c in conditions if not (is_flag(c) and tests_count(c))])
