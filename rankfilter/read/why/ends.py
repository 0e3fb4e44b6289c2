"""The rules for ranks that ended without an exception: killed, crashed, exited, or just gone."""

from collections.abc import Iterable
from typing import NamedTuple

from rankfilter.read.evidence.kinds import Certainty, Error, Order, Proof, Report, proof_of
from rankfilter.read.evidence.state import RankState, stands_above
from rankfilter.read.record import Origin, Record
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.timeline import ABORTED, KILLED, POLITE_ENDS, TERMINATED
from rankfilter.read.why.verdict import Finding, Reason, Verdict, finding
from rankfilter.signs.numbers import masked
from rankfilter.signs.sign import Cause, Hint, Meaning, Sign

_CRASH_SIGNALS = (-4, -5, ABORTED, -7, -8, -11)  # SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
_LINES_TO_A_REPORT = 50  # The most between an error without a rank and the launcher's report that it explains.


class _Kills(NamedTuple):
    """A reading of a cgroup's count of the processes that it has killed for lack of memory."""

    number: int
    proof: Proof


def silent(job: Job) -> list[Rank]:
    """The ranks that left no end, no error and no sign of a signal that can be caught."""
    if not job.has_rank_files:
        return []
    unended = [r for r in job.ranks if not (r.state.end or r.state.is_alive or r.state.is_ray_worker)]
    return [r for r in unended if not (r.raised or r.secondary_error or r.was_told_to_end or r.crash)]


def with_unknown_status(job: Job) -> list[Rank]:
    """The ranks whose exit status Python hid, and for whose success no launcher vouches."""
    succeeded = {report.worker.pid for report in job.reports(Meaning.SUCCESS)}
    ended_well = [other.state for other in job.others if other.state.end and other.state.end.status == 0]
    return [
        rank
        for rank in job.noted
        if rank.state.end
        and rank.state.end.hides_status
        and rank.state.origin.pid not in succeeded
        and not any(_is_launcher_of(other, rank.state) for other in ended_well)
    ]


def _is_launcher_of(other: RankState, rank: RankState) -> bool:
    """A launcher runs on the rank's node, from before the rank's start until after its end."""
    if not (other.start and other.end and rank.start and rank.end):
        return False
    if other.start.field("launcher") is not True or other.origin.node != rank.origin.node:
        return False
    return other.start.time < rank.start.time and rank.end.record.time < other.end.record.time


def are_all(job: Job, count: int) -> bool:
    """Whether so many ranks that failed alike stand for all. A launcher ends the slower ones before they get there."""
    has_victims = any(rank.is_a_victim and not rank.raised for rank in job.ranks)
    spared = any(r.state.end and not (r.errors or r.status or r.was_told_to_end) for r in job.ranks)
    return count > max(1, job.least_size / 2) and not (has_victims or spared)


def secondary_errors(ranks: list[Rank]) -> list[Error]:
    return [rank.secondary_error for rank in ranks if rank.secondary_error]


def secondary_failures(job: Job) -> list[Error]:
    """Healthy jobs also log lost connections, as their ranks leave. Only a stamped one can be set beside their ends."""

    def is_sure(error: Error) -> bool:
        is_a_timeout = error.meaning is Meaning.TIMED_OUT and error.cause is Cause.TIMEOUT
        return is_a_timeout or error.certainty > Certainty.LOGGED or error.order is not Order.PLACE

    return [error for error in secondary_errors(job.everyone) if job.launcher_failed or is_sure(error)]


def ranks_numbered(job: Job, numbers: Iterable[int]) -> list[Rank]:
    """Also those that have left nothing in the logs."""
    known = {rank.number: rank for rank in job.ranks}
    return [known.get(number) or Rank(RankState(Origin(number)), []) for number in sorted(numbers)]


def telling_sign(rank: Rank) -> Sign | None:
    """That of a line among its last which names a cause."""
    signs = [error.last.sign for error in rank.errors if error.last.sign and not error.last.is_secondary]
    return next((sign for sign in reversed(signs) if sign.cause not in (Cause.CRASH, None)), None)


def exit_findings(ranks: list[Rank]) -> list[Finding]:
    if all(rank.exit and rank.exit.is_vague and not (rank.crash or rank.state.end) for rank in ranks):
        return [finding(Reason.REPORTED, ranks, _exit_proofs(ranks))] if ranks else []
    by_end: dict[tuple[str | None, int | None], list[Rank]] = {}
    for rank in ranks:
        by_end.setdefault((rank.crash, None if rank.crash else rank.status), []).append(rank)
    findings = []
    for (crash, status), alike in by_end.items():
        if crash:
            findings.append(finding(Reason.CRASHED, alike, text=crash))
        else:
            reason = Reason.KILLED if (status or 0) < 0 else Reason.EXITED
            findings.append(finding(reason, alike, _exit_proofs(alike), status=status))
    return findings


def _exit_proofs(ranks: list[Rank]) -> list[Proof | None]:
    return [rank.exit.proof if rank.exit else rank.proof for rank in ranks[:3]]


def out_of_memory(job: Job) -> Verdict | None:
    if not (kills := job.reports(Meaning.OUT_OF_MEMORY)):
        return None
    killed = [rank for rank in job.ranks if rank.status == KILLED and not rank.was_told_to_end]
    quiet = silent(job)
    culprits = killed or (quiet if len(quiet) < len(job.ranks) else [])
    found = finding(Reason.OUT_OF_MEMORY, culprits, [kills[0].proof])
    return Verdict("vanished", [found, *exit_findings(killed)], culprits, cause=Cause.HOST_MEMORY)


def aborted_by_watchdog(job: Job) -> list[Rank]:
    """NCCL's watchdog ends a rank that has waited too long, with an abort on a thread that Python doesn't know.

    Collectives on a GPU return at once, so the rank itself may be waiting at a later line, such as ``loss.item()``.
    """
    foreign = [rank for rank in job.ranks if rank.had_foreign_abort and not _had_a_gpu_fault(rank)]
    return foreign if len(foreign) > 1 or any(rank.collective for rank in foreign) else []


def _had_a_gpu_fault(rank: Rank) -> bool:
    sign = telling_sign(rank)
    return sign is not None and sign.cause is Cause.GPU_FAULT


def killed_or_crashed(job: Job) -> Verdict | None:
    culprits = _dead_ranks(job)
    told = {report.worker.pid for report in job.reports(Meaning.TOLD_TO_END)} - {None}
    hard_signals = _hard_signals(job)
    unranked = [
        report
        for report in job.reports(Meaning.EXIT)
        if report.worker.rank is None and report.status in hard_signals and report.worker.pid not in told
    ]
    if dead := culprits or [other for other in job.others if other.crash]:
        findings, writers = exit_findings(dead), [*culprits, *job.others]
    elif unranked:
        findings, writers = [finding(Reason.KILLED, proof=[unranked[0].proof], status=unranked[0].status)], job.everyone
    else:
        return None
    if findings[0].reason is Reason.KILLED and findings[0].details["status"] not in _CRASH_SIGNALS:
        return Verdict("vanished", findings, culprits)
    sign = next(filter(None, map(telling_sign, writers)), None)
    cause, hint = (sign.cause, sign.hint) if sign else (Cause.CRASH, None)
    return Verdict("vanished", findings, culprits, cause=cause, hint=hint)


def _hard_signals(job: Job) -> set[int]:
    """The statuses that show a death of its own. An abort doesn't if it may be the watchdog's."""
    has_unranked_victims = any(other.is_a_victim for other in job.others)
    may_be_the_watchdog = has_unranked_victims or aborted_by_watchdog(job) or any(r.timed_out for r in job.ranks)
    statuses = set(range(-64, 0)).difference(POLITE_ENDS)
    return statuses - {ABORTED} if may_be_the_watchdog else statuses


def _dead_ranks(job: Job) -> list[Rank]:
    hard_signals, waited = _hard_signals(job), set(aborted_by_watchdog(job))
    dead = []
    for rank in job.ranks:
        if rank.secondary_error or rank in waited or (rank.had_foreign_abort and ABORTED not in hard_signals):
            continue
        if rank.crash or (rank.status in hard_signals and not rank.was_told_to_end):
            dead.append(rank)
    if any(rank.timed_out and rank.status == KILLED for rank in job.ranks):
        return []  # The waiting ranks were killed too, so someone ended the hang.
    # After a crash, launchers kill the rest.
    return [rank for rank in dead if rank.crash or rank.status != KILLED] or dead or _terminated_alone(job)


def _terminated_alone(job: Job) -> list[Rank]:
    """SIGTERM is a cause only if it hit one worker, and torchrun then ended the others."""
    if job.stop or job.reports(Meaning.STOP_OR_CLEAN_UP) or not job.reports(Meaning.TOLD_TO_END):
        return []
    # torchrun's line about the first worker that failed names it by its local rank alone.
    first = [r for r in job.ranks if r.exit and r.exit.worker.rank is None and r.exit.worker.local_rank is not None]
    return [rank for rank in first if rank.status == TERMINATED and not rank.state.told_to_end]


def exited(job: Job) -> Verdict | None:
    """Ranks ended with a status of their own, and no traceback says why."""
    if any(error.trace for error in secondary_errors(job.others)):
        return None  # Those tracebacks without a rank are theirs.
    culprits = [r for r in job.ranks if r.has_a_failing_status and not (r.secondary_error or r.was_told_to_end)]
    unranked = [r for r in job.reports(Meaning.EXIT) if r.worker.rank is None and (r.status or 0) > 0]
    writers = culprits or _programs_that_exited(job)
    if writers:
        findings = exit_findings(writers)
    elif unranked and not (job.has_rank_files or any(rank.is_a_victim for rank in job.everyone)):
        findings = [finding(Reason.EXITED, proof=[unranked[0].proof], status=unranked[0].status)]
    else:
        return None
    report = culprits[0].exit if culprits else next(iter(unranked), None)
    return _verdict_on_exits(job, findings, culprits, _explanation(job, writers, report))


def _programs_that_exited(job: Job) -> list[Rank]:
    """Those without ranks or a launcher."""
    return [] if job.ranks or job.launcher_failed else [own for own in job.others if own.has_a_failing_status]


def _explanation(job: Job, writers: list[Rank], report: Report | None) -> Error | None:
    own = next((writer.last_error for writer in writers if writer.last_error), None)
    return own or (_error_before(job, report) if report else None)


def _verdict_on_exits(job: Job, findings: list[Finding], culprits: list[Rank], error: Error | None) -> Verdict:
    cause, hint = (error.cause, error.hint) if error else (None, None)
    if error:
        findings[0].proof.append(error.proof)

    failed = set(culprits)

    def is_alike(rank: Rank) -> bool:
        if rank.last_error and error:
            return masked(rank.last_error.text) == masked(error.text)
        return rank in failed and not rank.last_error and rank.status == culprits[0].status

    alike = list(filter(is_alike, job.ranks))
    if failed.issubset(alike) and are_all(job, len(alike)):
        found = finding(Reason.EXITED_ALIKE, alike, findings[0].proof, status=culprits[0].status if culprits else 1)
        return Verdict("all_failed", [found], [], error, cause, hint)
    return Verdict("error", findings, culprits, error, cause, hint)


def _error_before(job: Job, exit: Report) -> Error | None:
    """The error without a rank that stands shortly before the launcher's report."""
    writers = job.everyone if exit.worker.rank is None else job.others
    writers = [writer for writer in writers if not writer.state.told_to_end]
    own = [error.last for writer in writers for error in writer.errors if not error.last.is_secondary]
    errors = [error for error in own if stands_above(error.record, exit.record, within=_LINES_TO_A_REPORT)]
    return max(errors, key=lambda error: (error.sign is not None, error.record.line), default=None)


def vanished(job: Job, gone: list[Rank], *, is_sure: bool = True) -> Verdict:
    """These left no end. One that its launcher ended with SIGTERM looks the same as one that was killed.

    So a rank is blamed only if it is the one such rank, and the others show that they outlived it.
    """
    is_the_one = is_sure and len(gone) == 1 and len(job.ranks) > 1
    if is_the_one or all(rank.state.predates_the_monitor or not rank.state.start for rank in gone):
        reason = Reason.SILENT if gone[0].state.start else Reason.NEVER_WROTE
        return Verdict("vanished", [finding(reason, gone)], [rank for rank in gone if rank.number is not None])
    return Verdict("vanished", [finding(Reason.SIGNAL_UNKNOWN, gone)])


def look_for_a_memory_kill(job: Job, verdict: Verdict) -> None:
    """It is proved if a process on the node saw the cgroup's count of kills rise past the dead one's last."""
    first = verdict.findings[0]
    was_killed = first.reason in (Reason.SILENT, Reason.SIGNAL_UNKNOWN) or first.details.get("status") == KILLED
    if not (was_killed or verdict.hint is Hint.WORKER_KILLED) or verdict.cause is Cause.HOST_MEMORY:
        return
    readings = _kills_by_node(job)
    for rank in verdict.culprits or silent(job):
        if not (reading := readings.get(rank.state.origin.node)):
            continue
        beat = rank.state.beat
        # A rank outlives its worker, and so may have seen the kill itself.
        if reading.number > max(_kills_in(rank.state.start), beat.kills if beat and was_killed else 0):
            verdict.cause, verdict.hint = Cause.HOST_MEMORY, None
            verdict.findings.append(finding(Reason.MEMORY_KILL, proof=[reading.proof], bytes=beat and beat.memory))
            return


def _kills_by_node(job: Job) -> dict[str | None, _Kills]:
    """The highest count that a process on each node saw."""
    highest: dict[str | None, _Kills] = {}
    for witness in job.everyone:
        node, reading = witness.state.origin.node, _kills_seen_by(witness.state)
        if reading and (node not in highest or reading.number > highest[node].number):
            highest[node] = reading
    return highest


def _kills_seen_by(state: RankState) -> _Kills | None:
    """Its last count, if that is more than at its start."""
    readings = []
    if state.end:
        readings.append(_Kills(_kills_in(state.end.record), proof_of(state.end.record)))
    if state.beat:
        readings.append(_Kills(state.beat.kills, state.beat.proof))
    return max((reading for reading in readings if reading.number > _kills_in(state.start)), default=None)


def _kills_in(note: Record | None) -> int:
    return count if note and type(count := note.field("oom_kills")) is int else 0


def left_the_others(job: Job) -> Verdict | None:
    """Some ranks were merely hit, and the culprit is among the rest."""
    hit = [r for r in job.ranks if r.secondary_error or r.was_ended_by_others]
    hit += aborted_by_watchdog(job)
    if not (hit or job.launcher_failed):
        return None
    if missed := [rank for rank in job.ranks if rank.state.missed and not (rank.secondary_error or rank.state.end)]:
        proof = [rank.state.missed.proof for rank in missed if rank.state.missed]
        return Verdict("vanished", [finding(Reason.MISSED, missed, proof)], missed)
    rest = [rank for rank in job.ranks if not (rank.secondary_error or rank.collective or rank.was_raising)]
    left = [rank for rank in rest if rank.state.end and not rank.got_sigterm]
    if (gone := silent(job)) and len(gone) < len(job.ranks):
        return vanished(job, gone, is_sure=not left)
    if left and len(left) < len(job.ranks):
        return Verdict("error", [finding(Reason.EXITED_EARLY, left)], left, cause=Cause.PROGRAM)
    return left_the_group(job, rest) if job.has_rank_files else None


def left_the_group(job: Job, suspects: list[Rank]) -> Verdict | None:
    """They are to blame if they are few, and the others lost a connection."""
    if any(rank.lost_a_peer for rank in job.ranks) and 0 < len(suspects) <= len(job.ranks) / 2:
        return Verdict("vanished", [finding(Reason.LEFT_THE_GROUP, suspects)], suspects)
    return None
