"""Finds the ranks that have done nothing for too long, and tells whether all have stopped."""

import logging
import math
import re
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from rankfilter.read.record import level_number, seconds
from rankfilter.read.status import pace
from rankfilter.read.status.behind import kind_of_step
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.waits import odd_ones
from rankfilter.signs.numbers import masked

_LONG_WORK = re.compile(r"(?i)\b(?:saving|checkpointing|evaluating|validating|compiling|uploading|downloading)\b")
_LONG_WORK_SECONDS = 120.0  # The limit at least, if some rank's last line announces such work.
_SAMPLED_RANKS = 64  # So many working ranks are enough to tell at which step they are.


@dataclass
class Silence:
    ranks: dict[Rank, float] = field(default_factory=dict)  # For how many seconds.
    is_everyones: bool = False
    different: list[Rank] = field(default_factory=list)  # Then, those that are not where the others are.
    behind: dict[Rank, int] = field(default_factory=dict)  # And of those, the ones at an earlier step.


def silence_among(job: Job, ages: dict[Rank, float], *, watched: bool) -> Silence:
    """`ages` are those of the last lines of one role's running ranks. If they are `watched` by their monitors, those
    would report a stall, and a job that has no pace of its own needs no limit.
    """
    limits = pace.limits_of(list(ages), math.inf if watched else pace.WITHOUT_A_PACE)
    stepless = [rank for rank, limit in limits.items() if _since_last_step(rank, ages) > limit]
    if not stepless:
        return Silence()
    habits, usual_limit = pace.habits_of(job, stepless), statistics.median(limits.values())
    least = max(habits.limit, _LONG_WORK_SECONDS if any(map(_announces_long_work, ages)) else 0)
    idle = {rank: _idle_time(rank, ages, habits) for rank in ages}
    is_over = {rank: idle[rank] > max(least, limits.get(rank, usual_limit)) for rank in ages}
    quiet = {rank: idle[rank] for rank in stepless if is_over[rank]}
    others = [rank for rank in ages if not is_over[rank]]
    if not quiet:
        return Silence()
    if working := list(filter(_logs_more_than_warnings, others)):
        return _while_others_work(quiet, working, ages, usual_limit)
    different = others or _different(list(quiet), list(ages))
    return Silence(quiet, is_everyones=True, different=different, behind=_steps_behind(different, list(quiet)))


def _announces_long_work(rank: Rank) -> bool:
    return any(_LONG_WORK.search(line.message) for line in rank.state.lines[-1:])


def _while_others_work(quiet: dict[Rank, float], working: list[Rank], ages: dict[Rank, float], limit: float) -> Silence:
    """At the others' step, a rank only has a slow clock if they go on. And many may wait for the work of a few."""
    others_go_on = any(_since_last_step(rank, ages) <= limit for rank in working if rank.steps)
    if others_go_on or len(quiet) >= len(working):
        return Silence({rank: age for rank, age in quiet.items() if not _is_at_their_step(rank, working)})
    return Silence(quiet)


def _steps_behind(ranks: list[Rank], others: list[Rank]) -> dict[Rank, int]:
    last = max((rank.step for rank in others if rank.step is not None), default=0)
    return {rank: last - rank.step for rank in ranks if rank.step is not None and rank.step < last}


def _since_last_step(rank: Rank, ages: dict[Rank, float]) -> float:
    """The age of its last line, and the time by which its last step came before that line."""
    steps, lines = rank.state.progress, rank.state.lines
    if not (steps and lines and steps[-1].time and lines[-1].time):
        return ages[rank]
    return ages[rank] + max(0.0, seconds(lines[-1].time) - seconds(steps[-1].time))


def _idle_time(rank: Rank, ages: dict[Rank, float], habits: pace.Habits) -> float:
    """A line that a timer writes, such as the memory in use, shows no work. It came between the steps too."""
    since_step, texts = _since_last_step(rank, ages), [masked(line.message) for line in rank.state.lines]
    only_repeats = len(texts) > 2 and len(set(texts)) == 1 and since_step > pace.WITHOUT_A_PACE
    return since_step if only_repeats or not habits.routine.isdisjoint(texts[-1:]) else ages[rank]


def _logs_more_than_warnings(rank: Rank) -> bool:
    """One that doesn't is in a loop of retries."""
    return any(level_number(line.level) < logging.WARNING for line in rank.state.lines[-3:])


def _is_at_their_step(rank: Rank, working: list[Rank]) -> bool:
    """Whether it is at the step of those ranks, as far as their steps can be compared."""
    comparable = [other for other in working[:_SAMPLED_RANKS] if other.steps]
    if rank.steps:
        comparable = [other for other in comparable if kind_of_step(other) == kind_of_step(rank)]
    stride, _ = pace.stride_of(rank) or (1, 0.0)
    if not comparable:
        return len(working) == 1 or not any(other.steps for other in working)
    return (rank.step or 0) + stride >= statistics.median_low(other.steps[-1][0] for other in comparable)


def _different(quiet: list[Rank], everyone: list[Rank]) -> list[Rank]:
    """The few that differ: by their stacks if those are known, or else by their step or their last line."""
    elsewhere = [rank for rank in everyone if rank.saved_frames and not rank.collective]
    if 0 < len(elsewhere) <= sum(bool(rank.saved_frames and rank.collective) for rank in everyone):
        return elsewhere
    ways: list[tuple[list[Rank], Callable[[Rank], Hashable]]] = [
        ([rank for rank in everyone if rank.saved_frames], lambda rank: tuple(rank.saved_frames)),
        (quiet, lambda rank: rank.step),
        (quiet, lambda rank: masked(rank.last_line.message) if rank.last_line else ""),
    ]
    for ranks, place_of in ways:
        if ranks and (odd := odd_ones({rank: place_of(rank) for rank in ranks})[0]):
            return odd
    steps = sorted((rank for rank in quiet if rank.step is not None), key=lambda rank: rank.step or 0)
    return steps[:1] if len(steps) > 1 and steps[0].step != steps[1].step else []
