"""Timing contenders in turns, so that a noisy minute costs them all the same."""

import gc
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping

from benchmarks.row import Outcome, Setup, is_peer

# A step that times itself returns its metrics, "step" among them. Any other result is ignored.
Step = Callable[[], object]
Contenders = Mapping[str, Callable[[], Step]]

_ROUNDS = 11
_LEAST_ROUNDS = 3
_SECONDS_A_TURN = 0.015
_SECONDS_A_CONTENDER = 0.4  # after which one that is far behind stops
_FAR_BEHIND = 2.5


def race(contenders: Contenders, setup: Setup, always_lead_in: bool = False) -> Outcome:
    """The median of each metric, and as "first" the time to build and take the first step.

    With `always_lead_in` even a long step is timed only right after one of its own, so that it
    pays for whatever that one left behind.
    """
    outcome = Outcome({"first": {}})
    steps: dict[str, Step] = {}
    for name, build in contenders.items():
        if any(part.lower() in name.lower() for part in setup.without):
            continue
        try:
            start = time.perf_counter()
            step = build()
            step()
            outcome.values["first"][name] = time.perf_counter() - start
            steps[name] = step
        except Exception as error:
            if not is_peer(name):
                traceback.print_exc()
            outcome.missing[name] = reason(error)

    gc.collect()
    gc.freeze()  # or one contender's garbage would have the collector walk another's objects
    samples: dict[str, list[dict[str, float]]] = defaultdict(list)
    spent: dict[str, float] = defaultdict(float)
    for number in range(1 if setup.quick else _ROUNDS):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            if number >= _LEAST_ROUNDS and _has_had_enough(name, samples, spent[name]):
                continue
            if not setup.on_gpu:
                wait_for_idle_threads()
            start = time.perf_counter()
            samples[name] += _turn(steps[name], always_lead_in)
            spent[name] += time.perf_counter() - start
    for name, taken in samples.items():
        for metric in taken[0]:
            median = statistics.median(sample[metric] for sample in taken)
            outcome.values.setdefault(metric, {})[name] = median
    return outcome


def reason(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _turn(step: Step, always_lead_in: bool) -> list[dict[str, float]]:
    """A short step is repeated, without the first, which wakes threads and fills caches."""
    deadline = time.perf_counter() + _SECONDS_A_TURN
    taken = [_sample(step)]
    if always_lead_in or time.perf_counter() < deadline + _SECONDS_A_TURN:
        taken = [_sample(step)]
        while time.perf_counter() < deadline:
            taken.append(_sample(step))
    return taken


def _sample(step: Step) -> dict[str, float]:
    start = time.perf_counter()
    result = step()
    elapsed = time.perf_counter() - start
    return result if isinstance(result, dict) and "step" in result else {"step": elapsed}


def _has_had_enough(name: str, samples: dict[str, list[dict[str, float]]], spent: float) -> bool:
    best = {other: min(sample["step"] for sample in taken) for other, taken in samples.items()}
    is_far_behind = best[name] > _FAR_BEHIND * min(best.values())
    return spent > _SECONDS_A_CONTENDER * (1 if is_far_behind else 3)


def wait_for_idle_threads() -> None:
    """The last contender's workers spin for a while, and would take cores from the next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)  # longer than a scheduler tick, at which other threads are accounted
        if time.process_time() - used < 0.001:
            return
