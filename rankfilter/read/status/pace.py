"""How long a rank may be quiet before that is odd, judged by the job's own pace."""

import collections
import itertools
import statistics
from typing import NamedTuple

from rankfilter.read.parse.seek import last_records
from rankfilter.read.progress import is_progress
from rankfilter.read.record import Record, seconds
from rankfilter.read.why.job import Job, Rank
from rankfilter.signs.numbers import masked

SHORTEST = 5.0  # Seconds. No shorter silence counts.
WITHOUT_A_PACE = 600.0  # The limit for a job that logs nothing again and again, as while it loads a model.
_USUAL_GAPS = 10  # A silence is odd only if it is so many times the usual gap between two steps,
_LONGEST_GAPS = 2  # and so many times the longest.
_FILES_FOR_HABITS = 3
_BYTES_FOR_HABITS = 1 << 20  # Of each of these files.


def limits_of(ranks: list[Rank], without_a_pace: float) -> dict[Rank, float]:
    """In seconds, for the ranks of one role. Where only a few log their steps, the others have no limit."""
    has_steps = any(len(rank.state.progress) >= 3 for rank in ranks)
    own = {rank: limit for rank in ranks if (rank.state.progress or not has_steps) and (limit := _own_limit(rank))}
    if not own:
        return dict.fromkeys(ranks, without_a_pace)
    usual = statistics.median(own.values())
    limited = ranks if 2 * len(own) > len(ranks) else list(own)
    return {rank: max(own.get(rank, usual), usual) for rank in limited}


def _own_limit(rank: Rank) -> float | None:
    lines = rank.state.progress
    if len(lines) < 3:  # Any line that it repeats shows a pace too.
        last = masked(rank.state.lines[-1].message) if rank.state.lines else ""
        lines = [line for line in rank.state.lines if masked(line.message) == last and not line.bar]
    if len(gaps := _gaps(lines)) < 2:
        return None
    return max(SHORTEST, _USUAL_GAPS * statistics.median(gaps), _LONGEST_GAPS * max(gaps[1:]))


class Habits(NamedTuple):
    """What a few of the ranks' files show further back."""

    limit: float  # A job may pause now and then, to save or to evaluate. No pause up to this long is odd.
    routine: set[str]  # The texts, without their numbers, that came again and again between the steps.


def habits_of(job: Job, ranks: list[Rank]) -> Habits:
    longest, routine = 0.0, set()
    processes = {process.origin: process for process in job.launch.processes()}
    for process in filter(None, (processes.get(rank.state.origin) for rank in ranks[:_FILES_FOR_HABITS])):
        lines = [line for line in last_records(process.source, _BYTES_FOR_HABITS) if line.origin == process.origin]
        steps = [place for place, line in enumerate(lines) if line.time >= process.first and is_progress(line)]
        if len(steps) > 2:  # The first steps may be slow for once, as when they are compiled.
            longest = max([longest, *_gaps([lines[place] for place in steps[2:]])])
            counts = collections.Counter(masked(line.message) for line in lines[steps[0] : steps[-1]])
            routine |= {text for text, count in counts.items() if count > 1}
    return Habits(_LONGEST_GAPS * longest, routine)


def _gaps(lines: list[Record]) -> list[float]:
    return [later - time for time, later in itertools.pairwise(seconds(line.time) for line in lines if line.time)]


def stride_of(rank: Rank) -> tuple[int, float] | None:
    """How many steps lie between two of its lines, and the seconds that a step takes."""
    pairs = [(one, other) for one, other in itertools.pairwise(rank.steps) if other[0] > one[0]]
    if not pairs:
        return None
    strides = [later - step for (step, _), (later, _) in pairs]
    times = [seconds(later.time) - seconds(line.time) for (_, line), (_, later) in pairs]
    return statistics.median_high(strides), sum(times) / sum(strides)
