"""Where each rank of a launch stands now, and which are odd: behind the others, or silent."""

import re
from dataclasses import dataclass, field
from typing import Literal

from rankfilter.read.evidence.from_beats import is_stale
from rankfilter.read.evidence.kinds import Beat, Certainty, Order
from rankfilter.read.record import Record, seconds
from rankfilter.read.status.behind import behind_among
from rankfilter.read.status.silence import silence_among
from rankfilter.read.why.ends import ranks_numbered
from rankfilter.read.why.hangs import extreme_counts, hang, is_ahead
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.nodes import Node
from rankfilter.read.why.rules import judge
from rankfilter.read.why.verdict import Reason, Verdict, numbers_of
from rankfilter.schema import RUN_ONCE_LOGGER

State = Literal["running", "ended", "failed", "gone"]

_CLOCK_SLACK = 2.0  # Seconds by which two machines' clocks may differ as a matter of course.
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
    pausing: list[Rank] = field(default_factory=list)  # As their monitors say. That alone is nothing odd.
    waiting: list[Rank] = field(default_factory=list)  # In run_once.
    primaries: list[Rank] = field(default_factory=list)  # Those that they wait for.
    failure: Verdict | None = None  # On a console, where the ranks' own lines seldom show who is to blame.

    def ranks_that_are(self, state: State) -> list[Rank]:
        return [rank for rank, own in self.states.items() if own == state]

    @property
    def is_alarming(self) -> bool:
        return bool(self.failure or self.behind or self.silent or {"failed", "gone"} & set(self.states.values()))


def standing_of(job: Job, now: float) -> Standing:
    """`now` is in seconds since 1970."""
    ranks = _ranks_to_show(job)
    ages = _ages(job, ranks, now)
    states = {rank: state_of(rank, job) for rank in ranks}
    if job.launch.ray_job:
        states |= _states_on_ray(job, now)
    standing = Standing(job, states, ages, [rank for rank in job.ranks if rank not in states])
    if job.nodes:
        _take_the_nodes(standing, judge(job, now))
    running = standing.ranks_that_are("running")
    _find_waits(standing, running)
    for own in job.roles or [job]:
        if (verdict := hang(own)) and verdict.verdict == "stalled":
            _take_the_hang(standing, verdict, [r for r in own.ranks if standing.states.get(r) == "running"], now)
    for peers in _peers_to_compare(standing, running):
        _find_the_odd(standing, peers, now)
    return standing


def _ranks_to_show(job: Job) -> list[Rank]:
    ranks = list(filter(_is_heard_of, job.ranks)) or list(filter(_is_heard_of, job.others))
    if not job.has_rank_files and not any(rank.steps for rank in ranks):  # On a console, prints name no rank.
        ranks += [other for other in job.others if other.steps]
    return ranks


def _peers_to_compare(standing: Standing, running: list[Rank]) -> list[list[Rank]]:
    """Each role's running ranks, without those whose silence is explained already."""
    explained = {*standing.waiting, *standing.primaries, *standing.silent}
    by_role: dict[object, list[Rank]] = {rank.role: [] for rank in running}
    for rank in running:
        if rank not in explained and not rank.state.is_quiet:
            by_role[rank.role].append(rank)
    return list(by_role.values())


def _is_heard_of(rank: Rank) -> bool:
    return bool(last_words(rank) or rank.exit or rank.state.told_to_end)


def _take_the_nodes(standing: Standing, verdict: Verdict) -> None:
    """On a console, a quiet rank is running for as long as its node is."""
    job = standing.job
    standing.failure = verdict if verdict.failed and (verdict.culprits or verdict.failed_nodes) else None
    is_lost = verdict.verdict == "vanished" and verdict.findings[0].reason in (Reason.NODE_LOST, Reason.NODE_ABSENT)
    lost = set(numbers_of(verdict.culprits) if is_lost else ())
    has_ended_well = verdict.verdict == "ok" or verdict.findings[0].reason is Reason.LOG_MISSING
    nodes = {number: node for node in job.nodes for number in node.ranks}
    standing.missing = []
    for rank in ranks_numbered(job, nodes):
        node = nodes[rank.number or 0]
        if rank.number in lost:
            standing.states[rank] = "gone"
        elif node.name:
            standing.states[rank] = "ended" if has_ended_well else _state_on(node, rank, job)
        else:
            standing.missing.append(rank)
    of_ranks = [rank for rank in standing.states if rank.number is not None]
    standing.states = {rank: standing.states[rank] for rank in sorted(of_ranks, key=lambda rank: rank.number or 0)}


def _state_on(node: Node, rank: Rank, job: Job) -> State:
    state = state_of(rank, job)
    if state != "running" or not node.end:
        return state
    if node.end.is_launchers:
        return "gone"
    if rank.number == node.ranks[0]:
        return "failed" if node.end.has_failed else "ended"
    return state


def _ages(job: Job, ranks: list[Rank], now: float) -> dict[Rank, float]:
    changed = max((process.source.modified for process in job.launch.processes()), default=now)
    ages = {rank: now - (seconds(line.time) or changed) for rank in ranks if (line := last_words(rank))}
    leads = _leads_of_clocks(ages)
    return {rank: max(0.0, age + leads.get(rank, 0)) for rank, age in ages.items()}


def _leads_of_clocks(ages: dict[Rank, float]) -> dict[Rank, float]:
    """A line from the future shows a fast clock. Its node's ranks are then as old as the others at their step."""
    # A beat has the rank's own time, and its file has the file system's.
    leads = {rank: seconds(beat.time) - beat.modified for rank in ages if (beat := rank.state.beat)}
    fast = {rank.host for rank, age in ages.items() if age < -_CLOCK_SLACK and rank not in leads}
    timed = {rank: [(step, seconds(line.time)) for step, line in rank.steps if line.time] for rank in ages}
    times = {step: time for rank in ages if rank.host not in fast for step, time in timed[rank]}
    for rank in ages:
        common = [time - times[step] for step, time in timed[rank] if step in times]
        if rank.host in fast and common:
            leads[rank] = common[-1]
    return {rank: lead for rank, lead in leads.items() if lead > _CLOCK_SLACK}


def _take_the_hang(standing: Standing, verdict: Verdict, running: list[Rank], now: float) -> None:
    culprits, victims = set(verdict.culprits), set(verdict.victims)
    stuck = [rank for rank in running if rank.is_stalled or rank in culprits or rank in victims]
    for rank in stuck:
        pause = rank.pause
        if pause and pause.modified:
            standing.silent[rank] = pause.paused + beat_age(pause, now)
        elif rank.state.stall and pause and rank.state.stall.record.time:  # On a console, there is only its report.
            standing.silent[rank] = pause.paused + max(0.0, now - seconds(rank.state.stall.record.time))
        else:
            standing.silent[rank] = standing.ages.get(rank, 0.0)
    standing.has_stopped |= bool(stuck)
    standing.different += [rank for rank in stuck if rank in culprits]


def _find_the_odd(standing: Standing, peers: list[Rank], now: float) -> None:
    """Add those among one role's `peers` that are silent or behind."""
    beats = {rank: beat for rank in peers if (beat := rank.state.beat) and beat.state != "asked"}
    fresh = {rank: beat for rank, beat in beats.items() if not is_stale(beat, now - _CLOCK_SLACK)}
    standing.pausing += [rank for rank, beat in fresh.items() if not beat.is_active]
    for rank, beat in beats.items():
        if rank not in fresh and (age := beat_age(beat, now)) > beat.stall_after:
            standing.silent[rank] = age
    ages = {rank: standing.ages[rank] for rank in peers if rank in standing.ages}
    silence = silence_among(standing.job, ages, watched=bool(fresh))
    excused = _excused_by_monitors(fresh)
    standing.silent |= {rank: age for rank, age in silence.ranks.items() if rank not in excused}
    if not excused:
        standing.has_stopped |= silence.is_everyones
        standing.different += silence.different
    if silence.behind and not excused:
        standing.behind |= silence.behind
    else:
        standing.behind |= behind_among([rank for rank in peers if rank not in silence.ranks])


def _excused_by_monitors(beats: dict[Rank, Beat]) -> set[Rank]:
    """A rank that logs nothing is not silent while its monitor sees it work, or wait for one that works."""
    at_work = {rank for rank, beat in beats.items() if beat.state not in ("paused", "stalled")}
    if not at_work:
        return set()
    lowest, _ = extreme_counts(at_work)
    return {rank for rank, beat in beats.items() if rank in at_work or beat.waits_in or is_ahead(beat.counts, lowest)}


def beat_age(beat: Beat, now: float) -> float:
    return max(0.0, now - beat.modified)


def last_words(rank: Rank) -> Record | None:
    return rank.last_line or (rank.state.end.record if rank.state.end else None)


def state_of(rank: Rank, job: Job) -> State:
    """Without an end, a rank on another node counts as running unless something shows that it isn't."""
    state = rank.state
    if state.end:
        return "ended" if rank.has_ended_well else "failed"
    if state.is_alive:
        return "running"
    has_raised = any(error.last.certainty is Certainty.FATAL for error in rank.errors)
    if has_raised or rank.crash or (rank.has_a_failing_status and not rank.was_told_to_end):
        return "failed"
    is_over = job.stop or (job.launcher_failed and not (job.has_rank_files or job.nodes))
    return "gone" if state.is_alive is False or rank.exit or rank.was_told_to_end or is_over else "running"


def _states_on_ray(job: Job, now: float) -> dict[Rank, State]:
    """Once the job is over, Ray has ended every actor, and only the verdict tells them apart."""
    verdict = judge(job, now)
    if not (verdict.failed or verdict.verdict == "ok" or verdict.findings[0].reason is Reason.STATUS_HIDDEN):
        return {}
    workers = [rank for rank in job.ranks or job.others if rank.state.is_ray_worker]
    states: dict[Rank, State] = {rank: "failed" if verdict.failed and rank.raised else "ended" for rank in workers}
    return states | {rank: "gone" for rank in verdict.culprits if states.get(rank) == "ended"}


def _find_waits(standing: Standing, running: list[Rank]) -> None:
    numbers = set()
    for rank in running:
        own = [said.record for said in rank.state.said if said.order is Order.TIME][-1:]
        if own and own[0].logger == RUN_ONCE_LOGGER and (match := _WAITS_FOR_PRIMARY.search(own[0].message)):
            standing.waiting.append(rank)
            if match[1]:
                numbers.add(int(match[1]))
    standing.primaries = [rank for rank in running if rank.number in numbers]
