"""The one sentence that a verdict opens with."""

from rankfilter.cli.output import shortened
from rankfilter.cli.wording.evidence import signal_name
from rankfilter.identity.ranks import named
from rankfilter.read.why.job import Job
from rankfilter.read.why.progress import step_in_fields
from rankfilter.read.why.sign import Cause, Hint
from rankfilter.read.why.verdict import Reason, Verdict, numbers_of

# What ranks did. Each reads the same for one and for several.
_BY_CAUSE = {
    Cause.GPU_MEMORY: "ran out of GPU memory",
    Cause.HOST_MEMORY: "ran out of host memory",
    Cause.GPU_FAULT: "had a GPU fault",
    Cause.NETWORK: "had a network error",
    Cause.TIMEOUT: "hung",
    Cause.RENDEZVOUS: "failed to join the job",
    Cause.DISK: "failed to write or read a file",
    Cause.DATA_LOADER: "failed in loading data",
    Cause.NUMERICS: "got numbers that are not finite",
    Cause.CRASH: "crashed",
}
_BY_REASON = {
    Reason.EXITED_EARLY: "exited before the others",
    Reason.SILENT: "stopped without logging why",
    Reason.MISSED: "died inside run_once",
    Reason.ACTOR_DIED: "died",
    Reason.NEVER_WROTE: "never wrote a line",
    Reason.LEFT_THE_GROUP: "left the process group without logging why",
}
# What happened to the job, where no rank is its subject.
_STOPS: dict[Cause | Hint | None, str] = {
    Cause.NODE_FAILURE: "{nodes} failed{when}.",
    Cause.TIME_LIMIT: "The job reached its time limit{when}.",
    Cause.PREEMPTED: "The job was preempted or requeued{when}.",
    Cause.CANCELLED: "The job was cancelled{when}.",
    Hint.HUNG_UP: "The job got SIGHUP{when}, as when its terminal closes.",
    Hint.INTERRUPTED: "The job was interrupted by Ctrl-C or SIGINT{when}.",
    Hint.SIGTERM: "The job was ended from outside by SIGTERM{when}.",
}
_OF_THE_JOB = {
    Reason.ALL_ENDED: "The job finished normally{when}.",
    Reason.DRIVER_ENDED: "The job finished normally{when}.",
    Reason.NO_DRIVER: "The job seems to have finished normally{when}.",
    Reason.NEVER_MET: "The ranks could not find each other at the start.",
    Reason.NO_END: "The log ends{when} and shows neither a failure nor a good end.",
    Reason.NO_END_YET: "The logs end{when}: the job is still running, or all its ranks were killed at once.",
    Reason.FILES_MISSING: "Some ranks' files are missing, and the other ranks finished normally.",
    Reason.RUNNING: "The job is still running{when}.",
    Reason.NO_CAUSE: "The job failed{when}, and these logs don't show why.",
}


def summary_of(job: Job, verdict: Verdict) -> str:
    reason, error = verdict.findings[0].reason, verdict.error
    when = _when(job, verdict)
    if reason in _OF_THE_JOB:
        return _OF_THE_JOB[reason].format(when=when)
    if verdict.verdict == "stopped":
        nodes = shortened(", ".join(verdict.failed_nodes), 60)
        which = f"Node{'s' if len(verdict.failed_nodes) > 1 else ''} {nodes}" if nodes else "A node"
        return _STOPS[verdict.hint or verdict.cause].format(when=when, nodes=which)
    if verdict.cause is Cause.MISMATCH and not verdict.culprits:
        return f"The ranks disagreed on their model or their collectives{when}."
    if verdict.verdict == "stalled" and not verdict.culprits:
        return f"A collective never ended{when}, and these logs name no rank that was missing."
    sentence = f"{_who(verdict)} {_what(verdict)}{when}"
    shows_error = error and verdict.verdict in ("error", "all_failed") and verdict.cause is Cause.PROGRAM
    return f"{sentence}: {shortened(error.headline, 160)}" if error and shows_error else f"{sentence}."


def _who(verdict: Verdict) -> str:
    role = verdict.findings[0].role
    if verdict.verdict == "all_failed":
        return f"All {role} ranks" if role else "All ranks"
    if verdict.findings[0].reason is Reason.DRIVER_RAISED:
        return "The driver"
    nodes = {*(rank.host for rank in verdict.culprits), *verdict.failed_nodes}
    where = f" on {shortened(node, 60)}" if len(nodes) == 1 and (node := nodes.pop()) else ""
    ranks = shortened(named(numbers_of(verdict.culprits)), 60)
    if role:
        return (
            f"{ranks.capitalize()} of {shortened(role, 60)}" if ranks else f"An actor {shortened(role, 60)}"
        ) + where
    tasks = [rank.state.origin.pid for rank in verdict.culprits if rank.state.is_ray_worker]
    return (ranks.capitalize() or (f"A task in process {tasks[0]}" if tasks else "A process")) + where


def _what(verdict: Verdict) -> str:
    first, status = verdict.findings[0], verdict.findings[0].details.get("status")
    if verdict.verdict == "stalled":
        is_mismatch = verdict.cause is Cause.MISMATCH
        return "called a different collective from the other ranks" if is_mismatch else "never reached a collective"
    if verdict.cause in _BY_CAUSE:
        signal = f" with {signal_name(status)}" if verdict.cause is Cause.CRASH and status and status < 0 else ""
        return _BY_CAUSE[verdict.cause] + signal
    if status:
        return f"exited with status {status}" if status > 0 else f"got {signal_name(status)}"
    return _BY_REASON.get(first.reason, "failed")


def _when(job: Job, verdict: Verdict) -> str:
    """At the step that a finding or the error's own record names, or after the last one that was logged."""
    for found in verdict.findings:
        if (step := found.details.get("step")) is not None:
            return f" at step {step}"
    if verdict.error and (step := step_in_fields(verdict.error.record)) is not None:
        return f" at step {step}"
    for ranks in (verdict.culprits, job.everyone):
        if steps := [step for rank in ranks if (step := rank.step) is not None]:
            return f" after step {max(steps)}"
    return ""
