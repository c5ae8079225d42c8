"""Each rank compiles its own step, and all must then send their messages in the same order."""

import random
from dataclasses import dataclass

import pytest

import symopt as so
from symopt.codegen.plan import LaunchPlan
from symopt.graph.ranks import Spread

LENGTHS = (1, 2, 3, 5, 64, 64, 130, 700)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    collect = hand_out = share = staticmethod(print)  # nothing is run


def lowered(rule, shapes, ranks):
    graph, weights, grads = so.Graph(), [], []
    for rows, *rest in shapes:
        length = -(-rows // ranks.size)
        start = min(ranks.rank * length, rows)
        shard = (min(length, rows - start), *rest)
        weights.append(graph.zeros(shard))
        grads.append(graph.input(shard))
        spread = Spread(print, (rows, *rest), 0, start, ranks)
        graph.spreads[weights[-1]] = graph.spreads[grads[-1]] = spread
    return so.lower(graph, rule.make_multiple(weights, grads, graph), target="host")


def messages(program):
    """In the order in which they are sent."""
    plan = LaunchPlan(program)
    sent = [(each.before, "sums", len(each.nodes)) for each in plan.exchanges]
    for call in plan.calls:
        (node, *_), *_ = call.results
        if (routine := node.routine).is_collective:
            size = node.size if routine.turn is None else None
            sent.append((call.before, routine.name, routine.options, routine.turn, size))
    return [message for _, *message in sorted(sent, key=lambda each: each[0])]


@pytest.mark.parametrize("rule", [so.Muon, so.Shampoo, so.SOAP, so.Adafactor, so.Prodigy, so.LAMB])
def test_all_ranks_send_the_same_messages_in_the_same_order(rule, effort):
    for rng in map(random.Random, range(4 * effort**3)):
        shapes = [tuple(rng.choices(LENGTHS, k=rng.choice((1, 2, 2, 2, 3)))) for _ in range(4)]
        shapes += [(5, 4), (2, 7)]  # of which ranks hold two rows, one and none
        has_factors = rule in (so.Shampoo, so.SOAP)
        options = {"max_precondition_dim": rng.choice((100, 1000))} if has_factors else {}
        first, *others = (
            messages(lowered(so.chain(so.ClipByGlobalNorm(1.0), rule(**options)), shapes, ranks))
            for ranks in (Ranks(0, 3), Ranks(1, 3), Ranks(2, 3))
        )
        assert first
        assert others == [first, first], shapes


@pytest.mark.parametrize("rule", [so.Muon, so.Shampoo, so.SOAP])
def test_two_ranks_each_do_half_of_the_arithmetic(rule):
    alone, half = (lowered(rule(), [(256, 128)] * 2, Ranks(0, size)).cost for size in (1, 2))
    assert half.flops == pytest.approx(alone.flops / 2, rel=0.02)
