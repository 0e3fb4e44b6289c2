"""The rules for a launch in which someone had an error of their own."""

from collections.abc import Callable
from typing import NamedTuple

from rankfilter.read.evidence.errors import has_exception, may_follow_a_death
from rankfilter.read.evidence.kinds import Certainty, Error, Order
from rankfilter.read.evidence.state import Repeated, comes_after, stands_above
from rankfilter.read.record import seconds
from rankfilter.read.why import ends
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.timeline import ABORTED
from rankfilter.read.why.verdict import Reason, Verdict, finding, numbers_of
from rankfilter.signs.numbers import masked
from rankfilter.signs.sign import Cause, Hint, Meaning

_TRACEBACK_TO_END = 30  # The most lines between a traceback that may have been caught and the end of the launch.
_LINE_TO_END = 3  # The same for a line that only looks like an error.
_ERROR_TO_ERROR = 500  # Lines between two errors without a rank, beyond which the first belongs to something else.
_STEP_SECONDS = 10.0  # For so long after an error, the other ranks may still end their step.
_HANG_SECONDS = 60.0  # A job that does nothing for so long after an error has hung.


class Failure(NamedTuple):
    error: Error
    rank: Rank
    times: int = 1
    last_line: int = 0  # That of the last one like it.


def fatal_error(job: Job) -> Verdict | None:
    """An error in a collective may follow from a rank's death, so the rules for deaths come before it counts."""

    def counts(error: Error, rank: Rank) -> bool:
        return error.certainty is Certainty.FATAL and not may_follow_a_death(error, rank.collective)

    failures = _failures(job, counts)
    return verdict_on(job, _of_workers_before(failures, job) or failures)


def _of_workers_before(failures: list[Failure], job: Job) -> list[Failure]:
    """A driver often fails only because a worker has, whose traceback then stands shortly above its own."""
    if not failures or any(own.rank.number is not None or own.rank.state.origin.is_a_worker for own in failures):
        return []
    of_driver = min(failures, key=_order).error
    quotes_a_worker = of_driver.headline != of_driver.text.partition("\n")[0]
    if of_driver.sign or (quotes_a_worker and any(writer.state.progress for writer in job.everyone)):
        return []  # Workers of a job that runs also print exceptions which they survive.

    def may_be_behind_it(error: Repeated, worker: Rank) -> bool:
        last = error.last.record
        if not (has_exception(error.first.record) and stands_above(last, of_driver.record, within=_ERROR_TO_ERROR)):
            return False
        return not job.has_survived(error.last) and len(worker.ordinary_lines_after(last)) <= 1

    workers = [other for other in job.others if other.state.origin.is_a_worker]
    return [
        Failure(error.first, worker, error.count, error.last.record.line)
        for worker in workers
        for error in worker.own_errors
        if may_be_behind_it(error, worker)
    ]


def likely_error(job: Job) -> Verdict | None:
    """A traceback that may have been caught counts if the launch failed or was stopped right after it."""
    exits = job.reports(Meaning.EXIT)
    has_failed = job.launcher_failed or any(
        own.meaning is not Meaning.SIGNALLED for own in ends.secondary_failures(job)
    )

    def counts(error: Error, rank: Rank) -> bool:
        is_a_scripts_next_line = exits and not error.trace and all(comes_after(error.record, e.record) for e in exits)
        if is_a_scripts_next_line and error.certainty is not Certainty.FATAL:
            return False
        if error.certainty is Certainty.FATAL or has_failed or (rank.state.end and rank.state.end.error):
            return True
        is_in_a_thread = "_bootstrap_inner" in error.trace
        return error.order is Order.PLACE and not is_in_a_thread and _stands_before_an_end(error, job)

    return verdict_on(job, _failures(job, counts))


def _stands_before_an_end(error: Error, job: Job) -> bool:
    reports = job.reports(Meaning.EXIT, Meaning.FAILED, Meaning.STOP, Meaning.STOP_OR_CLEAN_UP)
    reach = _TRACEBACK_TO_END if error.trace else _LINE_TO_END
    return any(stands_above(error.record, report.record, within=reach) for report in reports)


def _failures(job: Job, counts: Callable[[Error, Rank], bool]) -> list[Failure]:
    """Those of ranks if there are any, and else those of the other writers."""
    ranked = [Failure(r.raised, r) for r in job.ranks if r.raised and _is_over(r) and counts(r.raised, r)]
    ranked = [failure for failure in ranked if not answers_the_launcher(failure.error, failure.rank, job)]
    others = [other for other in job.others if not (other.state.is_alive or other.state.is_ray_worker)]
    return ranked or [
        Failure(error.first, other, error.count, error.last.record.line)
        for other in others
        for error in other.own_errors
        if error.first.certainty > Certainty.LOGGED and counts(error.first, other)
    ]


def verdict_on(job: Job, failures: list[Failure]) -> Verdict | None:
    if ranked := [failure for failure in failures if failure.rank.number is not None]:
        return _of_ranks(job, sorted(ranked, key=_order))
    return _of_unknown_ranks(job, failures) if failures else None


def answers_the_launcher(error: Error, rank: Rank, job: Job) -> bool:
    """Another rank had failed by itself, and this one raised only when it was told to end, as a handler may."""
    told = rank.state.told_to_end
    if not (told and comes_after(error.record, told.record)):
        return False
    return any(other.exit and not (other.state.told_to_end or other.secondary_error) for other in job.ranks)


def _is_over(rank: Rank) -> bool:
    return rank.state.is_ray_worker or not rank.state.is_alive


def _order(failure: Failure) -> tuple[str, int]:
    return failure.error.record.time, failure.error.record.line


def _of_ranks(job: Job, failures: list[Failure]) -> Verdict:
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
    return _with_its_cause(job, verdict, first.error, first.rank)


def _is_everyones(job: Job, error: Error, count: int) -> bool:
    """A GPU's fault is that of its node, even if all ranks in the logs have it."""
    return ends.are_all(job, count) and error.cause is not Cause.GPU_FAULT


def _are_alike(error: Error, other: Error) -> bool:
    """Each rank that runs out of memory tells of other amounts, in other units."""
    if error.sign and error.sign is other.sign and error.cause in (Cause.GPU_MEMORY, Cause.RENDEZVOUS, Cause.MISMATCH):
        return True
    return masked(error.headline) == masked(other.headline)


def _of_unknown_ranks(job: Job, failures: list[Failure]) -> Verdict:
    """The error's lines have no rank. The launcher may have named it."""
    failures.sort(key=_order)
    last_lines = {own.error.record.log: own.last_line for own in sorted(failures, key=lambda own: own.last_line)}
    chosen = next(own for own in failures if last_lines[own.error.record.log] - own.last_line < _ERROR_TO_ERROR)
    first, writer = chosen.error, chosen.rank
    count = sum(failure.times for failure in failures if _are_alike(failure.error, first))
    failed = list(filter(_exited_as_after_an_exception, job.ranks))
    has_ranks = job.least_size > 1 or job.launcher_failed  # Otherwise one process may have printed it again.
    if has_ranks and _is_everyones(job, first, max(count, len(failed))) and len({rank.status for rank in failed}) < 2:
        reason = Reason.RAISED_ALIKE if len(failed) >= count else Reason.PRINTED_OFTEN
        verdict = Verdict("all_failed", [finding(reason, failed, [first.proof], count=count)])
        return _with_its_cause(job, verdict, first, writer)

    verdict = Verdict("error", [finding(Reason.UNRANKED, proof=[first.proof])])
    _name_the_raisers(job, verdict, failed, first.record.origin.pod)
    return _with_its_cause(job, verdict, first, writer)


def _exited_as_after_an_exception(rank: Rank) -> bool:
    if not rank.exit or rank.secondary_error or rank.was_told_to_end:
        return False
    return rank.has_a_failing_status or rank.status == ABORTED


def _name_the_raisers(job: Job, verdict: Verdict, failed: list[Rank], pod: str | None) -> None:
    """They are those that the launcher saw fail, or else the one rank that is no victim."""
    if any(error.certainty > Certainty.LOGGED and error.trace for error in ends.secondary_errors(job.others)):
        return  # The worker that the launcher saw fail may be one that only had that secondary error.
    if pod:  # Only a rank of that pod can have raised it.
        failed = [rank for rank in failed if rank.state.origin.pod in (pod, None)]
    victims = set(numbers_of(rank for rank in job.ranks if rank.secondary_error))
    if failed:
        verdict.culprits = failed
        verdict.findings += ends.exit_findings(failed)
    elif job.size and victims and len(victims) == job.size - 1 and not job.has_rank_files:
        verdict.culprits = ends.ranks_numbered(job, set(range(job.size)) - victims)
        verdict.findings.append(finding(Reason.ONLY_ONE_LEFT, verdict.culprits))


def _with_its_cause(job: Job, verdict: Verdict, error: Error, writer: Rank) -> Verdict:
    """The verdict, with the error and its cause filled in."""
    sign = error.sign
    if sign and sign.cause is Cause.CRASH:  # The lines before an abort may tell more.
        sign = ends.telling_sign(writer) or sign
    verdict.error = error
    verdict.cause, verdict.hint = (sign.cause, sign.hint) if sign else (Cause.PROGRAM, None)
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
    free = [rank for rank in job.ranks if not (rank.secondary_error or rank.collective)]
    spoke = [Failure(r.last_error, r) for r in free if r.last_error and r.last_error.record == r.last_line]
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
        return _with_its_cause(job, Verdict("all_failed", [finding(Reason.RAISED_ALIKE, alike)]), error, rank)
    verdict = Verdict("error", [finding(Reason.LOGGED_LAST, alike, [error.proof])], alike)
    return _with_its_cause(job, verdict, error, rank)


def _hung_after(job: Job, error: Error) -> bool:
    """Whether no rank did another step between this exception and a stop that came much later."""
    time = seconds(error.record.time)
    went_on = any(seconds(line.time) > time + _STEP_SECONDS for rank in job.ranks for line in rank.state.progress)
    return bool(job.stop and error.trace and time and not went_on and seconds(job.stop.time) > time + _HANG_SECONDS)
