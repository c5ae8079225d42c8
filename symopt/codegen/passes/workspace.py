"""Tensors go through a deep rule a few at a time, so that their temporaries share one workspace.

Whatever several tensors wait for, such as a global norm, keeps its stage. The work that belongs to
one tensor alone, its stores included, then moves to the stages of its turn.
"""

import bisect
import heapq
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from symopt.codegen.passes.body import Binding, Body, Place
from symopt.codegen.passes.dataflow import STAGE_STRIDE
from symopt.codegen.passes.fusion import Fusion
from symopt.codegen.passes.library_calls import LibraryCall
from symopt.codegen.target import Target
from symopt.graph.lengths import is_batched, monomial
from symopt.graph.node import Node
from symopt.graph.tensor import weight_of

_LARGEST_TENSORS = 4  # the workspace is at most this many times the largest tensor
_SPARE = 16  # a sixteenth of the largest tensor is left for partial results
_ALIGNMENT = 64

Work = Binding | LibraryCall
Owner = Node | None  # None stands for several tensors


class Workspace(NamedTuple):
    size: int
    offsets: dict[Place, int]


class _Task(NamedTuple):
    work: Work
    reads: list[Place]
    writes: list[Place]


def take_turns(
    passes: list[tuple[Body, Binding]],
    calls: list[LibraryCall],
    fusion: Fusion,
    target: Target,
) -> Workspace:
    """Moves stages, unless all temporaries fit the limit at once."""
    if not fusion.temporaries:
        return Workspace(0, {})
    works: list[Work] = [*(binding for _, binding in passes), *calls]
    tensors = (p.node for work in works for p in work.places if p.kind in ("variable", "input"))
    largest = max((size_in_bytes(x) for x in tensors if not is_batched(x.size)), default=0)
    limit = max(_LARGEST_TENSORS * largest, target.least_workspace)
    largest_buffer = target.largest_buffer
    by_turn = any(call.routine.turn is not None for call in calls)
    sizes = shared_slots(works)[1].values()
    if sum(size for size in sizes if not is_batched(size)) <= limit and not by_turn:
        return Workspace(0, {})
    tasks = [_task(*each) for each in passes] + [_Task(c, c.reads, c.writes) for c in calls]
    tasks.sort(key=lambda task: -task.work.stage)
    deep = {owner for owner, own in _owned(tasks, fusion, set()).items() if _is_deep(own)}
    owned = _owned(tasks, fusion, deep)
    owned.pop(None, None)
    span = tasks[0].work.stage // STAGE_STRIDE * STAGE_STRIDE + 2 * STAGE_STRIDE
    layouts = {owner: _layout(own) for owner, own in reversed(owned.items()) if owner in deep}
    turns = _agreed_turns(owned)
    agreed = {owner for turn in turns for owner in turn}
    others = {owner: layout for owner, layout in layouts.items() if owner not in agreed}
    turns += _turns(others, min(limit - largest // _SPARE, largest_buffer or limit))
    size = 0
    offsets: dict[Place, int] = {}
    for turn in turns:
        used = 0
        for layout in (layouts[owner] for owner in turn):
            if layout.size <= (largest_buffer or layout.size):
                offsets |= {place: used + offset for place, offset in layout.offsets.items()}
                used += layout.size
        size = max(size, used)
    # The others go last, since any turn may read the old value of state that all tensors share.
    turns.append([owner for owner in owned if owner not in deep])
    for number, turn in enumerate(turns, 1):
        for work in (work for owner in turn for work in owned[owner]):
            work.stage = (work.stage if work.stage >= 0 else -STAGE_STRIDE) + number * span
    return Workspace(size, offsets)


def _is_deep(works: list[Work]) -> bool:
    return any(place.kind == "temporary" for work in works for place in work.places)


def _agreed_turns(owned: dict[Owner, list[Work]]) -> list[list[Owner]]:
    """Where ranks work together the graph names the turns, since shards differ in size."""
    turns: dict[int, list[Owner]] = {}
    for owner, works in owned.items():
        named = [work.routine.turn for work in works if isinstance(work, LibraryCall)]
        if numbers := [turn for turn in named if turn is not None]:
            turns.setdefault(min(numbers), []).append(owner)
    return [turns[number] for number in sorted(turns)]


def _turns(layouts: Mapping[Owner, Workspace], limit: int) -> list[list[Owner]]:
    turns: list[list[Owner]] = []
    used = limit
    for owner in sorted(layouts, key=lambda owner: -layouts[owner].size):
        if used + layouts[owner].size > limit or not turns:
            turns.append([])
            used = 0
        turns[-1].append(owner)
        used += layouts[owner].size
    return turns


def _task(body: Body, binding: Binding) -> _Task:
    reads = [binding.places[k] for each in body.instructions for k in each.reads]
    return _Task(binding, reads, [binding.places[store.operand] for store in body.stores])


def _owned(tasks: list[_Task], fusion: Fusion, deep: set[Owner]) -> dict[Owner, list[Work]]:
    """The work of each tensor, given the tasks from last to first.

    Reading a variable that a tensor in `deep` stores is work that this tensor waits for.
    """
    waiting: dict[tuple[str, Node], set[Owner]] = {}  # by memory, the owners of its readers
    for node in fusion.exchanges:
        waiting["reduced", node.args[0]] = {None}
    writer: dict[Node, Owner] = {}
    owned: dict[Owner, list[Work]] = {}
    for work, reads, writes in tasks:
        owners: set[Owner] = set()
        for kind, node, _ in writes:
            if kind in ("output", "readback"):
                owners.add(fusion.flow.family.get(node, node))
            owners |= waiting.get((kind, node), set())
        if stored := [place.node for place in writes if place.kind == "variable"]:
            owners = {weight_of(stored[0])}  # nothing waits for the last stage
        else:
            old = (place.node for place in reads if place.kind == "variable")
            owners |= {writer[node] for node in old if node in writer} & deep
        if isinstance(work, LibraryCall) and work.routine.is_collective:
            owners = {None} if work.routine.turn is None else owners
        owner = next(iter(owners)) if len(owners) == 1 else None
        writer |= dict.fromkeys(stored, owner)
        for kind, node, _ in reads:
            source = fusion.term_of.get(node, (node,))[0] if kind == "partials" else node
            waiting.setdefault((kind, source), set()).add(owner)
        owned.setdefault(owner, []).append(work)
    return owned


def _layout(works: Iterable[Work]) -> Workspace:
    """Largest first, each temporary of a fixed size takes the lowest gap that lasts its life."""
    lives = {p: life for p, life in _lives(works).items() if not is_batched(p.node.size)}
    spans: dict[Place, tuple[int, int]] = {}
    by_stage: dict[int, list[tuple[int, int]]] = {}
    for place in sorted(lives, key=lambda place: -size_in_bytes(place.node)):
        size, start = -(-size_in_bytes(place.node) // _ALIGNMENT) * _ALIGNMENT, 0
        for begin, end in sorted({x for stage in lives[place] for x in by_stage.get(stage, ())}):
            if begin >= start + size:
                break
            start = max(start, end)
        spans[place] = start, start + size
        for stage in lives[place]:
            by_stage.setdefault(stage, []).append(spans[place])
    size = max((end for _, end in spans.values()), default=0)
    return Workspace(size, {place: start for place, (start, _) in spans.items()})


def _lives(works: Iterable[Work]) -> dict[Place, range]:
    """The stages from each temporary's writer to its last reader, in the order of the writers."""
    lives: dict[Place, range] = {}
    for work in sorted(works, key=lambda work: work.stage):
        for place in work.places:
            if place.kind in ("temporary", "snapshot"):
                first = lives[place].start if place in lives else work.stage
                lives[place] = range(first, work.stage + 1)
    return lives


def shared_slots(
    works: Iterable[Work], placed: Container[Place] = ()
) -> tuple[dict[Place, Place], dict[Place, int]]:
    """A temporary takes the memory of one whose last reader's stage is over.

    Returns the slot of each that is not yet `placed`, named by its first user, and their sizes.
    """
    stages = {place: life for place, life in _lives(works).items() if place not in placed}
    slots: dict[Place, Place] = {}
    sizes: dict[Place, int] = {}
    busy: list[tuple[int, int, Place]] = []
    free: dict[int, list[tuple[int, int, Place]]] = {}  # by power of the batch size, ascending
    for number, (place, used) in enumerate(stages.items()):
        while busy and busy[0][0] < used[0]:
            _, order, slot = heapq.heappop(busy)
            factor, power = monomial(sizes[slot])
            bisect.insort(free.setdefault(power, []), (factor, order, slot))
        factor, power = monomial(size := size_in_bytes(place.node))
        slot, held = place, -1
        if spare := free.get(power):
            held, _, slot = spare.pop(min(bisect.bisect(spare, (factor,)), len(spare) - 1))
        if held < factor:
            sizes[slot] = size
        slots[place] = slot
        heapq.heappush(busy, (used[-1], number, slot))
    return slots, sizes


def size_in_bytes(node: Node) -> int:
    return node.size * node.dtype.itemsize
