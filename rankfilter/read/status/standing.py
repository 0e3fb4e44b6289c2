"""Where each rank of a launch stands now, and which are odd: behind the others, or silent."""

import re
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from rankfilter.read.merge.numbers import masked
from rankfilter.read.record import Record, level_number, seconds
from rankfilter.read.status import pace
from rankfilter.read.why.evidence import Certainty
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.waits import odd_ones
from rankfilter.schema import RUN_ONCE_LOGGER

State = Literal["running", "ended", "failed", "gone"]

_WAITS_FOR_PRIMARY = re.compile(r"waiting for (?:all primaries|the primary, rank (\d{1,9}))")
# A rank is behind only by more than all of these: steps, lines of its own, seconds, and times the ranks' usual spread.
_STEPS, _LINES, _SECONDS, _SPREADS = 9, 3, 1.0, 6


@dataclass
class Standing:
    """Of one launch."""

    job: Job
    states: dict[Rank, State]
    ages: dict[Rank, float]  # Seconds since the last line, where that has a time.
    missing: list[Rank]  # They have no file here.
    behind: dict[Rank, int] = field(default_factory=dict)  # By how many steps.
    silent: list[Rank] = field(default_factory=list)
    has_stopped: bool = False  # All ranks of a role have.
    different: list[Rank] = field(default_factory=list)  # Then, those that are not where the others are.
    waiting: list[Rank] = field(default_factory=list)  # In run_once.
    primaries: list[Rank] = field(default_factory=list)  # Those that they wait for.

    def ranks_that_are(self, state: State) -> list[Rank]:
        return [rank for rank, own in self.states.items() if own == state]

    @property
    def is_alarming(self) -> bool:
        return bool(self.behind or self.silent or {"failed", "gone"} & set(self.states.values()))


def standing_of(job: Job, now: float) -> Standing:
    """`now` is in seconds since 1970."""
    ranks = [rank for rank in job.ranks or job.others if last_words(rank) or rank.exit or rank.state.told_to_end]
    ages = {rank: max(0.0, now - seconds(line.time)) for rank in ranks if (line := last_words(rank)) and line.time}
    states = {rank: _state_of(rank, job) for rank in ranks}
    standing = Standing(job, states, ages, [rank for rank in job.ranks if rank not in states])
    running = standing.ranks_that_are("running")
    _find_waits(standing, running)
    excused = {*standing.waiting, *standing.primaries}
    for role in dict.fromkeys(rank.role for rank in running):
        peers = [rank for rank in running if rank.role == role and rank not in excused]
        _find_silent(standing, [rank for rank in peers if rank in ages], now)
        _find_behind(standing, peers)
    return standing


def last_words(rank: Rank) -> Record | None:
    return rank.last_line or (rank.state.end.record if rank.state.end else None)


def _state_of(rank: Rank, job: Job) -> State:
    """Without an end, a rank on another node counts as running unless something shows that it isn't."""
    state = rank.state
    if state.end:
        return "failed" if state.end.error or rank.status else "ended"
    if state.is_alive:
        return "running"
    has_raised = any(error.last.certainty is Certainty.FATAL for error in rank.errors)
    if has_raised or rank.crash or ((rank.status or 0) > 0 and not rank.was_told_to_end):
        return "failed"
    is_over = job.stop or (job.launcher_failed and not job.has_rank_files)
    return "gone" if state.is_alive is False or rank.exit or rank.was_told_to_end or is_over else "running"


def _find_waits(standing: Standing, running: list[Rank]) -> None:
    numbers = set()
    for rank in running:
        own = [line for line in rank.state.lines if not line.was_printed][-1:]
        if own and own[0].logger == RUN_ONCE_LOGGER and (match := _WAITS_FOR_PRIMARY.search(own[0].message)):
            standing.waiting.append(rank)
            numbers.add(int(match[1] or -1))
    standing.primaries = [rank for rank in running if rank.number in numbers]


def _find_silent(standing: Standing, peers: list[Rank], now: float) -> None:
    ages, limits = standing.ages, pace.limits_of(peers)
    if quiet := [rank for rank, limit in limits.items() if ages[rank] > limit]:
        longer = pace.limit_by_pauses(standing.job, quiet)
        quiet = [rank for rank in quiet if ages[rank] > longer]
    if not quiet:
        return
    limit, is_quiet = statistics.median(limits.values()), set(quiet).__contains__
    others = [rank for rank in peers if not is_quiet(rank) and ages[rank] <= limits.get(rank, limit)]
    # One that only repeats a warning, as in a loop of retries, does no work either.
    working = [rank for rank in others if any(level_number(line.level) < 30 for line in rank.state.lines[-3:])]
    if not working:
        standing.silent += quiet
        standing.has_stopped = True
        standing.different += others or _different(quiet, peers)
        steps = [rank.step for rank in quiet if rank.step is not None]
        behind = (rank for rank in standing.different if rank.step is not None and rank.step < max(steps, default=0))
        standing.behind |= {rank: max(steps) - (rank.step or 0) for rank in behind}
        return
    # A rank at the others' step has a slow clock if they go on. If it is one of many, they wait for a few.
    goes_on = any(now - seconds(line.time) <= limit for rank in working for _, line in rank.steps[-1:])
    for rank in quiet:
        steps = [other.step for other in working[:64] if other.step is not None and _count_alike(rank, other)]
        stride, _ = pace.stride_of(rank) or (1, 0.0)
        is_level = (rank.step or 0) + stride >= statistics.median_low(steps or [0])
        if not (is_level and ((goes_on and steps) or len(quiet) >= len(working))):
            standing.silent.append(rank)


def _count_alike(rank: Rank, other: Rank) -> bool:
    """Whether their last steps can be compared. One rank's evaluation may count steps of its own."""
    return not (rank.steps and other.steps) or _kind_of_step(rank) == _kind_of_step(other)


def _kind_of_step(rank: Rank) -> str:
    step, line = rank.steps[-1]
    return "" if "step" in dict(line.fields) else masked(line.message.partition(str(step))[0])


def _different(quiet: list[Rank], peers: list[Rank]) -> list[Rank]:
    """The few that differ: by their stacks if those are known, or else by their step or their last line."""
    ways: list[tuple[list[Rank], Callable[[Rank], Hashable]]] = [
        ([rank for rank in peers if rank.answered_frames], lambda rank: tuple(rank.answered_frames)),
        (quiet, lambda rank: rank.step),
        (quiet, lambda rank: masked(line.message) if (line := last_words(rank)) else ""),
    ]
    for ranks, place_of in ways:
        if ranks and (odd := odd_ones({rank: place_of(rank) for rank in ranks})[0]):
            return odd
    steps = sorted((rank for rank in quiet if rank.step is not None), key=lambda rank: rank.step or 0)
    return steps[:1] if len(steps) > 1 and steps[0].step != steps[1].step else []


def _find_behind(standing: Standing, peers: list[Rank]) -> None:
    kinds: dict[str, dict[Rank, int]] = {}
    is_silent = set(standing.silent).__contains__
    for rank in peers:
        if rank.step is not None and not is_silent(rank):
            kinds.setdefault(_kind_of_step(rank), {})[rank] = rank.step
    for steps in kinds.values():
        middle = statistics.median_high(steps.values())
        least = max(_STEPS, _SPREADS * statistics.median_low(abs(step - middle) for step in steps.values()))
        usual = pace.stride_of(next(rank for rank, step in steps.items() if step == middle)) or (1, 0.0)
        for rank, step in steps.items():
            if (lag := middle - step) > least:
                stride, step_seconds = map(max, zip(usual, pace.stride_of(rank) or usual, strict=True))
                if lag > _LINES * stride and not 0 < lag * step_seconds < _SECONDS:
                    standing.behind[rank] = lag
