"""The rules for a console on which each node has said which ranks it holds. There, a node's silence is evidence."""

from rankfilter.read.evidence.kinds import Certainty, Proof
from rankfilter.read.why import ends
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.nodes import Node
from rankfilter.read.why.verdict import MOST_FINDINGS, Finding, Reason, Verdict, finding
from rankfilter.signs.sign import ENDS, Cause, Hint, Meaning


def ended_well(job: Job) -> Verdict | None:
    """A launcher vouches for all its ranks. A first rank speaks only for itself, so no other may show trouble."""
    lines = [node.end for node in job.nodes if node.end and node.end.status == 0]
    if not lines or len(lines) < len(job.nodes):
        return None
    # What a launcher reported before its good end was of an earlier attempt.
    good_ends = {line.record.log: line.record.line for line in lines if line.is_launchers}
    if any(own.status != 0 and own.record.line > good_ends.get(own.record.log, 0) for own in job.reports(*ENDS)):
        return None
    proof = [line.proof for line in lines[:3]]
    if all(line.is_launchers or not (line.has_more or len(line.ranks) > 1) for line in lines):
        return Verdict("ok", [finding(Reason.ALL_ENDED, proof=proof)], failed=False)
    if any(rank.raised or rank.is_stalled for rank in job.everyone) or ends.secondary_failures(job):
        return None
    return Verdict("ok", [finding(Reason.FIRST_RANKS_ENDED, proof=proof)], failed=False)


def one_was_stopped(job: Job) -> Verdict | None:
    """SIGTERM came to some pods, as when they are evicted, and the ranks of the others only lost their peers."""
    stops = {report.record.origin.pod: report for report in job.reports(Meaning.STOP_OR_CLEAN_UP)}
    victims = {rank.state.origin.pod for rank in job.ranks if rank.is_a_victim}
    stopped = [node for node in job.nodes if node.pod and node.pod in stops and node.pod not in victims]
    if job.stop or not (stopped and victims - stops.keys()):
        return None
    found = [_finding_on(node, Reason.NODE_STOPPED, stops[node.pod].proof) for node in stopped[:MOST_FINDINGS]]
    names = [node.name for node in stopped if node.name]
    return Verdict("stopped", found, cause=Cause.CANCELLED, hint=Hint.SIGTERM, failed_nodes=names)


def lost(job: Job) -> Verdict | None:
    """Some nodes show no end, while the others failed through no fault of their own."""
    if job.stop or not job.nodes or not (gone := _lost_nodes(job)):
        return None
    culprits = ends.ranks_numbered(job, (rank for node in gone for rank in node.ranks))
    found = [_finding_on(node, Reason.NODE_LOST if node.name else Reason.NODE_ABSENT) for node in gone[:MOST_FINDINGS]]
    found += [_finding_on(node, Reason.LOG_CUT) for node in job.nodes if node.is_cut][:1]
    # A connection ends with its process. If the others only gave up waiting, the node may be there still.
    if any(rank.timed_out or rank.state.was_aborted for rank in job.everyone):
        return Verdict("stalled", found, culprits, cause=Cause.TIMEOUT, hint=Hint.NODE_SILENT)
    return Verdict("vanished", found, culprits, hint=Hint.NODE_LOST)


def _lost_nodes(job: Job) -> list[Node]:
    signals = job.reports(Meaning.STOP_OR_CLEAN_UP)
    if any(not report.record.origin.pod for report in signals):
        return []  # A scheduler's SIGTERM ends ranks without a line, and this doesn't say on which nodes.
    others = _nodes_that_show_their_fate(job)
    if not (others and _has_failed(job)) or _one_left_by_itself(job, others):
        return []
    has_victims = any(map(_failed_for_want_of_a_peer, job.everyone))
    if not (has_victims or signals or all(node.is_cut for node in others)):
        return []
    silent = [node for node in job.nodes if node not in others]
    # Someone who gives us one node's log hasn't lost all the others.
    are_few_absent = has_victims and 2 * sum(len(node.ranks) for node in silent if not node.name) <= job.least_size
    return [node for node in silent if node.name or are_few_absent]


def _nodes_that_show_their_fate(job: Job) -> set[Node]:
    pods = {report.record.origin.pod for report in job.reports(*ENDS, Meaning.TOLD_TO_END)} - {None}
    ranks = {rank.number for rank in job.ranks if _shows_its_fate(rank)}
    return {node for node in job.nodes if node.end or node.pod in pods or not ranks.isdisjoint(node.ranks)}


def _one_left_by_itself(job: Job, nodes: set[Node]) -> bool:
    """Then the silent ones just haven't noticed it yet."""
    victims = {rank.number for rank in job.ranks if _failed_for_want_of_a_peer(rank)}
    exited = {rank.number for rank in job.ranks if _has_exited(rank)}
    return any(not node.is_cut and victims.isdisjoint(node.ranks) and exited.intersection(node.ranks) for node in nodes)


def _failed_for_want_of_a_peer(rank: Rank) -> bool:
    return rank.is_a_victim or rank.state.was_aborted


def _has_exited(rank: Rank) -> bool:
    return bool(rank.state.end or rank.has_a_failing_status) and not rank.was_told_to_end


def _has_failed(job: Job) -> bool:
    has_crashed = any(error.certainty is Certainty.FATAL for error in ends.secondary_errors(job.ranks))
    return has_crashed or job.launcher_failed or any(node.end and node.end.has_failed for node in job.nodes)


def _shows_its_fate(rank: Rank) -> bool:
    """Whether it was still there when the job broke."""
    has_failed = rank.raised or rank.secondary_error or rank.state.was_aborted
    return bool(has_failed or rank.exit or rank.state.told_to_end or rank.is_stalled)


def cut_short(job: Job) -> Verdict | None:
    """A victim exits with the same status as a culprit, and only the lines that were cut off tell them apart."""
    cut = [node for node in job.nodes if node.is_cut and (not node.end or node.end.has_failed)]
    exited = [rank for rank in job.ranks if rank.exit]
    has_failed = not all(rank.was_told_to_end for rank in exited) if exited else any(node.end for node in cut)
    if not (cut and has_failed) or job.stop:
        return None
    return Verdict("unknown", [_finding_on(node, Reason.LOG_CUT) for node in cut[:MOST_FINDINGS]])


def unfinished(job: Job) -> Verdict | None:
    """For a launch of which only the nodes' lines say anything."""
    if failed := [node.end.proof for node in job.nodes if node.end and node.end.has_failed]:
        return Verdict("unknown", [finding(Reason.NO_CAUSE, proof=failed[:2])])
    if running := [node for node in job.nodes if node.name and not node.end]:
        numbers = [rank for node in running for rank in node.ranks]
        return Verdict("unknown", [Finding(Reason.NO_END_YET, numbers)], failed=False)
    if hidden := [node.ranks[0] for node in job.nodes if node.end and node.end.status is None]:
        return Verdict("unknown", [Finding(Reason.STATUS_HIDDEN, hidden)], failed=False)
    if absent := [node for node in job.nodes if not node.name]:
        found = [_finding_on(node, Reason.LOG_MISSING) for node in absent[:MOST_FINDINGS]]
        return Verdict("unknown", found, failed=False)
    return None


def _finding_on(node: Node, reason: Reason, proof: Proof | None = None) -> Finding:
    if node.line and not proof:
        proof = node.line.proof
    kind = "pod" if node.pod else "node"
    return Finding(reason, node.ranks, [proof] if proof else [], {"node": f"{kind} {node.name}"})
