"""What a verdict is worth if it rests on the ranks of one node, as that of a launcher does."""

import copy

from rankfilter.read.evidence.errors import may_follow_a_death
from rankfilter.read.evidence.kinds import Certainty
from rankfilter.read.why.job import Job
from rankfilter.read.why.verdict import Reason, Verdict
from rankfilter.signs.sign import Cause, Meaning

# These rest on what the culprit itself did. The others blame whoever is left, and there the culprit may be elsewhere.
_OWN_ERRORS = (Reason.RAISED, Reason.RAISED_FIRST, Reason.RAISED_ALIKE, Reason.LOGGED_LAST, Reason.NOT_FINITE)
_OWN_ENDS = (Reason.EXITED, Reason.EXITED_ALIKE, Reason.KILLED, Reason.CRASHED)
_SEEN_LATE = (Reason.HUNG, Reason.BUSY, Reason.DID_NOT_ARRIVE, Reason.NOT_ENQUEUED, Reason.OTHER_CALL)


def without_absent_ranks(job: Job) -> Job:
    """The rules would take the ranks of other nodes for ones that never wrote a line."""
    here = copy.copy(job)
    here.ranks = [rank for rank in job.ranks if rank.last_line or rank.exit or rank.state.told_to_end]
    here.everyone = [*here.ranks, *here.others]
    here.noted = here.ranks if job.has_rank_files else job.noted
    return here


def is_whole(job: Job) -> bool:
    """Whether all of the job's ranks are here."""
    return not job.ranks or len(job.ranks) >= job.least_size


def holds_a_culprit(job: Job, verdict: Verdict) -> bool:
    """Whether the verdict would stand, whatever the other nodes' logs show."""
    reason, culprits = verdict.findings[0].reason, verdict.culprits
    if _was_raised_after_a_signal(verdict):
        return False
    if reason in _SEEN_LATE:
        return all(rank.saved_frames or rank.state.positions for rank in culprits)
    if verdict.cause is Cause.CRASH and any(rank.had_foreign_abort for rank in culprits):
        return False  # NCCL's watchdog ends a rank that waits in this way.
    if any(rank.raised and may_follow_a_death(rank.raised, rank.collective) for rank in culprits):
        return False
    return reason in (*_OWN_ERRORS, *_OWN_ENDS) or verdict.cause is Cause.HOST_MEMORY


def holds_only_victims(job: Job) -> bool:
    """After a timeout, a rank that was merely told to end may be the one that the others waited for."""
    has_lost_a_peer = any(rank.lost_a_peer for rank in job.ranks) and not any(rank.timed_out for rank in job.ranks)
    return all(
        rank.secondary_error
        or rank.collective
        or (rank.pause and rank.pause.waits_in)
        or (has_lost_a_peer and (rank.was_told_to_end or not rank.state.end))
        for rank in job.ranks
    )


def may_stop_retries(job: Job, verdict: Verdict) -> bool:
    """Whether a verdict with the action `fix` is sure enough to end the job for good."""
    if job.reports(Meaning.STOP, Meaning.STOP_OR_CLEAN_UP) or _was_raised_after_a_signal(verdict):
        return False  # Programs raise all kinds of errors when they are preempted.
    error = verdict.error
    if is_whole(job):
        launchers = [other for other in job.others if other.state.start and other.state.start.field("launcher")]
        is_the_launchers = error and any(error.record.origin == other.state.origin for other in launchers)
        return bool(verdict.culprits) or not is_the_launchers
    if not holds_a_culprit(job, verdict) or not (verdict.culprits or verdict.verdict == "all_failed"):
        return False
    # A victim may log some error and exit too.
    has_raised = error and not error.is_secondary and error.certainty > Certainty.LOGGED
    return bool(has_raised) or verdict.cause is Cause.HOST_MEMORY


def _was_raised_after_a_signal(verdict: Verdict) -> bool:
    """Whether the launcher had told each culprit to end before the error came."""
    reports, error = [rank.state.told_to_end for rank in verdict.culprits], verdict.error
    if not (error and reports and verdict.verdict == "error"):
        return False
    return all(report and report.time < error.record.time for report in reports)
