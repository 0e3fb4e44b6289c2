"""Where each rank of a launch stands now, and which are odd: behind the others, or silent."""

import re
from dataclasses import dataclass, field
from typing import Literal

from rankfilter.read.record import Record, seconds
from rankfilter.read.status.behind import behind_among
from rankfilter.read.status.silence import silence_among
from rankfilter.read.why.evidence import Certainty
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.rules import judge
from rankfilter.schema import RUN_ONCE_LOGGER

State = Literal["running", "ended", "failed", "gone"]

_WAITS_FOR_PRIMARY = re.compile(r"waiting for (?:all primaries|the primary, rank (\d{1,9}))")


@dataclass
class Standing:
    """Of one launch."""

    job: Job
    states: dict[Rank, State]
    ages: dict[Rank, float]  # Seconds since the last line; or if that has no time, since the files last changed.
    missing: list[Rank]  # They have no file here.
    behind: dict[Rank, int] = field(default_factory=dict)  # By how many steps.
    silent: dict[Rank, float] = field(default_factory=dict)  # For how many seconds.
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
    changed = max((process.source.modified for process in job.launch.processes()), default=now)
    ages = {rank: max(0.0, now - (seconds(line.time) or changed)) for rank in ranks if (line := last_words(rank))}
    states = {rank: _state_of(rank, job) for rank in ranks}
    if job.launch.ray_job:
        states |= _states_on_ray(job, now)
    standing = Standing(job, states, ages, [rank for rank in job.ranks if rank not in states])
    running = standing.ranks_that_are("running")
    _find_waits(standing, running)
    excused = {*standing.waiting, *standing.primaries}
    for role in dict.fromkeys(rank.role for rank in running):
        peers = [rank for rank in running if rank.role == role and rank not in excused]
        silence = silence_among(job, {rank: ages[rank] for rank in peers if rank in ages}, now)
        standing.silent |= silence.ranks
        standing.has_stopped |= silence.is_everyones
        standing.different += silence.different
        standing.behind |= silence.behind or behind_among([rank for rank in peers if rank not in silence.ranks])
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


def _states_on_ray(job: Job, now: float) -> dict[Rank, State]:
    """Once the job is over, Ray has ended every actor, and only the verdict tells them apart."""
    verdict = judge(job, now)
    if not (verdict.failed or verdict.verdict == "ok"):
        return {}
    workers = [rank for rank in job.ranks or job.others if rank.state.is_ray_worker]
    states: dict[Rank, State] = {rank: "failed" if verdict.failed and rank.raised else "ended" for rank in workers}
    return states | {rank: "gone" for rank in verdict.culprits if states.get(rank) == "ended"}


def _find_waits(standing: Standing, running: list[Rank]) -> None:
    numbers = set()
    for rank in running:
        own = [line for line in rank.state.lines if not line.was_printed][-1:]
        if own and own[0].logger == RUN_ONCE_LOGGER and (match := _WAITS_FOR_PRIMARY.search(own[0].message)):
            standing.waiting.append(rank)
            numbers.add(int(match[1] or -1))
    standing.primaries = [rank for rank in running if rank.number in numbers]
