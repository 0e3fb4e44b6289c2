"""The rule for a Ray job.

Ray ends its actors without a word when the driver exits, and an actor lives on after an exception. So a worker's end
says nothing. The driver's says whether the job failed, and its exception often names the worker at fault.
"""

import re

from rankfilter.read.evidence.kinds import Certainty, Error
from rankfilter.read.why import ends, hangs, open_calls, raised, waits
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.verdict import Reason, Verdict, finding
from rankfilter.signs.sign import Cause, Hint, Meaning

_DIED = re.compile(r"actor died|actor is dead|worker died|worker\(s\) were killed|health check failed", re.IGNORECASE)
_TELLS_OF_A_WORKER = re.compile("Ray|Actor|Worker|Training")  # In the first line of the driver's exception.
_PID = re.compile(r"\bpid[=:] ?(\d{1,9})", re.IGNORECASE)


def ray_job(job: Job, *, is_recent: bool) -> Verdict | None:
    """`is_recent` says that a worker elsewhere may not have finished yet. None leaves the job to the other rules."""
    driver, workers = job.driver, [rank for rank in job.everyone if rank is not job.driver]
    if driver and driver.has_ended_well and not job.stop:
        return Verdict("ok", [finding(Reason.DRIVER_ENDED, proof=[driver.proof])], failed=False)
    alive = [rank for rank in ([driver] if driver else job.ranks) if rank.state.is_alive]
    if alive:
        running = Verdict("unknown", [finding(Reason.RUNNING, job.ranks or alive)], failed=False)
        return next(filter(None, map(hangs.hang, job.roles)), running)
    error = _exception_of(driver) if driver else None
    named = _named_by(error, workers) if error else []
    verdict = _raised(job, named, error) or _waited(job) or _died(job, named, error) or _lost_by_peers(job)
    if verdict:
        return verdict
    if driver:
        return _of_the_driver(driver) if error else None
    return _without_a_driver(job, is_recent)


def _of_the_driver(driver: Rank) -> Verdict | None:
    own = driver.raised
    if not (own and own.cause):
        return None
    return Verdict("error", [finding(Reason.DRIVER_RAISED, proof=[own.proof])], [], own, own.cause, own.hint)


def _without_a_driver(job: Job, is_recent: bool) -> Verdict | None:
    """The job seems to have ended well if its workers are gone, and each role's reached the same step."""
    if job.stop or job.launcher_failed:
        return None
    are_over = not is_recent or all(rank.state.end or rank.state.is_alive is False for rank in job.ranks)
    if are_over and all(len({rank.step for rank in role.ranks} - {None}) < 2 for role in job.roles):
        return Verdict("ok", [finding(Reason.NO_DRIVER)], failed=False)
    return Verdict("unknown", [finding(Reason.NO_END if are_over else Reason.NO_END_YET, job.ranks)], failed=False)


def worker_died(job: Job) -> Verdict | None:
    """Ray or vLLM says that one of its processes is gone, and no line says why."""
    deaths = [report for report in job.reports(Meaning.FAILED) if report.sign.hint is Hint.WORKER_DIED]
    if not deaths:
        return None
    error = next(iter(ends.secondary_errors(job.everyone)), None)
    error = error or Error(deaths[0].record, deaths[0].text, Certainty.FATAL)
    found = finding(Reason.ACTOR_DIED, proof=[death.proof for death in deaths[:2]])
    return Verdict("vanished", [found], error=error, hint=Hint.WORKER_DIED)


def _exception_of(driver: Rank) -> Error | None:
    """The one that ended it, even if that only reports on a worker."""
    note = driver.state.end and driver.state.end.record
    if not note or note.field("outcome") != "exception":
        return None
    return Error(note, str(note.field("cause")), Certainty.FATAL)


def _named_by(error: Error, workers: list[Rank]) -> list[Rank]:
    """Of nested tasks, the innermost is named last. Workers on several nodes may share a pid."""
    pids = [int(pid) for pid in _PID.findall(error.text)]
    for pid in reversed(pids):
        if named := [worker for worker in workers if worker.state.origin.pid == pid]:
            return named
    return []


def _raised(job: Job, named: list[Rank], of_driver: Error | None) -> Verdict | None:
    """A worker's exception goes to the driver, which may handle it. So it doesn't count if that died of another."""
    if of_driver and not _TELLS_OF_A_WORKER.search(of_driver.text.partition("\n")[0]):
        return None
    own = [rank for rank in named if rank.raised]
    if of_driver and _DIED.search(of_driver.text) and not own:
        return None
    suspects = [rank for rank in job.ranks if rank.raised and (not own or rank.role == own[0].role)] or own
    first = min(suspects, key=lambda rank: rank.raised.record.time if rank.raised else "", default=None)
    if not (first and (error := first.raised)):
        return None
    if role := next((role for role in job.roles if first in role.ranks), None):
        return raised.likely_error(role)
    return Verdict("error", [finding(Reason.RAISED, [first])], [first], error, error.cause, error.hint)


def _waited(job: Job) -> Verdict | None:
    rules = (waits.at_different_places, open_calls.never_ended, hangs.hang, waits.different_calls, waits.never_arrived)
    return next(filter(None, (rule(role) for role in job.roles for rule in rules)), None)


def _died(job: Job, named: list[Rank], of_driver: Error | None) -> Verdict | None:
    if verdict := next(filter(None, map(ends.killed_or_crashed, job.roles)), None):
        return verdict
    if not (of_driver and _DIED.search(of_driver.text)) or job.stop:
        return None
    culprits = [rank for rank in named if not rank.secondary_error]
    if not culprits and (verdict := _lost_by_peers(job)):
        return verdict
    cause = Cause.HOST_MEMORY if "low on memory" in of_driver.text or job.reports(Meaning.OUT_OF_MEMORY) else None
    found = finding(Reason.ACTOR_DIED, culprits, [of_driver.proof])
    return Verdict("vanished", [found], culprits, of_driver, cause)


def _lost_by_peers(job: Job) -> Verdict | None:
    """The driver may first hear of a rank that only lost its connection to the one that died."""
    verdicts = (ends.left_the_group(role, [r for r in role.ranks if not r.secondary_error]) for role in job.roles)
    return next(filter(None, verdicts), None)
