"""The rule for a job in which a rank's monitor has reported a stall. The culprit is the rank that waits for nobody.

No clock of one node is compared with that of another. Each rank measures its own pause, and the times at which beats
were written are the file system's.
"""

from collections.abc import Iterable
from contextlib import suppress

from rankfilter.identity.ranks import members_of
from rankfilter.read.evidence.from_beats import is_stale
from rankfilter.read.evidence.kinds import Count, Proof, proof_of
from rankfilter.read.evidence.state import comes_after
from rankfilter.read.why import ends, raised, waits
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.nodes import LARGEST_JOB
from rankfilter.read.why.verdict import MOST_FINDINGS, Finding, Reason, Verdict, finding, numbers_of
from rankfilter.signs.sign import Cause, Hint

_CALLS_OF_A_STEP = ("all_", "backward", "reduce")  # How their names begin.
_PAUSES_ON_PURPOSE = ("debugger", "run_once")


def hang(job: Job) -> Verdict | None:
    stalled = [rank for rank in job.ranks if rank.is_stalled]
    done = [rank for rank in job.ranks if _ended_without_errors(rank) and not rank.state.ended_in_a_stall]
    if not stalled or len(done) == len(job.ranks):
        return None
    mute = _mute_ranks(job, stalled)
    waiting = {rank for rank in job.ranks if _waits(rank) and rank not in mute}
    awaited = _awaited(job, stalled, waiting, mute)
    has_given_up = any(rank.state.was_aborted or rank.timed_out for rank in job.ranks)
    is_wait_over = done and waiting.issubset(done)
    if not has_given_up and (is_wait_over or _is_ordinary(job, stalled, awaited, mute)):
        return None
    if left := [rank for rank in awaited if _ended_without_errors(rank) and not rank.is_stalled]:
        return Verdict("error", [finding(Reason.EXITED_EARLY, left)], left, cause=Cause.PROGRAM, victims=stalled)
    if verdict := _failure_before(job, set(awaited), mute, has_given_up=has_given_up):
        return verdict
    seconds = max(rank.pause.paused for rank in stalled if rank.pause)
    return _late(job, awaited, waiting, mute, seconds) if awaited else _nobody_late(job, stalled, waiting, seconds)


def _failure_before(job: Job, awaited: set[Rank], mute: set[Rank], *, has_given_up: bool) -> Verdict | None:
    """A rank that was alive at the time of the stall has mostly been killed to end it, unless it alone was."""
    died_alone = not (has_given_up or job.stop) and any(rank.lost_a_peer for rank in job.ranks)
    for rule, suspects in (
        (ends.killed_or_crashed, awaited if died_alone else mute),
        (raised.likely_error, awaited),
        (ends.exited, mute),
        (raised.last_words, awaited),
    ):
        if (verdict := rule(job)) and verdict.culprits and suspects.issuperset(verdict.culprits):
            return verdict
    return None


def _late(job: Job, awaited: list[Rank], waiting: set[Rank], mute: set[Rank], seconds: float) -> Verdict:
    lowest, _ = extreme_counts(awaited)
    victims = [rank for rank in job.ranks if rank in waiting or rank.is_stalled or is_ahead(_counts(rank), lowest)]
    findings = [_finding_on(rank, victims, seconds, is_mute=rank in mute) for rank in awaited[:MOST_FINDINGS]]
    if others := sorted(set(victims) - set(awaited), key=lambda rank: rank.number or 0):
        findings.append(finding(Reason.WAITED, others, _proofs(others)))
    hint = Hint.NO_BEAT if mute.issuperset(awaited) else Hint.HUNG
    return Verdict("stalled", findings, awaited, cause=Cause.TIMEOUT, hint=hint, victims=victims)


def _nobody_late(job: Job, stalled: list[Rank], waiting: set[Rank], seconds: float) -> Verdict:
    lowest, highest = extreme_counts(job.ranks)
    if len(waiting) == len(job.ranks):
        reason = Reason.ALL_WAIT
    elif lowest == highest:
        reason = Reason.COUNTS_LEVEL
    else:
        reason = Reason.NOBODY_MISSING
    found = finding(reason, stalled, _proofs(stalled), seconds=seconds, are_level=lowest == highest)
    nobody = Verdict("stalled", [found], cause=Cause.TIMEOUT, hint=Hint.NOBODY_LATE)
    return waits.different_calls(job) or waits.stuck_on_a_gpu(job) or nobody


def _ended_without_errors(rank: Rank) -> bool:
    return bool(rank.state.end) and not (rank.errors or rank.status)


def _mute_ranks(job: Job, stalled: list[Rank]) -> set[Rank]:
    latest = max((rank.state.beat.modified for rank in stalled if rank.state.beat), default=0.0)
    return {rank for rank in job.ranks if _is_mute(rank, latest)}


def _is_mute(rank: Rank, latest: float) -> bool:
    """Its monitor had ceased before the stall: it holds the GIL, is stopped or dead, or its node is lost."""
    if rank.is_stalled or rank.secondary_error or rank.state.end or not (latest and rank.state.start):
        return False
    beat = rank.state.beat
    return is_stale(beat, latest) if beat else not rank.state.predates_the_monitor


def _waits(rank: Rank) -> bool:
    return bool(rank.secondary_error or rank.collective or (rank.pause and rank.pause.waits_in))


def _awaited(job: Job, stalled: list[Rank], waiting: set[Rank], mute: set[Rank]) -> list[Rank]:
    """Of the ranks that are not seen to wait, those that the counts show to be late; or all, where counts can't tell.

    With NCCL a rank that waits is at any line that needs the GPU, and only its higher count shows it. gloo blocks in
    the call, but counts sends and receives too, so that the ranks of a pipeline differ for good.
    """
    free = [rank for rank in job.ranks if rank not in waiting and (rank.pause or rank in mute or rank.state.end)]
    late = _late_by_the_counts(job, free, mute)
    is_gloo = all(own.backend == "gloo" for rank in stalled for own in _counts(rank).values())
    ops = {rank.pause.waits_in for rank in waiting if rank.pause}
    has_sends = not ops.isdisjoint((*waits.SENDS_AND_RECEIVES, "wait"))
    if is_gloo and waiting and (has_sends or not late):
        late = free
    elif is_gloo and not waiting:
        late = [rank for rank in late if rank in mute]
    return sorted(late, key=lambda rank: rank.number or 0) or _unheard_of(job, stalled, waiting)


def _late_by_the_counts(job: Job, free: list[Rank], mute: set[Rank]) -> list[Rank]:
    """Those that are behind in a group and ahead in none, and those that have no counts to clear them."""
    lowest, highest = extreme_counts([rank for rank in job.ranks if rank not in mute])
    behind = [rank for rank in free if any(own.number < highest.get(key, 0) for key, own in _counts(rank).items())]
    late = [rank for rank in behind if not is_ahead(_counts(rank), lowest)]
    return list(dict.fromkeys([*late, *(rank for rank in free if rank in mute or not _counts(rank))]))


def _unheard_of(job: Job, stalled: list[Rank], waiting: set[Rank]) -> list[Rank]:
    """Those that have left no word, if they are so few that their logs can't simply be missing here."""
    heard = numbers_of(rank for rank in job.ranks if rank.pause or rank in waiting or rank.state.end)
    size = max(job.least_size, _highest_peer(stalled[0]) + 1)
    rest = set(range(min(size, LARGEST_JOB))) - set(heard)
    has_all_files = job.has_rank_files and all(rank.state.start for rank in job.ranks)
    has_all_nodes = job.nodes and all(node.name for node in job.nodes)
    are_few = len(rest) <= max(1, len(heard) / 2)
    return ends.ranks_numbered(job, rest) if waiting and (has_all_files or has_all_nodes or are_few) else []


def _highest_peer(rank: Rank) -> int:
    """The highest rank that its groups are known to have; -1 if none. The monitor ends a long list with `,...`."""
    highest = -1
    for _name, ranges in _counts(rank):
        with suppress(ValueError):  # A damaged report.
            highest = max(highest, max(members_of(ranges.removesuffix(",..."))))
    return highest


def _is_ordinary(job: Job, stalled: list[Rank], awaited: list[Rank], mute: set[Rank]) -> bool:
    """The others wait for a rank that still logs, prints or communicates, as while it evaluates; or for a person."""
    if any(rank.pause and rank.pause.state in _PAUSES_ON_PURPOSE and rank not in mute for rank in awaited or job.ranks):
        return True
    reports = [rank.state.stall.record for rank in stalled if rank.state.stall]

    # A server's peers wait for a request in a broadcast or a receive, and not in one of these.
    calls = [rank.pause.waits_in for rank in stalled if rank.pause and rank.pause.waits_in]
    in_a_step = any(call.startswith(_CALLS_OF_A_STEP) for call in calls)

    def works(rank: Rank) -> bool:
        if beat := rank.state.beat:
            is_at_work = beat.state == "working" or (beat.state == "idle" and not in_a_step)
            return is_at_work and rank not in mute and not rank.state.end
        if not (reports and rank.state.progress):
            return False
        line = rank.state.progress[-1]  # Between two pods of one console, only the time tells the order.
        return line.file == reports[0].file and comes_after(line, reports[0])

    return all(map(works, awaited)) if awaited else any(map(works, job.ranks))


def _counts(rank: Rank) -> dict[tuple[str, str], Count]:
    return rank.pause.counts if rank.pause else {}


def extreme_counts(ranks: Iterable[Rank]) -> tuple[dict[object, int], dict[object, int]]:
    """The lowest and the highest in each group."""
    lowest: dict[object, int] = {}
    highest: dict[object, int] = {}
    for rank in ranks:
        for key, (number, _) in _counts(rank).items():
            lowest[key], highest[key] = min(lowest.get(key, number), number), max(highest.get(key, 0), number)
    return lowest, highest


def is_ahead(counts: dict[tuple[str, str], Count], lowest: dict[object, int]) -> bool:
    """With NCCL, nothing else shows that a rank waits."""
    return any(own.number > lowest.get(key, own.number) for key, own in counts.items())


def _proofs(ranks: list[Rank]) -> list[Proof]:
    return [proof_of(r.state.stall.record) if r.state.stall else r.pause.proof for r in ranks[:2] if r.pause]


def _finding_on(rank: Rank, victims: list[Rank], seconds: float, *, is_mute: bool) -> Finding:
    pause = rank.pause
    if is_mute or not pause:
        return finding(Reason.NO_BEAT if is_mute else Reason.NO_REPORT, [rank], _proofs([rank]), seconds=seconds)
    _, highest = extreme_counts(victims)
    # For each group in which it is behind: its own count, the others', and the group's ranks.
    behind = [
        (own.number, highest[name, ranks], ranks)
        for (name, ranks), own in pause.counts.items()
        if own.number < highest.get((name, ranks), 0)
    ]
    child = next(iter(rank.children), None)
    proof = [*_proofs([rank]), child.proof if child else None]
    reason = Reason.BUSY if pause.is_active else Reason.HUNG
    return finding(
        reason, [rank], proof, seconds=seconds, place=pause.place, counts=behind[:1], child=child and child.place
    )
