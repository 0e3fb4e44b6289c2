"""What is worth knowing about a launch though it is no failure."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Literal, NamedTuple

from rankfilter.read.evidence.state import comes_after
from rankfilter.read.launches.matching import grouped
from rankfilter.read.progress import step_of
from rankfilter.read.record import Record
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.numerics import Onset, onsets_in
from rankfilter.read.why.setups import setups_of
from rankfilter.signs.numbers import masked

_MOST_NOTES = 10  # Of each kind.
_MOST_FIELDS = 3  # That are noted as not finite.


class JobNote(NamedTuple):
    kind: Literal["lone_warning", "not_finite", "differs"]
    ranks: list[Rank]
    step: int | None
    message: str
    field: str | None = None  # The value that is not finite, or the part of the set-up that differs.
    has_recovered: bool = False  # It was finite again later.
    was_first: bool = False  # Other ranks log that value too, and it was still finite there.


def notes_of(job: Job, since: str = "") -> list[JobNote]:
    """`since` is the time from which most ranks' files have been read, if that is not their start."""
    return _not_finite_values(job) + _odd_setups(job) + _lone_warnings(job, since)


def _odd_setups(job: Job) -> list[JobNote]:
    notes = []
    for ranks in grouped(job.ranks, attrgetter("role")):
        _, differences = setups_of(ranks)
        for name, few, value, usual in differences:
            message = f"{_setting(name, value)}, and the others {_setting(name, usual)}"
            notes.append(JobNote("differs", few, None, message, name))
    return notes[:_MOST_NOTES]


def _setting(name: str, value: object) -> str:
    return f"no {name}" if value is None else f"{name}={value}".rstrip("=")


def _not_finite_values(job: Job) -> list[JobNote]:
    """Where each value first stopped being finite. If it recovered, also where it later stopped for good."""
    lasting = {onset.field: onset for onset in onsets_in(job, lasting=True)}
    notes = []
    for first in onsets_in(job)[:_MOST_FIELDS]:
        spells = [rank.state.not_finite[first.field] for rank in first.ranks]
        has_recovered = all(spell.latest_onset is not spell.first for spell in spells)
        notes.append(_note_of(first, has_recovered=has_recovered))
        if has_recovered and first.field in lasting:
            notes.append(_note_of(lasting[first.field], has_recovered=False))
    return notes


def _note_of(onset: Onset, *, has_recovered: bool) -> JobNote:
    message = f"{onset.field} is {onset.value}"
    return JobNote("not_finite", onset.ranks, onset.step, message, onset.field, has_recovered, onset.was_first)


def _lone_warnings(job: Job, since: str) -> list[JobNote]:
    """Those of at most a quarter of a role's ranks. Many libraries warn on rank 0 alone, so those come last."""
    groups = grouped(filter(_shows_its_warnings, job.ranks), attrgetter("role"))
    lone = [(few, last) for ranks in groups for few, last in _rare_warnings(ranks) if last.time >= since]
    lone.sort(key=lambda pair: (any(rank.number for rank in pair[0]), pair[1].time), reverse=True)
    return [JobNote("lone_warning", few, step_of(last), last.message[:1000]) for few, last in lone[:_MOST_NOTES]]


def _shows_its_warnings(rank: Rank) -> bool:
    """A filtered console has only the errors of a quiet rank."""
    return bool(rank.state.start) or any(line.level not in ("ERROR", "CRITICAL") for line in rank.state.lines)


def _rare_warnings(ranks: list[Rank]) -> Iterator[tuple[list[Rank], Record]]:
    """For each, the ranks that logged it and its last record."""
    by_text: dict[tuple[str, str], dict[Rank, Record]] = {}
    for rank in ranks:
        for key, record in (rank.state.warnings | _survived_errors(rank)).items():
            by_text.setdefault(key, {})[rank] = record
    for records in by_text.values():
        if len(records) < len(ranks) and len(records) <= max(1, len(ranks) // 4):
            yield list(records), max(records.values(), key=lambda record: record.time)


def _survived_errors(rank: Rank) -> dict[tuple[str, str], Record]:
    records = (error.last.record for error in rank.state.errors.values() if not error.last.is_secondary)
    survived = (record for record in records if any(comes_after(line, record) for line in rank.state.progress[-1:]))
    return {(record.logger, masked(record.message[:1000])): record for record in survived}
