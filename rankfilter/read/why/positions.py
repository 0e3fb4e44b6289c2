"""Compares how far the ranks got in each process group, by the watchdog's lines and the flight recorder's dumps.

A rank is to blame if others wait for it, and it waits for nobody.
"""

import re
from typing import NamedTuple

from rankfilter.read.evidence.kinds import Position
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.verdict import Finding, Reason, finding, numbers_of

# No rank can finish one of these before all have begun it. The root of a broadcast can.
NEEDS_EVERYONE = re.compile(r"all_?reduce|all_?gather|reduce_scatter|barrier")
_TRANSFERS = ("SEND", "RECV", "COALESCED")  # As the watchdog names them.

Group = dict[Rank, Position]


class _Gap(NamedTuple):
    """A call that some ranks of a group have enqueued, and others haven't."""

    name: str
    number: int
    late: list[Rank]
    ahead: list[Rank]
    is_open: bool  # Otherwise only the counts differ.


def groups_of(job: Job) -> dict[str | None, Group]:
    """By name. The watchdog's first line names none."""
    groups: dict[str | None, Group] = {}
    for rank in job.ranks:
        for name, position in rank.state.positions.items():
            groups.setdefault(name, {})[rank] = position
    return groups


def has_a_dump(rank: Rank) -> bool:
    return any(position.recorded for position in rank.state.positions.values())


def is_in_a_call(rank: Rank) -> bool:
    positions = rank.state.positions.values()
    return any(own.waits_in is not None or (own.recorded and own.recorded.is_waiting) for own in positions)


def arrived(job: Job) -> list[Rank]:
    """The ranks that are known to have begun every call in which another rank waits."""
    ranks, is_any_open = job.ranks, False
    for group in _comparable_groups(job).values():
        if number := max(position.waits_in or 0 for position in group.values()):
            ranks = [rank for rank in ranks if rank in group and (group[rank].enqueued or 0) >= number]
            is_any_open = True
    return ranks if is_any_open else []


def holding_others_up(job: Job, waiting: list[Rank]) -> list[Finding]:
    """`waiting` are the ranks that are known to have waited."""
    findings = [*stuck_on_a_gpu(job), *_never_enqueued(job, waiting)]
    return _without_repeats(findings or _never_answered(job, waiting))


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """A rank is mostly missed in several groups. The findings that name the most ranks are kept."""
    kept, named = [], set[int]()
    for found in sorted(findings, key=lambda found: -len(found.ranks)):
        if not named.issuperset(found.ranks):
            kept.append(found)
            named.update(found.ranks)
    return kept


def _comparable_groups(job: Job) -> dict[str, Group]:
    """Without those in which the watchdog's lines count sends and receives, which each rank numbers for itself."""
    groups = groups_of(job)
    first_lines = groups.get(None, {})

    def counts_transfers(rank: Rank, position: Position) -> bool:
        line = first_lines.get(rank)
        return bool(line and line.op in _TRANSFERS and line.waits_in == position.waits_in and not position.recorded)

    return {
        name: group
        for name, group in groups.items()
        if name is not None and not any(counts_transfers(*pair) for pair in group.items())
    }


def _never_enqueued(job: Job, waiting: list[Rank]) -> list[Finding]:
    groups = _comparable_groups(job)
    dumped = {rank.number: rank for rank in job.ranks if has_a_dump(rank)}
    gaps = [gap for name, group in groups.items() if (gap := _gap_in(name, group, dumped))]
    victims = {*waiting, *(rank for gap in gaps for rank in gap.ahead)}
    # A console shows a rank's open call only once that has timed out, so a lower count may be that of a victim.
    if not dumped and any(position.waits_in for group in groups.values() for position in group.values()):
        gaps = [gap for gap in gaps if gap.is_open]
    findings = []
    for gap in gaps:
        if late := [rank for rank in gap.late if rank not in victims]:
            group = groups[gap.name]
            proof = [group[rank].proof for rank in (late[0], gap.ahead[0]) if rank in group]
            details = {"name": gap.name, "number": gap.number, "others": numbers_of(gap.ahead)}
            findings.append(finding(Reason.NOT_ENQUEUED, late, proof, **details))
    return findings


def _gap_in(name: str, group: Group, dumped: dict[int | None, Rank]) -> _Gap | None:
    counts = {rank: own.enqueued for rank, own in group.items() if own.enqueued is not None}
    if not counts:
        return None
    # With NCCL a rank runs ahead of its GPU, so only the call that didn't end shows who is missing.
    open_calls = [position.waits_in for position in group.values() if position.waits_in is not None]
    number = min(open_calls, default=min(counts.values()) + 1)
    ahead = [rank for rank, count in counts.items() if count >= number]
    late = [rank for rank, count in counts.items() if count < number]
    if open_calls:
        members = {*group, *(dumped[member] for member in _members_of(group) if member in dumped)}
        late += [rank for rank in members if _has_no_entry_up_to(number, group.get(rank))]
    else:  # Transfers that a dump of the active entries has left over may be of any age.
        ahead = [rank for rank in ahead if group[rank].calls or not group[rank].recorded]
    late.sort(key=lambda rank: rank.number or 0)
    return _Gap(name, number, late, ahead, bool(open_calls)) if late and ahead else None


def _has_no_entry_up_to(number: int, position: Position | None) -> bool:
    """A dump may hold only the open calls, or the group's calls may be older than all that it holds."""
    if position is None:
        return True
    counter = position.recorded and position.recorded.counter
    return counter is not None and counter < number


def _members_of(group: Group) -> tuple[int, ...]:
    return max((position.recorded.members for position in group.values() if position.recorded), key=len, default=())


def stuck_on_a_gpu(job: Job) -> list[Finding]:
    """Such a rank goes on enqueuing. But its GPU doesn't get through a call that needs nothing more from its peers."""
    findings = []
    for name, group in _comparable_groups(job).items():
        open_calls = {own.waits_in for own in group.values() if own.recorded and own.waits_in is not None}
        findings += [found for number in sorted(open_calls) if (found := _stuck_in(name, group, number))]
    stuck = {number for found in findings for number in found.ranks}
    is_anyone_held_up = any(is_in_a_call(rank) for rank in job.ranks if rank.number not in stuck)
    # If most ranks seem stuck, the few dumps that are further were more likely left by another launch.
    return _without_repeats(findings) if is_anyone_held_up and len(stuck) <= len(job.ranks) / 2 else []


def _stuck_in(name: str, group: Group, number: int) -> Finding | None:
    recorded = {rank: position.recorded for rank, position in group.items() if position.recorded}
    inside = [rank for rank in recorded if group[rank].waits_in == number]
    finished = [rank for rank, own in recorded.items() if (own.finished or 0) >= number]
    started = [rank for rank in inside if recorded[rank].has_started]
    unhindered = [rank for rank in inside if recorded[rank].is_oldest]
    have_all_come = len(finished) + len(unhindered) >= max(len(recorded), len(_members_of(group)))
    op = group[inside[0]].op
    if finished and NEEDS_EVERYONE.search(op):
        reason, stuck, others = Reason.NOT_FINISHED, inside, finished
    elif started:
        reason, stuck, others = Reason.NOT_STARTED, [rank for rank in unhindered if rank not in started], started
    elif finished and have_all_come:
        reason, stuck, others = Reason.NOT_FINISHED, inside, finished
    else:
        return None
    if not stuck:
        return None
    proof = [group[stuck[0]].proof, group[others[0]].proof]
    return finding(reason, stuck, proof, name=name, number=number, usual=op, others=numbers_of(others))


def _never_answered(job: Job, waiting: list[Rank]) -> list[Finding]:
    """The one peer of an open send or receive that has no open call itself."""
    free = {rank.number: rank for rank in set(job.ranks).difference(waiting) if has_a_dump(rank)}
    findings = []
    for rank in job.ranks:
        for position in rank.state.positions.values():
            if not (transfer := position.recorded and position.recorded.transfer):
                continue
            peers = [peer for peer in transfer.peers if peer in free]
            if len(peers) == 1:
                found = finding(Reason.NEVER_ANSWERED, [free[peers[0]]], [position.proof], usual=transfer.op)
                found.details["others"] = numbers_of([rank])
                findings.append(found)
    return findings
