"""Finds the ranks that have done nothing for too long, and tells whether all have stopped."""

import logging
import re
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from rankfilter.read.merge.numbers import masked
from rankfilter.read.record import level_number, seconds
from rankfilter.read.status import pace
from rankfilter.read.status.behind import kind_of_step
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.waits import odd_ones

_LONG_WORK = re.compile(r"(?i)\b(?:saving|checkpointing|evaluating|validating|compiling|uploading|downloading)\b")
_LONG_WORK_SECONDS = 120.0  # The limit at least, if some rank's last line announces such work.


@dataclass
class Silence:
    ranks: dict[Rank, float] = field(default_factory=dict)  # For how many seconds.
    is_everyones: bool = False
    different: list[Rank] = field(default_factory=list)  # Then, those that are not where the others are.
    behind: dict[Rank, int] = field(default_factory=dict)  # And of those, the ones at an earlier step.


def silence_among(job: Job, ages: dict[Rank, float], now: float) -> Silence:
    """`ages` are those of the last lines of one role's running ranks."""
    limits = pace.limits_of(list(ages))
    stepless = [rank for rank, limit in limits.items() if _since_last_step(rank, ages, now) > limit]
    if not stepless:
        return Silence()
    history, usual_limit = pace.history_of(job, stepless), statistics.median(limits.values())
    has_long_work = any(_LONG_WORK.search(line.message) for rank in ages for line in rank.state.lines[-1:])
    least = max(history.limit, _LONG_WORK_SECONDS if has_long_work else 0)
    idle = {rank: _idle_time(rank, ages, now, history) for rank in ages}
    is_over = {rank: idle[rank] > max(least, limits.get(rank, usual_limit)) for rank in ages}
    quiet = {rank: idle[rank] for rank in stepless if is_over[rank]}
    others = [rank for rank in ages if not is_over[rank]]
    if not quiet:
        return Silence()
    if working := list(filter(_logs_more_than_warnings, others)):
        go_on = any(_since_last_step(rank, ages, now) <= usual_limit for rank in working if rank.steps)
        may_wait = len(quiet) >= len(working)
        # At the others' step, it only has a slow clock if they go on. And many ranks may wait for the work of a few.
        return Silence({r: age for r, age in quiet.items() if not ((go_on or may_wait) and _is_level(r, working))})
    different = others or _different(list(quiet), list(ages))
    last = max((rank.step for rank in quiet if rank.step is not None), default=0)
    behind = {rank: last - rank.step for rank in different if rank.step is not None and rank.step < last}
    return Silence(quiet, True, different, behind)


def _since_last_step(rank: Rank, ages: dict[Rank, float], now: float) -> float:
    times = [seconds(line.time) for line in rank.state.progress[-1:] if line.time]
    return now - times[0] if times else ages[rank]


def _idle_time(rank: Rank, ages: dict[Rank, float], now: float, history: pace.History) -> float:
    """A line that a timer writes, such as the memory in use, shows no work. It came between the steps too."""
    since_step, texts = _since_last_step(rank, ages, now), [masked(line.message) for line in rank.state.lines]
    only_repeats = len(texts) > 2 and len(set(texts)) == 1 and since_step > pace.WITHOUT_A_PACE
    return since_step if only_repeats or not history.routine.isdisjoint(texts[-1:]) else ages[rank]


def _logs_more_than_warnings(rank: Rank) -> bool:
    """One that doesn't is in a loop of retries."""
    return any(level_number(line.level) < logging.WARNING for line in rank.state.lines[-3:])


def _is_level(rank: Rank, working: list[Rank]) -> bool:
    """Whether it is at the step of those ranks, as far as their steps can be compared."""
    comparable = [r for r in working[:64] if r.steps and (not rank.steps or kind_of_step(r) == kind_of_step(rank))]
    stride, _ = pace.stride_of(rank) or (1, 0.0)
    if not comparable:
        return len(working) == 1 or not any(other.steps for other in working)
    return (rank.step or 0) + stride >= statistics.median_low(other.steps[-1][0] for other in comparable)


def _different(quiet: list[Rank], everyone: list[Rank]) -> list[Rank]:
    """The few that differ: by their stacks if those are known, or else by their step or their last line."""
    ways: list[tuple[list[Rank], Callable[[Rank], Hashable]]] = [
        ([rank for rank in everyone if rank.answered_frames], lambda rank: tuple(rank.answered_frames)),
        (quiet, lambda rank: rank.step),
        (quiet, lambda rank: masked(rank.last_line.message) if rank.last_line else ""),
    ]
    for ranks, place_of in ways:
        if ranks and (odd := odd_ones({rank: place_of(rank) for rank in ranks})[0]):
            return odd
    steps = sorted((rank for rank in quiet if rank.step is not None), key=lambda rank: rank.step or 0)
    return steps[:1] if len(steps) > 1 and steps[0].step != steps[1].step else []
