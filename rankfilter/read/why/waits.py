"""The rules for a collective that timed out. The ranks that say so are its victims, and the culprit is elsewhere."""

import collections
from collections.abc import Hashable
from typing import TypeVar

from rankfilter.read.why import ends
from rankfilter.read.why.evidence import Call, Position, Proof
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.sign import Cause, Hint, Meaning
from rankfilter.read.why.verdict import Finding, Reason, Verdict, finding, numbers_of

Value = TypeVar("Value", bound=Hashable)

# All ranks normally call these from one line. A broadcast or a send is often written twice, for either side.
_FROM_ONE_LINE = ("all_reduce", "barrier", "all_gather", "reduce_scatter", "all_to_all")
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list")


def odd_ones(values: dict[Rank, Value]) -> tuple[list[Rank], Value]:
    """The ranks whose value isn't that of more than half, and that value. No ranks if no value is so common."""
    [(common, count)] = collections.Counter(values.values()).most_common(1)
    return [rank for rank, value in values.items() if value != common and count > len(values) / 2], common


def _timed_out(job: Job) -> list[Rank]:
    """The ranks that waited until something gave up."""
    aborted = set(ends.aborted_by_watchdog(job))
    return [
        rank
        for rank in job.ranks
        if rank.timed_out
        or rank in aborted
        or any(position.waits_in is not None for position in rank.state.positions.values())
    ]


def at_different_places(job: Job) -> Verdict | None:
    """All ranks were in a collective when one timed out or gloo found the sizes wrong, but not in the same one."""
    aborted = any(rank.had_foreign_abort for rank in job.ranks)
    noticed = [rank for rank in job.ranks if rank.raised and rank.raised.cause is Cause.MISMATCH]
    if not (aborted or noticed or _timed_out(job)) or len(job.ranks) < max(2, job.least_size):
        return None
    if any(rank.raised and rank not in noticed for rank in job.ranks):
        return None
    places = {rank: rank.collective for rank in job.ranks if rank.collective}
    is_elsewhere = any(not (rank.collective or rank.was_raising) for rank in job.ranks)
    if is_elsewhere or any(place.op in _POINT_TO_POINT for place in places.values()):
        return None
    keys = {
        r: place if place.op.startswith(_FROM_ONE_LINE) else place._replace(caller=None) for r, place in places.items()
    }
    # On a GPU, ranks that wait for one collective may have gone on to later lines. Their positions tell more.
    if len(set(keys.values())) != 2 or any(rank.state.positions for rank in job.ranks):
        return None
    odd, _ = odd_ones(keys)
    if not odd and len({place.op for place in places.values()}) < 2:
        return None
    if odd:
        usual = next(rank for rank in places if rank not in odd)
        found = finding(Reason.OTHER_PLACE, odd, [odd[0].proof, usual.proof], place=places[odd[0]], usual=places[usual])
    else:
        found = finding(Reason.CALLS_DIFFER, job.ranks, calls=list(dict.fromkeys(places.values())))
    error = next((rank.raised for rank in noticed), None)
    return Verdict("stalled", [found], odd, error, Cause.MISMATCH, victims=job.ranks if odd else [])


def _positions(job: Job) -> dict[str | None, dict[Rank, Position]]:
    groups: dict[str | None, dict[Rank, Position]] = {}
    for rank in job.ranks:
        for group, position in rank.state.positions.items():
            groups.setdefault(group, {})[rank] = position
    return groups


def different_calls(job: Job) -> Verdict | None:
    """The watchdog's lines or the flight recorder show different calls under one number."""
    groups = _positions(job)
    for group, positions in groups.items():
        if group is None and len(groups) > 2:
            continue  # These lines name no group, and the ranks were in several.
        calls: dict[int, dict[Rank, Call]] = {}
        for rank, position in positions.items():
            for number, call in position.calls:
                calls.setdefault(number, {})[rank] = call
        for number, by_rank in sorted(calls.items()):
            if len(set(by_rank.values())) < 2 or any(call.op.lower() in _POINT_TO_POINT for call in by_rank.values()):
                continue
            odd, usual = odd_ones(by_rank)
            if odd:
                proof = [positions[rank].proof for rank in (odd[0], next(r for r in by_rank if r not in odd))]
                found = finding(Reason.OTHER_CALL, odd, proof, call=by_rank[odd[0]], usual=usual, number=number)
            else:
                proof = [positions[rank].proof for rank in by_rank][:4]
                found = finding(Reason.CALLS_DIFFER, by_rank, proof, calls=list(dict.fromkeys(by_rank.values())))
            return Verdict("stalled", [found], odd, cause=Cause.MISMATCH, victims=list(by_rank) if odd else [])
    return None


def _behind(job: Job, waiting: set[Rank]) -> list[Finding]:
    """In each group, the ranks that never enqueued a call which others did."""
    behind: list[tuple[list[Rank], dict[Rank, Position], int]] = []
    for group, positions in _positions(job).items():
        enqueued = {rank: own.enqueued for rank, own in positions.items() if own.enqueued is not None}
        if group is None or not enqueued:
            continue
        # With NCCL a rank runs ahead of its GPU, so only the call that didn't end shows who is missing.
        open_calls = [position.waits_in for position in positions.values() if position.waits_in is not None]
        number = min(open_calls, default=min(min(enqueued.values()) + 1, max(enqueued.values())))
        if late := [rank for rank, latest in enqueued.items() if latest < number]:
            behind.append((late, positions, number))
            waiting = waiting | (enqueued.keys() - late)
    # A rank that is missing in one group because it waits in another is a victim, unless that holds for them all.
    free = [([rank for rank in late if rank not in waiting], positions, number) for late, positions, number in behind]
    return [
        finding(
            Reason.NOT_ENQUEUED,
            late,
            [positions[late[0]].proof, next((own.proof for rank, own in positions.items() if rank not in late), None)],
            number=number,
            others=numbers_of(rank for rank, own in positions.items() if (own.enqueued or 0) >= number),
        )
        for late, positions, number in (free if any(late for late, _, _ in free) else behind)
        if late
    ]


def never_arrived(job: Job) -> Verdict | None:
    waiting = _timed_out(job)
    unranked = [
        other.secondary_error
        for other in job.others
        if other.secondary_error and other.secondary_error.cause is Cause.TIMEOUT
    ]
    error = next((rank.secondary_error for rank in waiting if rank.secondary_error), next(iter(unranked), None))
    aborted = ends.aborted_by_watchdog(job)
    notes = [finding(Reason.WATCHDOG_ABORT, aborted)] if aborted else []

    def stalled(findings: list[Finding], culprits: list[Rank], hint: Hint | None = None) -> Verdict:
        for note in notes:
            note.ranks = numbers_of(rank for rank in aborted if rank not in culprits)
        others = {number for found in findings for number in found.details.get("others", ())}
        victims = [rank for rank in job.ranks if rank.number in others]
        cause, own_hint = (error.cause, error.hint) if error else (Cause.TIMEOUT, None)
        return Verdict("stalled", findings + notes, culprits, error, cause, own_hint or hint, victims=victims + waiting)

    if findings := _behind(job, set(waiting)):
        return stalled(findings, ends.ranks_numbered(job, {number for found in findings for number in found.ranks}))
    if not (waiting or unranked):
        return None
    if missed := [rank for rank in job.ranks if rank.state.missed and not rank.secondary_error]:
        proof: list[Proof | None] = [rank.state.missed.proof for rank in missed if rank.state.missed]
        return stalled([finding(Reason.DID_NOT_ARRIVE, missed, proof)], missed)
    if job.has_rank_files:
        found = _absent_from_files(job, waiting)
        if found is None:
            return None
    elif error and error.cause is Cause.RENDEZVOUS:
        return None
    else:
        found = _absent_from_console(job, waiting)
    if found:
        proof = [*(rank.proof for rank in found[:2]), waiting[0].proof]
        reason = Reason.DID_NOT_ARRIVE if job.has_rank_files else Reason.DID_NOT_TIME_OUT
        return stalled([finding(reason, found, proof)], found)
    if not error and any(rank.secondary_error or rank.was_raising for rank in job.ranks):
        return None  # gloo also aborts on a thread of its own, if the ranks' sizes differ.
    proof = [waiting[0].proof if waiting else None, error.proof if error else None]
    if len(waiting) >= max(job.least_size, 2):
        return stalled([finding(Reason.ALL_WAITED, waiting, proof)], [], Hint.ALL_WAITED)
    return stalled([finding(Reason.NOT_HEARD_OF, waiting, proof)], [], Hint.NOBODY_NAMED)


def _absent_from_files(job: Job, waiting: list[Rank]) -> list[Rank] | None:
    """None if the ranks that are missing had died or left, which is for other rules."""
    lost = [rank for rank in job.ranks if rank.lost_a_peer]
    gone = ends.silent(job)
    if any(not rank.state.start for rank in gone):
        return None
    # A file of stacks that is empty shows that a rank got no SIGTERM, so it was dead. But after the watchdog's aborts,
    # nobody may have ended a rank that sleeps beside the others on their node.
    waiting_nodes = {rank.state.origin.node for rank in waiting}
    may_sleep = ends.aborted_by_watchdog(job) and all(rank.state.origin.node in waiting_nodes for rank in gone)
    if any(rank.state.stack for rank in gone) and not may_sleep:
        return None
    # A rank that was ended at the same line as one that timed out was waiting too.
    waited_at = {rank.frames[-1] for rank in waiting if rank.frames}
    victims = {*waiting, *lost, *(rank for rank in job.ranks if rank.was_raising)}
    rest = [r for r in job.ranks if not (r in victims or r.collective or (r.frames and r.frames[-1] in waited_at))]
    if any(rank.state.end and not (rank.got_sigterm or rank.secondary_error) for rank in rest):
        return None
    # The watchdog may also end the rank that slept, once the others have told it of their timeout.
    elsewhere = [rank for rank in ends.aborted_by_watchdog(job) if not (rank.collective or rank.secondary_error)]
    return rest or (elsewhere if len(elsewhere) < len(waiting) / 2 else [])


def _arrived(job: Job) -> list[Rank]:
    """The ranks that are known to have begun every call in which another rank waits."""
    ranks, is_any_open = job.ranks, False
    for group, positions in _positions(job).items():
        if group is not None and (number := max(position.waits_in or 0 for position in positions.values())):
            ranks = [rank for rank in ranks if rank in positions and (positions[rank].enqueued or 0) >= number]
            is_any_open = True
    return ranks if is_any_open else []


def _absent_from_console(job: Job, waiting: list[Rank]) -> list[Rank]:
    """Those that didn't time out, if they are so few that the console can't simply lack their lines."""
    victims = set(numbers_of([*waiting, *(rank for rank in job.ranks if rank.secondary_error)]))
    rest = set(range(min(job.least_size, 1 << 20))) - victims - set(numbers_of(_arrived(job)))
    has_size = job.size or job.reports(Meaning.TOLD_TO_END, Meaning.WORKER)
    is_a_pair = has_size and job.least_size == 2 and len(waiting) == 1
    was_ended = {rank.number for rank in job.ranks if rank.state.told_to_end}
    heard_of = {rank.number for rank in job.ranks}
    is_a_node = len(rest) > 1 and max(rest) - min(rest) == len(rest) - 1 and rest.isdisjoint(heard_of)
    is_few = (len(rest) <= len(waiting) / 2 and not is_a_node) or (rest <= was_ended and len(rest) < len(waiting))
    return ends.ranks_numbered(job, rest) if is_a_pair or is_few else []
