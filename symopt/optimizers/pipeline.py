"""What happens around every rule: checks, transforms, frozen weights and the global step."""

from __future__ import annotations

import functools
import graphlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from symopt.errors import GraphError
from symopt.graph.collector import without_collection
from symopt.graph.graph import Graph, for_count, graph_of
from symopt.graph.indexing import row_lists
from symopt.graph.node import FLOAT64, Node, all_of, as_node, cast, is_flag, unwrap
from symopt.graph.storage import Storage
from symopt.optimizers.groups import Grouped
from symopt.optimizers.hypers import Hypers
from symopt.optimizers.journal import Journal
from symopt.optimizers.scope import Scope
from symopt.optimizers.stages import Constraint, Regularizer, Transform, WeightTransform

_INHERITED: Any = object()


@without_collection
def build_updates(
    optimizer: Grouped,
    weights: Iterable[Node],
    grads: Iterable[Node],
    graph: Graph,
    before: Sequence[Transform] = (),
    after: Sequence[WeightTransform] = (),
) -> list[Node]:
    scope = Scope.of(optimizer, graph)
    pairs = _checked_pairs(weights, grads, graph)
    hypers = {weight: scope.hypers(optimizer, weight) for weight in pairs}
    stored = {
        weight: _stored(weight, grad, hypers[weight])
        for weight, grad in pairs.items()
        if not hypers[weight].configured("frozen", False)
    }
    live = {seen: _prepare(w, pairs[w], hypers[w]) for w, seen in stored.items()}
    users = _transform_users({seen: hypers[w] for w, seen in stored.items()}, before)
    rules = list(dict.fromkeys(rule for weight in live for rule in scope.route(weight).rules))
    _refuse_split(scope, live, [*rules, *users])
    journal = Journal(graph)
    with scope.building([*users, *rules, *after]):
        _transform(live, users, journal)
        journal.start_stage(live)
        updates = _apply_rule(scope, live)
        for stage in after:
            journal.finish_stage(live)
            for weight, new in updates.items():
                updates[weight] = _checked_update(stage, weight, stage.follow(new, graph))
        journal.finish_stage(live)
    others = journal.left_out_of(updates.values())
    results = [updates[stored[w]] if w in stored else graph.update(w, w) for w in pairs]
    step = scope.global_step()
    flags = for_count(step, tuple(journal.flags))
    advance = graph.update(step, step + 1, where=all_of(graph, flags) if flags else None)
    # What belongs to none of these weights runs with any of them.
    own = [others.pop(graph.lookup(weight), ()) for weight in pairs]
    shared = graph.carry(advance, itertools.chain.from_iterable(others.values()))
    return [graph.carry(new, [shared, *more]) for new, more in zip(results, own, strict=True)]


def _stored(weight: Node, grad: Node, h: Hypers) -> Node:
    """The weight as rules see it. This runs before any stage makes state for it."""
    sparse = any(map(row_lists, grad.conditions))
    return graph_of(weight).store_as(weight, Storage(h.state_dtype, h.rounding, h.seed, sparse))


def _prepare(weight: Node, grad: Node, h: Hypers) -> Node:
    if weight.precision == FLOAT64:
        grad = cast(grad, FLOAT64)
    return -grad if h.maximize else grad


def _checked_pairs(
    weights: Iterable[Node], grads: Iterable[Node], graph: Graph
) -> dict[Node, Node]:
    if isinstance(weights, Node) or isinstance(grads, Node):
        raise GraphError("make_multiple takes lists of weights and gradients; make takes one each.")
    weights, grads = list(weights), list(grads)
    if len(weights) != len(grads):
        raise GraphError(f"Got {len(weights)} weights but {len(grads)} gradients.")
    seen: set[Node] = set()
    for weight, grad in zip(weights, grads, strict=True):
        if not isinstance(weight, Node) or not isinstance(grad, Node):
            raise GraphError(
                f"A weight and its gradient are nodes, not {type(weight).__name__} and "
                f"{type(grad).__name__}: make them with graph.variable and graph.input."
            )
        variable = graph.lookup(weight)
        if variable in seen:
            raise GraphError(f"The weight {variable!r} is listed twice.")
        seen.add(variable)
        if weight.dtype.kind != "f" or grad.dtype.kind != "f":
            raise GraphError(f"The weight {weight!r} and its gradient {grad!r} must be floats.")
        if as_node(grad, graph).shape != weight.shape:
            raise GraphError(f"The gradient {grad!r} does not have the shape of {weight!r}.")
    return dict(zip(weights, grads, strict=True))


def _own_transforms(h: Hypers, shared: Sequence[Transform]) -> list[Transform]:
    """The chain's transforms, after the replacements that `configure` made for a weight."""
    transforms = list(shared)
    replacements = h.configured("transforms", _INHERITED)
    if replacements is not _INHERITED:
        transforms = [*(t for t in shared if t.whole_step), *replacements]
    for name, kind in (("constraint", Constraint), ("regularizer", Regularizer)):
        own = h.configured(name, _INHERITED)
        if own is not _INHERITED:
            places = [i for i, t in enumerate(transforms) if isinstance(t, kind)]
            places += [i for i, t in enumerate(transforms) if isinstance(t, Constraint)]
            place = places[0] if places else len(transforms)
            rest = [t for t in transforms[place:] if not isinstance(t, kind)]
            transforms = transforms[:place] + ([] if own is None else [own]) + rest
    return transforms


def _transform_users(
    hypers: dict[Node, Hypers], shared: Sequence[Transform]
) -> dict[Transform, list[Node]]:
    """The weights of each transform, in an order that suits every weight."""
    plans = {h: _own_transforms(h, shared) for h in dict.fromkeys(hypers.values())}
    order: graphlib.TopologicalSorter[Transform] = graphlib.TopologicalSorter()
    for plan in plans.values():
        for transform in plan:
            order.add(transform)
        for earlier, later in itertools.pairwise(plan):
            order.add(later, earlier)
    try:
        users: dict[Transform, list[Node]] = {transform: [] for transform in order.static_order()}
    except graphlib.CycleError as error:
        raise GraphError(
            f"{error.args[1][0]!r} is used twice for one weight, or in different orders for "
            "different weights. Make a second one."
        ) from None
    for weight, h in hypers.items():
        for transform in plans[h]:
            users[transform].append(weight)
    return users


def _refuse_split(scope: Scope, live: Iterable[Node], stages: Iterable[Any]) -> None:
    joint = next((stage for stage in stages if stage.joint), None)
    names = frozenset(weight.name for weight in live)
    if joint is None or not names:
        return
    if scope.joint_weights not in (None, names):
        raise GraphError(
            f"{type(joint).__name__} acts on all gradients together, but was already built for "
            "other weights of this graph. Pass all weights to one make_multiple."
        )
    scope.joint_weights = names


def _transform(
    grads: dict[Node, Node], users: dict[Transform, list[Node]], journal: Journal
) -> None:
    """Replace `grads` by their transforms."""
    graph = journal.graph
    for transform, weights in users.items():
        given = {weight: grads[weight] for weight in weights}
        start = len(graph.history)
        journal.start_stage(given)
        results = transform.transform_multiple(weights, list(given.values()), graph)
        for (weight, grad), result in zip(given.items(), results, strict=True):
            if not isinstance(result, Node) or result.shape != weight.shape:
                raise GraphError(f"{transform!r} gave {result!r} as the gradient of {weight!r}.")
            # A result that was reshaped, or not computed from `grad`, still covers the same rows.
            lost = [c for c in grad.conditions if c not in result.conditions]
            grads[weight] = functools.reduce(graph.when, lost, result)
        journal.finish_stage(given, transform)
        if transform.whole_step:
            known = {condition for grad in given.values() for condition in grad.conditions}
            journal.add_flags(
                [c for c in results[0].conditions if is_flag(c) and c not in known], start
            )


def _apply_rule(scope: Scope, grads: dict[Node, Node]) -> dict[Node, Node]:
    results = scope.dispatch(scope.optimizer, list(grads), list(grads.values()))
    pairs = zip(grads, results, strict=True)
    return {w: _checked_update(scope.route(w).rules[0], w, new) for w, new in pairs}


def _checked_update(stage: object, weight: Node, new: object) -> Node:
    if not isinstance(new, Node) or unwrap(new).op != "assign" or new.name != weight.name:
        raise GraphError(
            f"{type(stage).__name__} gave {new!r} for {weight!r}; a rule returns "
            "graph.update(weight, ...), and a later stage that or what it was given."
        )
    return new
