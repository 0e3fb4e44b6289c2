"""The rules for a collective that timed out. The ranks that say so are its victims, and the culprit is elsewhere."""

import collections
from collections.abc import Hashable
from typing import TypeVar

from rankfilter.frames import Collective
from rankfilter.read.evidence.kinds import Call, Error
from rankfilter.read.why import absent, ends, positions
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.verdict import Finding, Reason, Verdict, finding, numbers_of
from rankfilter.signs.sign import Cause, Hint

Value = TypeVar("Value", bound=Hashable)

# All ranks normally call these from one line. A broadcast or a send is often written twice, for either side.
_FROM_ONE_LINE = ("all_reduce", "barrier", "all_gather", "reduce_scatter", "all_to_all")
SENDS_AND_RECEIVES = ("send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list")


def odd_ones(values: dict[Rank, Value]) -> tuple[list[Rank], Value]:
    """The ranks whose value isn't that of more than half, and that value. No ranks if no value is so common."""
    [(common, count)] = collections.Counter(values.values()).most_common(1)
    if count <= len(values) / 2:
        return [], common
    return [rank for rank, value in values.items() if value != common], common


def _waiting(job: Job) -> list[Rank]:
    """The ranks that waited until something gave up."""
    aborted = set(ends.aborted_by_watchdog(job))
    return [rank for rank in job.ranks if rank.timed_out or rank in aborted or positions.is_in_a_call(rank)]


def at_different_places(job: Job) -> Verdict | None:
    """All ranks were in a collective when one timed out or gloo found the sizes wrong, but not in the same one."""
    errors = [rank.raised for rank in job.ranks if rank.raised]
    if any(error.cause is not Cause.MISMATCH for error in errors):
        return None
    has_given_up = errors or _waiting(job) or any(rank.had_foreign_abort for rank in job.ranks)
    if not (has_given_up and _can_places_be_compared(job)):
        return None
    places = {rank: rank.collective for rank in job.ranks if rank.collective}
    keys = {rank: _what_must_agree(place) for rank, place in places.items()}
    if len(set(keys.values())) != 2:
        return None
    odd, _ = odd_ones(keys)
    if odd:
        usual = next(rank for rank in places if rank not in odd)
        found = finding(Reason.OTHER_PLACE, odd, [odd[0].proof, usual.proof], place=places[odd[0]], usual=places[usual])
    elif len({place.op for place in places.values()}) > 1:
        found = finding(Reason.CALLS_DIFFER, job.ranks, calls=list(dict.fromkeys(places.values())))
    else:
        return None
    return Verdict("stalled", [found], odd, next(iter(errors), None), Cause.MISMATCH, victims=job.ranks if odd else [])


def _can_places_be_compared(job: Job) -> bool:
    # On a GPU, ranks that wait for one collective may have gone on to later lines. Their positions tell more.
    if len(job.ranks) < max(2, job.least_size) or any(rank.state.positions for rank in job.ranks):
        return False
    if any(rank.collective and rank.collective.op in SENDS_AND_RECEIVES for rank in job.ranks):
        return False
    return all(rank.collective or rank.was_raising for rank in job.ranks)


def _what_must_agree(place: Collective) -> Collective:
    return place if place.op.startswith(_FROM_ONE_LINE) else place._replace(caller=None)


def different_calls(job: Job) -> Verdict | None:
    """The watchdog's lines or the flight recorder show different calls under one number."""
    groups = positions.groups_of(job)
    if len(groups) > 2 or any(map(positions.has_a_dump, job.ranks)):
        groups.pop(None, None)  # These lines name no group, and the ranks may have been in several.
    for group in groups.values():
        for number, calls in _calls_by_number(group):
            # A batch of sends and receives has a number of the rank's own, and the watchdog calls it "coalesced".
            are_collectives = all(call.op.lower() not in (*SENDS_AND_RECEIVES, "coalesced") for call in calls.values())
            if are_collectives and len(set(calls.values())) > 1:
                return _mismatch(group, number, calls)
    return None


def _calls_by_number(group: positions.Group) -> list[tuple[int, dict[Rank, Call]]]:
    calls: dict[int, dict[Rank, Call]] = {}
    for rank, position in group.items():
        for number, call in position.calls:
            calls.setdefault(number, {})[rank] = call
    return sorted(calls.items())


def _mismatch(group: positions.Group, number: int, calls: dict[Rank, Call]) -> Verdict:
    odd, usual = odd_ones(calls)
    if not odd:
        proof = [group[rank].proof for rank in calls][:4]
        found = finding(Reason.CALLS_DIFFER, calls, proof, calls=list(dict.fromkeys(calls.values())))
        return Verdict("stalled", [found], cause=Cause.MISMATCH)
    other = next(rank for rank in calls if rank not in odd)
    proof = [group[odd[0]].proof, group[other].proof]
    found = finding(Reason.OTHER_CALL, odd, proof, call=calls[odd[0]], usual=usual, number=number)
    return Verdict("stalled", [found], odd, cause=Cause.MISMATCH, victims=list(calls))


def stuck_on_a_gpu(job: Job) -> Verdict | None:
    findings = positions.stuck_on_a_gpu(job)
    return _stalled(job, findings, _ranks_in(findings, job)) if findings else None


def never_arrived(job: Job) -> Verdict | None:
    has_given_up = any(rank.timed_out or rank.had_foreign_abort for rank in job.ranks)
    if not has_given_up and any(rank.is_stalled for rank in job.ranks):
        return None  # The dumps are the monitor's, and its rule has found the wait to be an ordinary one.
    waiting, error = _waiting(job), _timeout_in(job)
    if findings := positions.holding_others_up(job, waiting):
        return _stalled(job, findings, _ranks_in(findings, job))
    if not (waiting or error):
        return None
    missed = {rank: rank.state.missed.proof for rank in job.ranks if rank.state.missed and not rank.secondary_error}
    if missed:
        return _stalled(job, [finding(Reason.DID_NOT_ARRIVE, missed, missed.values())], list(missed))
    if job.has_rank_files:
        reason, late = Reason.DID_NOT_ARRIVE, absent.by_rank_files(job, waiting)
    elif error and error.cause is Cause.RENDEZVOUS:
        return None
    else:
        reason, late = Reason.DID_NOT_TIME_OUT, absent.by_console(job, waiting)
    if late is None:
        return None
    if not late:
        return _without_a_culprit(job, waiting, error)
    proof = [*(rank.proof for rank in late[:2]), *(rank.proof for rank in waiting[:1])]
    return _stalled(job, [finding(reason, late, proof)], late)


def _without_a_culprit(job: Job, waiting: list[Rank], error: Error | None) -> Verdict | None:
    if not error and any(rank.secondary_error or rank.was_raising for rank in job.ranks):
        return None  # gloo also aborts on a thread of its own, if the ranks' sizes differ.
    have_all_waited = len(waiting) >= max(job.least_size, 2)
    dumps = sum(map(positions.has_a_dump, job.ranks))
    if dumps:
        hint = Hint.ALL_DUMPS_READ if dumps >= job.least_size else Hint.SOME_DUMPS_READ
    else:
        hint = Hint.ALL_WAITED if have_all_waited else Hint.NOBODY_NAMED
    open_calls = [own.proof for rank in waiting[:1] for own in rank.state.positions.values() if own.waits_in]
    proof = [*(rank.proof for rank in waiting[:1]), error.proof if error else next(iter(open_calls), None)]
    found = finding(Reason.ALL_WAITED if have_all_waited else Reason.NOT_HEARD_OF, waiting, proof)
    return _stalled(job, [found], [], hint)


def _timeout_in(job: Job) -> Error | None:
    unranked = [error for error in ends.secondary_errors(job.others) if error.cause is Cause.TIMEOUT]
    return next(iter(ends.secondary_errors(_waiting(job)) or unranked), None)


def _ranks_in(findings: list[Finding], job: Job) -> list[Rank]:
    return ends.ranks_numbered(job, {number for found in findings for number in found.ranks})


def _stalled(job: Job, findings: list[Finding], culprits: list[Rank], hint: Hint | None = None) -> Verdict:
    """Fill in the victims, their error, and what the watchdog did to them."""
    if findings[0].reason in (Reason.NOT_FINISHED, Reason.NOT_STARTED):
        hint = Hint.GPU_STUCK
    if aborted := ends.aborted_by_watchdog(job):
        note = finding(Reason.WATCHDOG_ABORT, aborted)
        note.ranks = numbers_of(set(aborted).difference(culprits))
        findings = [*findings, note]
    others = {number for found in findings for number in found.details.get("others", ())}
    victims = [*(rank for rank in job.ranks if rank.number in others), *_waiting(job)]
    error = _timeout_in(job)
    cause, own_hint = (error.cause, error.hint) if error else (Cause.TIMEOUT, None)
    return Verdict("stalled", findings, culprits, error, cause, own_hint or hint, victims=victims)
