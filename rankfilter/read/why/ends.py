"""The rules for ranks that ended without an exception: killed, crashed, exited, or just gone."""

from collections.abc import Iterable

from rankfilter.read.merge.numbers import masked
from rankfilter.read.record import Origin
from rankfilter.read.why.evidence import Certainty, Error, Proof, Report
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.sign import Cause, Meaning, Sign
from rankfilter.read.why.state import RankState
from rankfilter.read.why.timeline import ABORTED, KILLED, POLITE_ENDS, TERMINATED
from rankfilter.read.why.verdict import Finding, Reason, Verdict, finding

_CRASH_SIGNALS = (-4, -5, ABORTED, -7, -8, -11)
_NEAR = 50  # Lines between an error without a rank and the launcher's report that it explains.


def silent(job: Job) -> list[Rank]:
    """The ranks that left no end, no error and no sign of a signal that can be caught."""
    return [
        rank
        for rank in (job.ranks if job.has_rank_files else ())
        if not (
            rank.state.end
            or rank.raised
            or rank.secondary_error
            or rank.was_told_to_end
            or rank.state.is_alive
            or rank.crash
        )
        and not rank.state.is_ray_worker
    ]


def are_all(job: Job, count: int) -> bool:
    """Whether so many ranks that failed alike stand for all. A launcher ends the slower ones before they get there."""
    secondary_errors = any(
        rank.secondary_error and rank.secondary_error.meaning is not Meaning.SIGNALLED and not rank.raised
        for rank in job.ranks
    )
    spared = any(r.state.end and not (r.errors or r.status or r.was_told_to_end) for r in job.ranks)
    return count > max(1, job.least_size / 2) and not (secondary_errors or spared)


def is_a_failure(secondary_error: Error, job: Job) -> bool:
    """Healthy jobs also log lost connections, as their ranks leave."""
    is_sure = secondary_error.certainty > Certainty.LOGGED or (
        secondary_error.meaning is Meaning.TIMED_OUT and secondary_error.cause is Cause.TIMEOUT
    )
    return is_sure or job.launcher_failed or not secondary_error.record.origin.text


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
    return [
        finding(Reason.CRASHED, alike, text=crash)
        if crash
        else finding(Reason.KILLED if (status or 0) < 0 else Reason.EXITED, alike, _exit_proofs(alike), status=status)
        for (crash, status), alike in by_end.items()
    ]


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
    may_be_the_watchdog = aborted_by_watchdog(job) or any(rank.timed_out for rank in job.everyone)
    has_unranked_secondary_error = any(
        other.secondary_error and other.secondary_error.meaning is not Meaning.SIGNALLED for other in job.others
    )
    return set(range(-64, 0)) - {*POLITE_ENDS, ABORTED if may_be_the_watchdog or has_unranked_secondary_error else 0}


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
    culprits = [r for r in job.ranks if (r.status or 0) > 0 and not (r.secondary_error or r.was_told_to_end)]
    unranked = [r for r in job.reports(Meaning.EXIT) if r.worker.rank is None and (r.status or 0) > 0]
    alone = [other for other in job.others if (other.status or 0) > 0 and not (job.ranks or job.launcher_failed)]
    has_secondary_errors = any(
        rank.secondary_error and rank.secondary_error.meaning is not Meaning.SIGNALLED for rank in job.everyone
    )
    if any(other.secondary_error and other.secondary_error.trace for other in job.others):
        return None  # Those tracebacks without a rank are theirs.
    if culprits or alone:
        findings = exit_findings(culprits or alone)
    elif unranked and not has_secondary_errors and not job.has_rank_files:
        findings = [finding(Reason.EXITED, proof=[unranked[0].proof], status=unranked[0].status)]
    else:
        return None
    error = next((rank.last_error for rank in (*culprits, *alone) if rank.last_error), None)
    error = error or _error_before(job, next((rank.exit for rank in culprits), next(iter(unranked), None)))
    cause, hint = (error.cause, error.hint) if error else (None, None)
    if error:
        findings[0].proof.append(error.proof)

    def is_alike(rank: Rank) -> bool:
        if rank.last_error and error:
            return masked(rank.last_error.text) == masked(error.text)
        return rank in failed and not rank.last_error and rank.status == culprits[0].status

    failed = set(culprits)
    alike = list(filter(is_alike, job.ranks))
    if failed.issubset(alike) and are_all(job, len(alike)):
        found = finding(Reason.EXITED_ALIKE, alike, findings[0].proof, status=culprits[0].status if culprits else 1)
        return Verdict("all_failed", [found], [], error, cause, hint)
    return Verdict("error", findings, culprits, error, cause, hint)


def _error_before(job: Job, exit: Report | None) -> Error | None:
    """The error without a rank that stands shortly before the launcher's report."""
    errors = [
        error.last
        for writer in (job.others if exit and exit.worker.rank is not None else job.everyone)
        for error in writer.errors
        if exit
        and not error.last.is_secondary
        and error.last.record.file == exit.record.file
        and 0 < exit.record.line - error.last.record.line < _NEAR
    ]
    return max(errors, key=lambda error: (error.sign is not None, error.record.line), default=None)


def left_the_others(job: Job) -> Verdict | None:
    """Some ranks were merely hit, and the culprit is among the rest."""
    hit = [r for r in job.ranks if r.secondary_error or r.was_ended_by_others]
    hit += aborted_by_watchdog(job)
    if not (hit or job.launcher_failed):
        return None
    if missed := [rank for rank in job.ranks if rank.state.missed and not (rank.secondary_error or rank.state.end)]:
        return Verdict(
            "vanished",
            [finding(Reason.MISSED, missed, [r.state.missed.proof for r in missed if r.state.missed])],
            missed,
        )
    if (gone := silent(job)) and len(gone) < len(job.ranks):
        return Verdict("vanished", [finding(Reason.SILENT if gone[0].state.start else Reason.NEVER_WROTE, gone)], gone)
    rest = [rank for rank in job.ranks if not (rank.secondary_error or rank.collective or rank.was_raising)]
    left = [rank for rank in rest if rank.state.end and not rank.got_sigterm]
    if left and len(left) < len(job.ranks):
        return Verdict("error", [finding(Reason.EXITED_EARLY, left)], left, cause=Cause.PROGRAM)
    lost = any(rank.lost_a_peer for rank in job.ranks)
    if lost and job.has_rank_files and 0 < len(rest) <= len(job.ranks) / 2:
        return Verdict("vanished", [finding(Reason.LEFT_THE_GROUP, rest)], rest)
    return None
