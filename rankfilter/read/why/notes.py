"""What is worth knowing about a launch though it is no failure."""

from typing import Literal, NamedTuple

from rankfilter.read.merge.numbers import masked
from rankfilter.read.record import Record
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.numerics import Onset, onsets_in
from rankfilter.read.why.progress import step_of
from rankfilter.read.why.state import comes_after
from rankfilter.read.why.values import values_of

_MOST, _MOST_FIELDS = 10, 3


class JobNote(NamedTuple):
    kind: Literal["lone_warning", "not_finite"]
    ranks: list[Rank]
    step: int | None
    message: str
    field: str | None = None  # The value that is not finite.
    has_recovered: bool = False  # It was finite again later.


def notes_of(job: Job, since: str = "") -> list[JobNote]:
    """`since` is the time from which most ranks' files have been read, if that is not their start."""
    return _not_finite_values(job) + _lone_warnings(job, since)


def _not_finite_values(job: Job) -> list[JobNote]:
    """Where each value first stopped being finite. If it recovered, also where it later stopped for good."""
    lasting = {onset.field: onset for onset in onsets_in(job, lasting=True)}
    notes = []
    for first in onsets_in(job)[:_MOST_FIELDS]:
        spells = [rank.state.not_finite[first.field] for rank in first.ranks]
        has_recovered = all(spell.latest_onset is not spell.first for spell in spells)
        notes.append(_note_of(first, has_recovered))
        if has_recovered and first.field in lasting:
            notes.append(_note_of(lasting[first.field], has_recovered=False))
    return notes


def _note_of(onset: Onset, has_recovered: bool) -> JobNote:
    message = f"{onset.field} is {values_of(onset.record)[onset.field]}"
    return JobNote("not_finite", onset.ranks, onset.step, message, onset.field, has_recovered)


def _lone_warnings(job: Job, since: str) -> list[JobNote]:
    """Those of at most a quarter of a role's ranks. Many libraries warn on rank 0 alone, so those come last."""
    by_role: dict[str, list[Rank]] = {}
    for rank in job.ranks:  # On a filtered console, the other ranks' warnings aren't to be seen.
        if rank.state.start or any(line.level not in ("ERROR", "CRITICAL") for line in rank.state.lines):
            by_role.setdefault(rank.role, []).append(rank)
    lone: list[tuple[list[Rank], Record]] = []
    for ranks in by_role.values():
        warnings = {rank: rank.state.warnings | _survived_errors(rank) for rank in ranks}
        raised: dict[tuple[str, str], list[Rank]] = {}
        for rank in ranks:
            for key in warnings[rank]:
                raised.setdefault(key, []).append(rank)
        for key, few in raised.items():
            last = max((warnings[rank][key] for rank in few), key=lambda record: record.time)
            if len(few) < len(ranks) and len(few) <= max(1, len(ranks) // 4) and last.time >= since:
                lone.append((few, last))
    lone.sort(key=lambda pair: (any(rank.number for rank in pair[0]), pair[1].time), reverse=True)
    return [JobNote("lone_warning", few, step_of(last), last.message[:1000]) for few, last in lone[:_MOST]]


def _survived_errors(rank: Rank) -> dict[tuple[str, str], Record]:
    records = (error.last.record for error in rank.state.errors.values() if not error.last.is_secondary)
    survived = (record for record in records if any(comes_after(line, record) for line in rank.state.progress[-1:]))
    return {(record.logger, masked(record.message[:1000])): record for record in survived}
