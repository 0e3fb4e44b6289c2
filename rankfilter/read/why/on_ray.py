"""The rule for a Ray job.

Ray ends its actors without a word when the driver exits, and an actor lives on after an exception. So a worker's end
says nothing. The driver's says whether the job failed, and its exception often names the worker at fault.
"""

import re

from rankfilter.read.why import ends, raised, stalls, waits
from rankfilter.read.why.evidence import Certainty, Error
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.sign import Cause, Meaning
from rankfilter.read.why.verdict import Reason, Verdict, finding

_DIED = re.compile(r"actor died|actor is dead|worker died|worker\(s\) were killed|health check failed", re.IGNORECASE)
_PID = re.compile(r"\bpid[=:] ?(\d{1,9})", re.IGNORECASE)
_RECENT = 300.0  # Seconds in which a worker on another machine may simply not have finished yet.


def ray_job(job: Job, quiet_for: float) -> Verdict | None:
    """`quiet_for` is the seconds since the job's last record. None leaves the job to the other rules."""
    driver, workers = job.driver, [rank for rank in job.everyone if rank is not job.driver]
    if driver and driver.state.end and not (driver.state.end.error or driver.status or job.stop):
        return Verdict("ok", [finding(Reason.DRIVER_ENDED, proof=[driver.proof])], failed=False)
    alive = [rank for rank in ([driver] if driver else job.ranks) if rank.state.is_alive]
    if alive:
        return Verdict("unknown", [finding(Reason.RUNNING, job.ranks or alive)], failed=False)
    error = _exception_of(driver) if driver else None
    named = _named_by(error, workers) if error else []
    if verdict := _raised(job, named, error) or _waited(job) or _died(job, named, error) or _lost_by_peers(job):
        return verdict
    if driver and error and (own := driver.raised) and own.cause:
        return Verdict("error", [finding(Reason.DRIVER_RAISED, proof=[own.proof])], [], own, own.cause, own.hint)
    if driver or job.stop or job.launcher_failed:
        return None
    are_over = quiet_for > _RECENT or all(rank.state.end or rank.state.is_alive is False for rank in job.ranks)
    if are_over and all(len({rank.step for rank in role.ranks} - {None}) < 2 for role in job.roles):
        return Verdict("ok", [finding(Reason.NO_DRIVER)], failed=False)
    return Verdict("unknown", [finding(Reason.NO_END if are_over else Reason.NO_END_YET, job.ranks)], failed=False)


def _exception_of(driver: Rank) -> Error | None:
    """The one that ended it, even if that only reports on a worker."""
    note = driver.state.end and driver.state.end.record
    if not note or note.field("outcome") != "exception":
        return None
    return Error(note, str(note.field("cause")), Certainty.FATAL)


def _named_by(error: Error, workers: list[Rank]) -> list[Rank]:
    """Of nested tasks, the innermost is named last. Workers on several nodes may share a pid."""
    pids = [int(pid) for pid in _PID.findall(error.text)]
    return next(filter(None, ([own for own in workers if own.state.origin.pid == pid] for pid in reversed(pids))), [])


def _raised(job: Job, named: list[Rank], of_driver: Error | None) -> Verdict | None:
    """An exception that ended no rank's work, or that isn't the one which the driver died of, was an answer."""
    if of_driver and not re.search("Ray|Actor|Worker|Training", of_driver.text.partition("\n")[0]):
        return None
    own = [rank for rank in named if rank.raised]
    if of_driver and _DIED.search(of_driver.text) and not own:
        return None
    suspects = [rank for rank in job.ranks if rank.raised and (not own or rank.role == own[0].role)] or own
    first = min(suspects, key=lambda rank: rank.raised.record.time if rank.raised else "", default=None)
    if first is None or first.raised is None:
        return None
    if role := next((role for role in job.roles if first in role.ranks), None):
        return raised.likely_error(role)
    return Verdict(
        "error", [finding(Reason.RAISED, [first])], [first], first.raised, first.raised.cause, first.raised.hint
    )


def _waited(job: Job) -> Verdict | None:
    rules = (waits.at_different_places, stalls.open_call, waits.different_calls, waits.never_arrived)
    return next(filter(None, (rule(role) for role in job.roles for rule in rules)), None)


def _died(job: Job, named: list[Rank], of_driver: Error | None) -> Verdict | None:
    if verdict := next(filter(None, map(ends.killed_or_crashed, job.roles)), None):
        return verdict
    if not (of_driver and _DIED.search(of_driver.text)):
        return None
    culprits = [rank for rank in named if not rank.secondary_error]
    if not culprits and (verdict := _lost_by_peers(job)):
        return verdict
    cause = Cause.HOST_MEMORY if "low on memory" in of_driver.text or job.reports(Meaning.OUT_OF_MEMORY) else None
    found = finding(Reason.ACTOR_DIED, culprits, [of_driver.proof])
    return Verdict("vanished", [found], culprits, of_driver, cause)


def _lost_by_peers(job: Job) -> Verdict | None:
    """The driver may first hear of a rank that only lost its connection to the one that died."""
    for role in job.roles:
        rest = [rank for rank in role.ranks if not rank.secondary_error]
        if any(rank.lost_a_peer for rank in role.ranks) and 0 < len(rest) <= len(role.ranks) / 2:
            return Verdict("vanished", [finding(Reason.LEFT_THE_GROUP, rest)], rest)
    return None
