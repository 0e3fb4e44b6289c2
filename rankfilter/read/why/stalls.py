"""The rule for the profiler's reports of open calls: which ranks never entered the call, or entered another."""

import collections
from contextlib import suppress

from rankfilter.identity.ranks import members_of
from rankfilter.read.why import ends
from rankfilter.read.why.evidence import Call, OpenCall, proof_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.sign import Cause, Hint
from rankfilter.read.why.verdict import Finding, Reason, Verdict, numbers_of

_SHOWN = 5


def open_call(job: Job) -> Verdict | None:
    calls: dict[object, dict[int, OpenCall]] = collections.defaultdict(dict)
    for rank in job.ranks:
        for key, call in rank.state.open_calls.items():
            calls[key][rank.number or 0] = call
    if not calls or all(rank.state.end and not (rank.raised or rank.secondary_error) for rank in job.ranks):
        return None
    waiting = {number for by_rank in calls.values() for number in by_rank}
    death = ends.killed_or_crashed(job) or ends.exited(job)
    if death and death.culprits and waiting.isdisjoint(numbers_of(death.culprits)):
        return None  # They waited for one that had died. If they were killed too, someone ended the hang.
    ranks = {rank.number: rank for rank in job.ranks}
    findings: list[Finding] = []
    for by_rank in calls.values():
        with suppress(ValueError):  # A damaged report.
            findings += _findings(ranks, by_rank)
    # A rank that is missing here because it waits elsewhere is a victim, unless that holds for them all.
    chosen = []
    for found in findings:
        if found.reason is Reason.OTHER_CALL and waiting.issuperset(found.ranks):
            chosen.append(found)
        elif free := [number for number in found.ranks if number not in waiting]:
            chosen.append(Finding(found.reason, free, found.proof, found.details))
    chosen = chosen or findings
    if not chosen:
        return None
    culprits = {number for found in chosen for number in found.ranks}
    differ = any(found.reason in (Reason.OTHER_CALL, Reason.CALLS_DIFFER) for found in chosen)
    return Verdict(
        "stalled",
        chosen[:_SHOWN],
        ends.ranks_numbered(job, culprits),
        cause=Cause.MISMATCH if differ else Cause.TIMEOUT,
        hint=None if differ or culprits else Hint.ALL_WAITED,
        victims=ends.ranks_numbered(job, waiting - culprits),
    )


def _findings(ranks: dict[int | None, Rank], by_rank: dict[int, OpenCall]) -> list[Finding]:
    first = next(iter(by_rank.values()))
    calls = {number: report.call for number, report in by_rank.items()}
    (usual, most), *rest = collections.Counter(calls.values()).most_common()
    proof, number = [proof_of(first.record)], int(first.number)
    details = {"usual": usual, "others": sorted(by_rank), "number": number, "group": first.members}
    if not number:
        peers = [int(first.peer)] if first.peer.isdecimal() else []
        return [Finding(Reason.NEVER_ANSWERED if peers else Reason.NOBODY_ANSWERED, peers, proof, details)]
    if rest and rest[0][1] == most:  # There is no majority to say who is right.
        return [Finding(Reason.CALLS_DIFFER, [], proof, {"calls": list(dict.fromkeys(calls.values()))})]
    missing, unprofiled, odd = [], [], {rank: call for rank, call in calls.items() if call != usual}
    for member in sorted(members_of(first.members) - calls.keys()):
        entered = _last_entered(ranks[member], (first.group_name, first.members)) if member in ranks else None
        latest, op = entered or (0, "")
        if latest < number:
            missing.append(member)
            unprofiled += [] if entered else [member]
        elif latest == number and op != usual.op:
            odd[member] = Call(op)
    found = [Finding(Reason.NEVER_ENTERED, missing, proof, details)] if missing else []
    found += [Finding(Reason.NOT_PROFILED, unprofiled)] if unprofiled else []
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
