"""The rules in their order. Each is a pure function of the job, and gives a verdict if it applies.

Causes are told from secondary errors by their kind first, and by time only then.
"""

from collections.abc import Callable

from rankfilter.read.evidence.kinds import Error
from rankfilter.read.record import seconds
from rankfilter.read.why import causes, ends, hangs, last_errors, numerics, on_nodes, on_ray, open_calls, raised, waits
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.timeline import TERMINATED
from rankfilter.read.why.verdict import Reason, Verdict, finding
from rankfilter.signs.sign import Cause, Hint, Meaning

RECENT_SECONDS = 300.0  # For so long after its last word, a rank on another machine may simply not have finished.
_SECONDARY_ERRORS = {
    Meaning.TIMED_OUT: Reason.TIMED_OUT,
    Meaning.LOST_PEER: Reason.LOST_PEER,
    Meaning.SIGNALLED: Reason.SIGNALLED,
}


def ended_well(job: Job) -> Verdict | None:
    successes = job.reports(Meaning.SUCCESS)
    if not job.noted:
        has_ended = bool(successes) and len({report.worker.pid for report in successes}) >= job.least_size
    else:
        has_ended = all(rank.has_ended_well and not _ended_while_stalled(rank) for rank in job.noted)
    # A stop counts even if the ranks then ended in good order.
    ends_badly = any(r.status != 0 for r in job.reports(Meaning.STOP, Meaning.EXIT, Meaning.OUT_OF_MEMORY))
    fails_later = not job.has_rank_files and any(other.raised for other in job.everyone)
    if not has_ended or ends_badly or fails_later:
        return None
    return Verdict("ok", [finding(Reason.ALL_ENDED, proof=[report.proof for report in successes[:3]])], failed=False)


def _ended_while_stalled(rank: Rank) -> bool:
    return rank.is_stalled and rank.state.ended_in_a_stall


def node_failed(job: Job) -> Verdict | None:
    """Whatever the ranks said about it, they only lost their peers."""
    return stopped(job) if job.stop and job.stop.sign.cause is Cause.NODE_FAILURE else None


def stopped(job: Job) -> Verdict | None:
    if not (stop := job.stop):
        return None
    found = finding(Reason.STOPPED, proof=[stop.proof])
    nodes = list(dict.fromkeys(report.worker.node for report in job.reports(Meaning.STOP) if report.worker.node))
    return Verdict("stopped", [found], cause=stop.sign.cause, hint=stop.sign.hint, failed_nodes=nodes)


def terminated(job: Job) -> Verdict | None:
    """SIGTERM came, and nothing had gone wrong before."""
    stops = job.reports(Meaning.STOP_OR_CLEAN_UP)
    hit = [rank for rank in job.everyone if rank.was_ended_by_others]
    failures = [report for report in job.reports(Meaning.EXIT, Meaning.FAILED) if report.status not in (0, TERMINATED)]
    polite = [report for report in job.reports(Meaning.EXIT) if report.status == TERMINATED]
    has_hit_most = not job.has_rank_files or len(hit) > len(job.ranks) / 2
    got_sigterm = stops or ((hit or polite) and has_hit_most)
    # If the others got SIGTERM, a few that didn't were dead already.
    dead = [rank for rank in ends.silent(job) if rank.state.stack]
    if not got_sigterm or failures or 0 < len(dead) <= len(hit):
        return None
    # A launcher also sends SIGTERM when a worker has failed.
    # So without its own word, a secondary error speaks against a stop.
    if not stops and any(rank.is_a_victim and not rank.got_sigterm for rank in job.everyone):
        return None
    if stuck := next((stop for stop in stops if stop.worker.node), None):
        found = finding(Reason.STOPPED, proof=[stuck.proof])
        return Verdict("stopped", [found], cause=stuck.sign.cause, failed_nodes=[stuck.worker.node or ""])
    found = finding(Reason.SIGTERM, hit, [report.proof for report in (*stops, *polite)][:2])
    return Verdict("stopped", [found], cause=Cause.CANCELLED, hint=Hint.SIGTERM)


def only_secondary_errors(job: Job) -> Verdict | None:
    """It failed, and the rank that knows why has left nothing here."""
    secondary_errors = ends.secondary_failures(job)
    told = [rank for rank in job.ranks if rank.was_ended_by_others]
    if not (secondary_errors or told or job.launcher_failed):
        return None
    error = max(secondary_errors, key=lambda error: error.cause is not None, default=None)
    reports = job.reports(Meaning.EXIT, Meaning.FAILED, Meaning.TOLD_TO_END)
    proof = [error.proof] if error else [report.proof for report in reports[:2]]
    cause, hint = (error.cause, error.hint) if error else (None, None)
    if cause is Cause.RENDEZVOUS:
        return Verdict("all_failed", [finding(Reason.NEVER_MET, proof=proof)], [], error, cause, hint)
    if error and error.trace and cause is Cause.NETWORK:
        return Verdict("error", [finding(Reason.NETWORK, proof=proof)], [], error, cause, hint)
    return Verdict("unknown", [finding(Reason.NO_CAUSE, told, proof)], [], error, cause, hint)


def nothing_failed(job: Job, now: float) -> Verdict:
    unfinished = [rank for rank in job.noted if not rank.state.end]
    if running := [rank for rank in unfinished if rank.state.is_alive]:
        return Verdict("unknown", [finding(Reason.RUNNING, running)], failed=False)
    if not unfinished:
        return Verdict("unknown", [finding(Reason.NO_END)], failed=False)
    if not any(rank.state.start for rank in unfinished):
        return Verdict("unknown", [finding(Reason.FILES_MISSING, unfinished)], failed=False)
    are_dead = all(rank.state.is_alive is False or not rank.state.start for rank in unfinished)
    if are_dead or (len(unfinished) < len(job.noted) and not _is_recent(job, now)):
        return ends.vanished(job, unfinished)
    return Verdict("unknown", [finding(Reason.NO_END_YET, unfinished)], failed=False)


RULES: list[Callable[[Job], Verdict | None]] = [
    ended_well,
    on_nodes.ended_well,
    waits.at_different_places,
    raised.fatal_error,
    node_failed,
    ends.out_of_memory,
    open_calls.never_ended,
    hangs.hang,
    last_errors.traceback_before_the_kills,
    ends.killed_or_crashed,
    raised.likely_error,
    waits.different_calls,
    on_nodes.one_was_stopped,
    on_nodes.lost,
    on_nodes.cut_short,
    ends.exited,
    raised.last_words,
    waits.never_arrived,
    stopped,
    terminated,
    ends.left_the_others,
    last_errors.traceback_at_the_end,
    on_ray.worker_died,
    only_secondary_errors,
    last_errors.line_at_the_end,
    on_nodes.unfinished,
]


def judge(job: Job, now: float) -> Verdict:
    """`now` is in seconds since 1970."""
    verdict = _by_the_first_rule(job, now)
    seems_fine = verdict.verdict == "ok" or verdict.findings[0].reason is Reason.FILES_MISSING
    if seems_fine and (unsure := ends.with_unknown_status(job)):
        verdict = Verdict("unknown", [finding(Reason.STATUS_HIDDEN, unsure)], failed=False)
    # A victim's timeout says less than the last words of the rank that it waited for.
    has_only_a_victims_error = verdict.error and verdict.error.is_secondary and verdict.culprits
    if verdict.verdict != "ok" and (not verdict.error or has_only_a_victims_error):
        verdict.error = _last_error(job, verdict) or verdict.error
    if verdict.failed:
        ends.look_for_a_memory_kill(job, verdict)
        verdict = numerics.traced_to_its_onset(job, verdict)
        causes.settle(job, verdict)
        _add_the_victims(job, verdict)
    return verdict


def _by_the_first_rule(job: Job, now: float) -> Verdict:
    if job.launch.ray_job and (verdict := on_ray.ray_job(job, is_recent=_is_recent(job, now))):
        return verdict
    rest = job.without_workers() if job.driver else job
    for rule in RULES:
        if verdict := rule(rest):
            return verdict
    return nothing_failed(rest, now)


def _add_the_victims(job: Job, verdict: Verdict) -> None:
    blamed, waiting = set(verdict.culprits), set(verdict.victims)
    hit = [r for r in job.ranks if r in waiting or (not r.raised and (r.secondary_error or r.was_told_to_end))]
    verdict.victims, verdict.silent = [rank for rank in hit if rank not in blamed], ends.silent(job)
    if verdict.verdict == "stopped":
        return
    for meaning, reason in _SECONDARY_ERRORS.items():
        if victims := [rank for rank in verdict.victims if rank.secondary_meaning is meaning]:
            verdict.findings.append(finding(reason, victims, [victims[0].proof]))


def _is_recent(job: Job, now: float) -> bool:
    beats = [rank.state.beat.modified for rank in job.everyone if rank.state.beat]
    return now - max([*beats, *(seconds(process.last) for process in job.launch.processes())]) < RECENT_SECONDS


def _last_error(job: Job, verdict: Verdict) -> Error | None:
    """The culprits' last error; or if there are no culprits, anyone's."""
    ranks = verdict.culprits or job.everyone
    errors = [rank.last_error for rank in ranks if rank.last_error]
    return max(errors, key=lambda error: (error.record.time, error.record.line), default=None)
