"""The one sentence that a verdict opens with."""

import math

from rankfilter.cli.output import shortened
from rankfilter.cli.wording.evidence import signal_name
from rankfilter.identity.ranks import named
from rankfilter.read.progress import source_of_step, step_in_fields
from rankfilter.read.why.job import Job
from rankfilter.read.why.nodes import Node
from rankfilter.read.why.numerics import loss_at_the_end
from rankfilter.read.why.verdict import Reason, Verdict, numbers_of
from rankfilter.signs.sign import Cause, Hint

_MOST_NODES = 3  # In a sentence.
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
_IN_A_STALL = {
    Reason.NOT_FINISHED: "got stuck on the GPU",
    Reason.NOT_STARTED: "got stuck on the GPU",
    Reason.DID_NOT_TIME_OUT: "probably never reached a collective",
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
    Reason.FIRST_RANKS_ENDED: "The job seems to have finished normally{when}.",
    Reason.LOG_MISSING: "Some nodes' logs are missing, and the other nodes finished normally.",
    Reason.LOG_CUT: "The job failed{when}, and these logs begin too late to show why.",
    Reason.NEVER_MET: "The ranks could not find each other at the start.",
    Reason.NO_END: "The log ends{when} and shows neither a failure nor a good end.",
    Reason.NO_END_YET: "The logs end{when}: the job is still running, or all its ranks were killed at once.",
    Reason.FILES_MISSING: "Some ranks' files are missing, and the other ranks finished normally.",
    Reason.RUNNING: "The job is still running{when}.",
    Reason.STATUS_HIDDEN: "The ranks reached their end{when}, but Python hid the exit status.",
    Reason.ALL_WAIT: "The job hung{when}: every rank waited for another.",
    Reason.COUNTS_LEVEL: "The job hung{when}, and the ranks' counts of collectives are level, so none was late.",
    Reason.NOBODY_MISSING: "The job hung{when}, and these logs don't show for which rank the others waited.",
    Reason.NO_CAUSE: "The job failed{when}, and these logs don't show why.",
}


def summary_of(job: Job, verdict: Verdict) -> str:
    sentence = _how_it_ended(job, verdict)
    loss = loss_at_the_end(job)
    if loss is None or verdict.cause is Cause.NUMERICS:
        return sentence
    since = "at the end" if loss.step is None else f"from step {loss.step} on"
    link = "though" if verdict.verdict == "ok" else "and"
    return f"The {loss.field} was {not_finite_word(loss.value)} {since}, {link} {sentence[0].lower()}{sentence[1:]}"


def not_finite_word(value: float) -> str:
    """For a value that isn't finite."""
    return "NaN" if math.isnan(value) else "infinite"


def _how_it_ended(job: Job, verdict: Verdict) -> str:
    reason, error = verdict.findings[0].reason, verdict.error
    when = _when(job, verdict)
    if reason in _OF_THE_JOB:
        return _OF_THE_JOB[reason].format(when=when)
    if reason is Reason.SIGNAL_UNKNOWN:
        if verdict.cause is Cause.HOST_MEMORY:
            return f"A process ran out of host memory{when}, and these logs don't show which rank's."
        return f"The job was ended by a signal{when}, and these logs can't tell SIGKILL from SIGTERM."
    if reason in (Reason.HUNG, Reason.BUSY, Reason.NO_BEAT, Reason.NO_REPORT):
        return f"{_who(verdict)} held the job up{when}{_how_it_hung(verdict)}."
    if reason in (Reason.NODE_LOST, Reason.NODE_ABSENT, Reason.NODE_STOPPED):
        return _of_nodes(job, verdict, when)
    if verdict.verdict == "stopped":
        nodes = shortened(", ".join(verdict.failed_nodes), 60)
        which = f"Node{'s' if len(verdict.failed_nodes) > 1 else ''} {nodes}" if nodes else "A node"
        return _STOPS[verdict.hint or verdict.cause].format(when=when, nodes=which)
    if verdict.cause is Cause.MISMATCH and not verdict.culprits:
        return f"The ranks disagreed on their model or their collectives{when}."
    if verdict.verdict == "stalled" and not verdict.culprits:
        return f"A collective never ended{when}, and these logs name no rank that was missing."
    sentence = f"{_who(verdict)} {_what(verdict)}{when}"
    says_too_little = verdict.cause not in _BY_CAUSE or verdict.users_sign
    if error and verdict.verdict in ("error", "all_failed") and says_too_little:
        return f"{sentence}: {shortened(error.headline.strip(), 160)}"
    return f"{sentence}."


def _of_nodes(job: Job, verdict: Verdict, when: str) -> str:
    culprits = set(numbers_of(verdict.culprits))
    nodes = [node for node in job.nodes if node.ranks[0] in culprits or node.name in verdict.failed_nodes]
    if verdict.verdict == "stopped":
        return f"{_nodes_named(nodes)} got SIGTERM from outside{when}."
    what = f"{'were' if len(nodes) > 1 else 'was'} lost"
    if verdict.verdict != "vanished":
        what = f"hung or {what}"
    is_sure = all(found.reason not in (Reason.NODE_ABSENT, Reason.LOG_CUT) for found in verdict.findings)
    doubt = "" if is_sure else ", unless the lines that are missing here show otherwise"
    return f"{_nodes_named(nodes)} {what}{when}{doubt}."


def _nodes_named(nodes: list[Node]) -> str:
    """As in `Pod train-1 (ranks 2-3) and the node of ranks 6-7`."""
    parts = []
    for node in nodes[:_MOST_NODES]:
        if node.name:
            parts.append(f"{'pod' if node.pod else 'node'} {node.name} ({named(node.ranks)})")
        else:
            parts.append(f"the node of {named(node.ranks)}")
    if len(nodes) > _MOST_NODES:
        parts.append(f"{len(nodes) - _MOST_NODES} more")
    text = " and ".join(parts)
    return text[0].upper() + text[1:]


def _how_it_hung(verdict: Verdict) -> str:
    first, places = verdict.findings[0], {rank.pause and rank.pause.place for rank in verdict.culprits}
    if first.reason in (Reason.NO_BEAT, Reason.NO_REPORT) or len(places) > 1:
        return ", and gave no sign of life" if verdict.hint is Hint.NO_BEAT else ""
    child = f", with its worker at {first.details['child']}" if first.details["child"] else ""
    how = ", busy" if first.reason is Reason.BUSY else ","
    return shortened(f"{how} at {first.details['place']}{child}", 240)


def _who(verdict: Verdict) -> str:
    role = verdict.findings[0].role
    if verdict.verdict == "all_failed":
        return f"All {role} ranks" if role else "All ranks"
    if verdict.findings[0].reason is Reason.DRIVER_RAISED:
        return "The driver"
    nodes = {*(rank.host for rank in verdict.culprits), *verdict.failed_nodes}
    where = f" on {shortened(node, 60)}" if len(nodes) == 1 and (node := nodes.pop()) else ""
    ranks = shortened(named(numbers_of(verdict.culprits)), 60).capitalize()
    if role and ranks:
        return f"{ranks} of {shortened(role, 60)}{where}"
    if role:
        return f"An actor {shortened(role, 60)}{where}"
    if ranks:
        return f"{ranks}{where}"
    if pids := [rank.state.origin.pid for rank in verdict.culprits if rank.state.is_ray_worker]:
        return f"A task in process {pids[0]}{where}"
    return f"A process{where}"


def _what(verdict: Verdict) -> str:
    first, status = verdict.findings[0], verdict.findings[0].details.get("status")
    if verdict.verdict == "stalled" and verdict.cause is Cause.MISMATCH:
        return "called a different collective from the other ranks"
    if verdict.verdict == "stalled":
        return _IN_A_STALL.get(first.reason, "never reached a collective")
    if verdict.cause is Cause.CRASH and status and status < 0:
        return f"crashed with {signal_name(status)}"
    if verdict.cause in _BY_CAUSE:
        return _BY_CAUSE[verdict.cause]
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
        if steps := [own for rank in ranks for own in rank.steps[-1:]]:
            step, line = max(steps, key=lambda own: own[0])
            if source_of_step(line) == "guess":  # The bar may just as well count data that is prepared.
                return f" with a progress bar at {step}"
            epoch = line.bar.epoch if line.bar else None
            return f" after step {step}" if epoch is None else f" after step {step} of epoch {epoch}"
    return ""
