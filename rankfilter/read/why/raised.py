"""The rules for a launch in which someone had an error of their own."""

import re
from collections.abc import Callable
from typing import NamedTuple

from rankfilter.read.merge.numbers import masked
from rankfilter.read.record import seconds
from rankfilter.read.why import ends
from rankfilter.read.why.evidence import Certainty, Error
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.sign import Cause, Hint, Meaning
from rankfilter.read.why.state import comes_after
from rankfilter.read.why.timeline import ABORTED
from rankfilter.read.why.verdict import Reason, Verdict, finding, numbers_of

_NEAR = 30  # Lines between a traceback that may have been caught and the end of the launch.
_NEXT = 3  # The same for a line that only looks like an error.
_FAR = 500  # Lines between two errors without a rank, beyond which the first belongs to something else.
_A_STEP, _HUNG = 10.0, 60.0  # Seconds after an error: for the others to end their step, and of silence.


class _Failure(NamedTuple):
    error: Error
    rank: Rank
    times: int = 1
    last_line: int = 0  # That of the last one like it.


def fatal_error(job: Job) -> Verdict | None:
    """An error in a collective may follow from a rank's death, so the rules for deaths come before it counts."""

    def counts(error: Error, rank: Rank) -> bool:
        is_torchs = re.match(r"Dist\w*Error", error.text) or (rank.collective and error.text.startswith("RuntimeError"))
        may_follow = error.cause is Cause.NETWORK or (is_torchs and not error.sign)
        return error.certainty is Certainty.FATAL and not may_follow

    return _by_errors(job, counts)


def likely_error(job: Job) -> Verdict | None:
    """A traceback that may have been caught counts if the launch failed right after it, or if the log ends there."""
    last_reports = job.reports(Meaning.EXIT, Meaning.FAILED, Meaning.STOP, Meaning.STOP_OR_CLEAN_UP)
    exits = job.reports(Meaning.EXIT)
    has_failed = job.launcher_failed or any(
        rank.secondary_error and ends.is_a_failure(rank.secondary_error, job) for rank in job.everyone
    )

    def counts(error: Error, rank: Rank) -> bool:
        is_a_scripts_next_line = exits and not error.trace and all(comes_after(error.record, e.record) for e in exits)
        if is_a_scripts_next_line and error.certainty is not Certainty.FATAL:
            return False
        if error.certainty is Certainty.FATAL or has_failed or (rank.state.end and rank.state.end.error):
            return True
        record = error.record
        reach = _NEAR if error.trace else _NEXT
        is_near = any(r.record.file == record.file and 0 < r.record.line - record.line < reach for r in last_reports)
        # A job's stdout may be in another file, and show that it went on.
        works_elsewhere = any(line.file != record.file for line in rank.state.progress)
        is_last = not (works_elsewhere or any(comes_after(line, record) for line in rank.state.lines))
        is_in_a_thread = "_bootstrap_inner" in error.trace
        return bool(record.origin.text) and not is_in_a_thread and (is_near or is_last)

    return _by_errors(job, counts)


def _by_errors(job: Job, counts: Callable[[Error, Rank], bool]) -> Verdict | None:
    ranked = [_Failure(r.raised, r) for r in job.ranks if r.raised and _is_over(r) and counts(r.raised, r)]
    if ranked:
        return _of_ranks(job, sorted(ranked, key=_order))
    unranked = [
        _Failure(error.first, other, error.count, error.last.record.line)
        for other in job.others
        for error in other.errors
        if not (error.first.is_secondary or other.state.is_alive or other.state.is_ray_worker)
        and error.first.certainty > Certainty.LOGGED
        and counts(error.first, other)
    ]
    return _of_unknown_ranks(job, unranked) if unranked else None


def _is_over(rank: Rank) -> bool:
    return rank.state.is_ray_worker or not rank.state.is_alive


def _order(failure: _Failure) -> tuple[str, int]:
    return failure.error.record.time, failure.error.record.line


def _of_ranks(job: Job, failures: list[_Failure]) -> Verdict:
    first = failures[0]
    alike = [failure.rank for failure in failures if _are_alike(failure.error, first.error)]
    later = [failure for failure in failures if not _are_alike(failure.error, first.error)]
    if not later and _is_everyones(job, first.error, len(alike)):
        verdict = Verdict("all_failed", [finding(Reason.RAISED_ALIKE, alike)])
    else:
        verdict = Verdict("error", [finding(Reason.RAISED_FIRST if later else Reason.RAISED, alike)], alike)
    if later:
        ranks, second = [failure.rank for failure in later], later[0].error
        verdict.findings.append(finding(Reason.RAISED_LATER, ranks, [second.proof], text=second.headline))
    return _verdict(job, verdict, first.error, first.rank)


def _is_everyones(job: Job, error: Error, count: int) -> bool:
    """A GPU's fault is that of its node, even if all ranks in the logs have it."""
    return ends.are_all(job, count) and error.cause is not Cause.GPU_FAULT


def _are_alike(error: Error, other: Error) -> bool:
    """Each rank that runs out of memory tells of other amounts, in other units."""
    if error.sign and error.sign is other.sign and error.cause in (Cause.GPU_MEMORY, Cause.RENDEZVOUS, Cause.MISMATCH):
        return True
    return masked(error.headline) == masked(other.headline)


def _of_unknown_ranks(job: Job, failures: list[_Failure]) -> Verdict:
    """The error's lines have no rank. The launcher may have named it."""
    failures.sort(key=_order)
    last_lines = {own.error.record.file: own.last_line for own in sorted(failures, key=lambda own: own.last_line)}
    chosen = next(own for own in failures if last_lines[own.error.record.file] - own.last_line < _FAR)
    first, writer = chosen.error, chosen.rank
    count = sum(failure.times for failure in failures if _are_alike(failure.error, first))
    failed = [r for r in job.ranks if r.exit and not (r.secondary_error or r.was_told_to_end)]
    failed = [rank for rank in failed if (rank.status or 0) > 0 or rank.status == ABORTED]
    if _is_everyones(job, first, max(count, len(failed))) and len({rank.status for rank in failed}) < 2:
        reason = Reason.RAISED_ALIKE if len(failed) >= count else Reason.PRINTED_OFTEN
        return _verdict(
            job, Verdict("all_failed", [finding(reason, failed, [first.proof], count=count)]), first, writer
        )

    verdict = Verdict("error", [finding(Reason.UNRANKED, proof=[first.proof])])
    victims = set(numbers_of(rank for rank in job.ranks if rank.secondary_error))
    if any(
        other.secondary_error and other.secondary_error.certainty > Certainty.LOGGED and other.secondary_error.trace
        for other in job.others
    ):
        pass  # The worker that the launcher saw fail may be one that only had that secondary error.
    elif failed:
        verdict.culprits = failed
        verdict.findings += ends.exit_findings(failed)
    elif job.size and victims and len(victims) == job.size - 1 and not job.has_rank_files:
        verdict.culprits = ends.ranks_numbered(job, set(range(job.size)) - victims)
        verdict.findings.append(finding(Reason.ONLY_ONE_LEFT, verdict.culprits))
    return _verdict(job, verdict, first, writer)


def _verdict(job: Job, verdict: Verdict, error: Error, writer: Rank) -> Verdict:
    """Fill in the error and its cause."""
    sign = error.sign
    if sign and sign.cause is Cause.CRASH:  # The lines before an abort may tell more.
        sign = ends.telling_sign(writer) or sign
    verdict.error, verdict.cause, verdict.hint = (
        error,
        sign.cause if sign else Cause.PROGRAM,
        sign.hint if sign else None,
    )
    if verdict.cause is Cause.GPU_FAULT and not verdict.culprits and writer.host:
        verdict.failed_nodes = [writer.host]
    kills = job.reports(Meaning.OUT_OF_MEMORY)
    if kills and (verdict.hint == Hint.WORKER_KILLED or any(kill.record is error.record for kill in kills)):
        verdict.cause, verdict.hint = Cause.HOST_MEMORY, None
        verdict.findings.append(finding(Reason.OUT_OF_MEMORY, proof=[kills[0].proof]))
    if verdict.cause is Cause.MISMATCH:  # The rank that notices needn't be the one that differs.
        verdict.culprits = []
    return verdict


def last_words(job: Job) -> Verdict | None:
    """A rank logged an error and said nothing more, and the others then lost it, or hung until they were stopped."""
    spoke = [
        _Failure(rank.last_error, rank)
        for rank in job.ranks
        if rank.last_error
        and not (rank.secondary_error or rank.collective)
        and rank.last_error.record == rank.last_line
    ]
    if not spoke:
        return None
    first = min(spoke, key=_order)
    error, rank = first.error, first.rank
    was_lost = any(other.lost_a_peer for other in job.ranks)
    is_awaited = any(other.timed_out for other in job.ranks)
    has_left = rank.state.end and not rank.got_sigterm and any(other.was_told_to_end for other in job.ranks)
    if not ((was_lost and not is_awaited) or has_left or _hung_after(job, error)):
        return None
    if any(gone.state.stack or gone is not rank for gone in ends.silent(job)):
        return None  # A rank was killed, and an error that it had logged may have nothing to do with that.
    alike = [failure.rank for failure in spoke if _are_alike(failure.error, error)]
    if ends.are_all(job, len(alike)):
        return _verdict(job, Verdict("all_failed", [finding(Reason.RAISED_ALIKE, alike)]), error, rank)
    return _verdict(job, Verdict("error", [finding(Reason.LOGGED_LAST, alike, [error.proof])], alike), error, rank)


def _hung_after(job: Job, error: Error) -> bool:
    """Whether no rank did another step between this exception and a stop that came much later."""
    time = seconds(error.record.time)
    went_on = any(seconds(line.time) > time + _A_STEP for rank in job.ranks for line in rank.state.progress)
    return bool(job.stop and error.trace and time and not went_on and seconds(job.stop.time) > time + _HUNG)
