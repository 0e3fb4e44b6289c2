"""The rule for the profiler's reports of open calls: which ranks never entered the call, or entered another."""

import collections
from contextlib import suppress

from rankfilter.identity.ranks import members_of
from rankfilter.read.evidence.kinds import Call, OpenCall, proof_of
from rankfilter.read.why import ends
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.verdict import MOST_FINDINGS, Finding, Reason, Verdict, numbers_of
from rankfilter.signs.sign import Cause, Hint


def never_ended(job: Job) -> Verdict | None:
    calls: dict[object, dict[int, OpenCall]] = collections.defaultdict(dict)
    for rank in job.ranks:
        for key, call in rank.state.open_calls.items():
            calls[key][rank.number or 0] = call
    waiting = {number for by_rank in calls.values() for number in by_rank}
    if not calls or all(map(_ended_without_an_error, job.ranks)) or _waited_for_the_dead(job, waiting):
        return None
    ranks = {rank.number: rank for rank in job.ranks}
    findings: list[Finding] = []
    for by_rank in calls.values():
        with suppress(ValueError):  # A damaged report.
            findings += _findings(ranks, by_rank)
    chosen = _without_victims(findings, waiting) or findings
    if not chosen:
        return None
    culprits = {number for found in chosen for number in found.ranks}
    differ = any(found.reason in (Reason.OTHER_CALL, Reason.CALLS_DIFFER) for found in chosen)
    return Verdict(
        "stalled",
        chosen[:MOST_FINDINGS],
        ends.ranks_numbered(job, culprits),
        cause=Cause.MISMATCH if differ else Cause.TIMEOUT,
        hint=None if differ or culprits else Hint.ALL_WAITED,
        victims=ends.ranks_numbered(job, waiting - culprits),
    )


def _ended_without_an_error(rank: Rank) -> bool:
    return bool(rank.state.end) and not (rank.raised or rank.secondary_error)


def _waited_for_the_dead(job: Job, waiting: set[int]) -> bool:
    """If those that waited were killed too, someone has ended the hang."""
    death = ends.killed_or_crashed(job) or ends.exited(job)
    return bool(death and death.culprits and waiting.isdisjoint(numbers_of(death.culprits)))


def _without_victims(findings: list[Finding], waiting: set[int]) -> list[Finding]:
    """A rank that is missing in one call because it waits in another is a victim."""
    chosen = []
    for found in findings:
        if found.reason is Reason.OTHER_CALL and waiting.issuperset(found.ranks):
            chosen.append(found)
        elif free := [number for number in found.ranks if number not in waiting]:
            chosen.append(Finding(found.reason, free, found.proof, found.details))
    return chosen


def _findings(ranks: dict[int | None, Rank], by_rank: dict[int, OpenCall]) -> list[Finding]:
    first = next(iter(by_rank.values()))
    calls = {number: report.call for number, report in by_rank.items()}
    (usual, most), *rest = collections.Counter(calls.values()).most_common()
    proof, number = [proof_of(first.record)], int(first.number)
    details = {"usual": usual, "others": sorted(by_rank), "number": number, "group": first.members}
    if first.is_transfer:
        peers = [int(first.peer)] if first.peer.isdecimal() else []
        return [Finding(Reason.NEVER_ANSWERED if peers else Reason.NOBODY_ANSWERED, peers, proof, details)]
    if rest and rest[0][1] == most:  # There is no majority to say who is right.
        return [Finding(Reason.CALLS_DIFFER, [], proof, {"calls": list(dict.fromkeys(calls.values()))})]
    odd = {rank: call for rank, call in calls.items() if call != usual}
    missing, unprofiled = [], []
    for member in sorted(members_of(first.members) - calls.keys()):
        entered = _last_entered(ranks[member], (first.group_name, first.members)) if member in ranks else None
        latest, op = entered or (0, "")
        if latest < number:
            missing.append(member)
            if not entered:
                unprofiled.append(member)
        elif latest == number and op != usual.op:
            odd[member] = Call(op)
    found = []
    if missing:
        found.append(Finding(Reason.NEVER_ENTERED, missing, proof, details))
    if unprofiled:
        found.append(Finding(Reason.NOT_PROFILED, unprofiled))
    for call in dict.fromkeys(odd.values()):
        callers = sorted(rank for rank in odd if odd[rank] == call)
        found.append(Finding(Reason.OTHER_CALL, callers, proof, {**details, "call": call}))
    return found or [Finding(Reason.ALL_ENTERED, [], proof, details)]


def _last_entered(rank: Rank, group: tuple[str, str]) -> tuple[int, str] | None:
    """The number and op of its latest call in this group. None if nothing shows that the rank was profiled."""
    batch, late = rank.state.batch, rank.state.ended_late.get(group)
    known = [batch.entered.get(group, (0, ""))] if batch else []
    if late:  # A console has no batches.
        known.append((int(late.number), late.call.op))
    return max(known, default=None)
