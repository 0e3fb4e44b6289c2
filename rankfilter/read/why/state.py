"""What is known of one rank, or of one writer that is no rank. It grows by one piece of evidence at a time.

It stays small however long the log is: it keeps the last few lines, and errors that are alike only once.
"""

import collections
import logging
from dataclasses import dataclass, field

from rankfilter.read.merge.numbers import masked
from rankfilter.read.record import Origin, Record, level_number
from rankfilter.read.why.errors import has_exception
from rankfilter.read.why.evidence import (
    Answer,
    Batch,
    Certainty,
    Ended,
    Error,
    Evidence,
    Liveness,
    OpenCall,
    Position,
    Report,
    Said,
    Stack,
    Started,
)
from rankfilter.read.why.progress import step_of
from rankfilter.read.why.sign import Meaning
from rankfilter.read.why.values import is_bad, may_have_a_bad_value, values_of

_LINES, _ERRORS, _WARNINGS, _NOT_FINITE_FIELDS = 5, 100, 50, 50  # The most that is kept of each.


@dataclass
class Repeated:
    """An error, and those like it that came before any more progress."""

    first: Error
    last: Error
    count: int = 1


@dataclass
class NotFinite:
    """The records in which one of a rank's values stopped being finite."""

    first: Record
    latest_onset: Record | None  # None if it has been finite again since.
    last: Record  # The last in which it was not finite.


@dataclass(eq=False)
class RankState:
    origin: Origin
    start: Record | None = None  # The notes in its rank file.
    end: Ended | None = None
    lines: list[Record] = field(default_factory=list)  # The last few.
    progress: list[Record] = field(default_factory=list)  # The last few that show progress.
    errors: collections.OrderedDict[object, Repeated] = field(default_factory=collections.OrderedDict)
    warnings: dict[tuple[str, str], Record] = field(default_factory=dict)  # The last of each logger and text.
    not_finite: dict[str, NotFinite] = field(default_factory=dict)  # By the value's name.
    positions: dict[str | None, Position] = field(default_factory=dict)  # By group.
    batch: Batch | None = None  # The profiler's last.
    open_calls: dict[object, OpenCall] = field(default_factory=dict)
    ended_late: dict[tuple[str, str], OpenCall] = field(default_factory=dict)  # Each group's last such call.
    stack: Stack | None = None
    answer: Answer | None = None
    is_alive: bool | None = None
    is_ray_worker: bool = False  # Ray ends it with the job, so neither its end nor the lack of one says anything.
    # What it says of others, as a launcher does.
    of_others: dict[object, Report | Error | Position] = field(default_factory=dict)
    # What others say of it.
    exit: Report | None = None
    told_to_end: Report | None = None
    missed: Report | None = None  # Other ranks say that they waited for it.

    @property
    def rank(self) -> int | None:
        return self.origin.rank

    def take(self, evidence: Evidence) -> None:
        match evidence:
            case Said(record, is_progress):
                self.lines = _with(self.lines, record)
                if is_progress and not any(_are_equal(record, other) for other in self.progress[-1:]):
                    self.progress = _with(self.progress, record)
                if record.level == "WARNING":
                    self._take_warning(record)
                if self.not_finite or may_have_a_bad_value(record):
                    self._take_values(record)
            case Started(record):
                self.start = record
            case Ended():
                self.end = evidence
            case Report(sign=sign, worker=worker):
                # Of equal reports the first counts, unless the job has worked since. Each node has a banner.
                banner = evidence.record.line if sign.meaning is Meaning.START else None
                key = (sign, worker, evidence.status, evidence.time[:16], banner)
                earlier = self.of_others.get(key)
                if not isinstance(earlier, Report) or self._went_on(earlier.record):
                    self.of_others[key] = evidence
            case Error(worker=worker) if worker:
                self.of_others.setdefault((worker, evidence.meaning), evidence)
            case Position(worker=worker) if worker:
                self.of_others[worker, evidence.group, evidence.waits_in] = evidence
            case Error():
                self._take_error(evidence)
            case Position():
                known = self.positions.get(evidence.group)
                if not known or known.waits_in is None:
                    self.positions[evidence.group] = evidence
            case OpenCall():
                call = (evidence.group_name, evidence.members, evidence.number, evidence.peer)
                if evidence.is_over:
                    self.open_calls.pop(call, None)
                    self.ended_late[evidence.group_name, evidence.members] = evidence
                else:
                    self.open_calls.setdefault(call, evidence)
            case Batch(_, busy):
                # A rank whose later calls end is not stuck: it caught a timeout, or only a listener of its is idle.
                self.batch = evidence
                self.open_calls = {
                    key: own
                    for key, own in self.open_calls.items()
                    if not (own.group_name in busy or (busy and own.number == "0"))
                }
            case Stack():
                self.stack = evidence
            case Answer():
                self.answer = evidence
            case Liveness(is_alive):
                self.is_alive = is_alive

    def hear(self, report: Report) -> None:
        """Take what someone else says of this rank."""
        if report.worker.node and not self.origin.node:
            self.origin = self.origin._replace(node=report.worker.node)
        if report.sign.meaning is Meaning.TOLD_TO_END:
            self.told_to_end = self.told_to_end or report
        elif report.sign.meaning is Meaning.ABSENT:
            self.missed = report
        elif report.status is not None:
            self.exit = self.exit or report

    def absorb(self, other: "RankState") -> None:
        """Add what another writer of the same rank has shown, such as its lines on a console."""
        self.origin = self.origin._replace(node=self.origin.node or other.origin.node)
        self.start, self.end, self.batch = self.start or other.start, other.end or self.end, self.batch or other.batch
        for record in other.lines:
            self.lines = _with(self.lines, record)
        for record in other.progress:
            self.progress = _with(self.progress, record)
        self.errors |= other.errors
        self.not_finite = other.not_finite | self.not_finite
        self.warnings = other.warnings | self.warnings
        self.positions |= other.positions
        self.open_calls |= other.open_calls
        self.ended_late |= other.ended_late

    def _went_on(self, record: Record) -> bool:
        return bool(self.progress) and comes_after(self.progress[-1], record)

    def _take_values(self, record: Record) -> None:
        if level_number(record.level) >= logging.ERROR and (has_exception(record) or step_of(record) is None):
            return  # An error that only quotes a value doesn't tell when that began.
        for name, value in values_of(record).items():
            known = self.not_finite.get(name)
            if known and comes_after(record, known.latest_onset or known.first):
                if is_bad(name, value, record):
                    known.latest_onset, known.last = known.latest_onset or record, record
                else:
                    known.latest_onset = None
            elif not known and is_bad(name, value, record) and len(self.not_finite) < _NOT_FINITE_FIELDS:
                self.not_finite[name] = NotFinite(record, record, record)

    def lasting_onset(self, name: str) -> Record | None:
        """Where a value stopped being finite, if it was still so in the rank's last few steps."""
        known = self.not_finite[name]
        return None if self.progress and comes_after(self.progress[0], known.last) else known.latest_onset

    def _take_warning(self, record: Record) -> None:
        key = (record.logger, masked(record.message[:1000].partition("\n")[0]))
        self.warnings.pop(key, None)
        self.warnings[key] = record
        if len(self.warnings) > _WARNINGS:
            del self.warnings[next(iter(self.warnings))]

    def _take_error(self, error: Error) -> None:
        key = (error.certainty, error.sign if error.is_secondary else masked(error.text[:1000]))
        known = self.errors.get(key)
        if known and not error.record.origin.text and error.record.time <= known.last.record.time:
            return  # The same record stands in the rank's file and on the console.
        if known and not self._went_on(known.last.record):
            known.last, known.count = error, known.count + 1
            return
        self.errors.pop(key, None)
        self.errors[key] = Repeated(error, error)
        if len(self.errors) > _ERRORS:  # A flood of logged errors mustn't push a fatal one out.
            logged = (key for key, own in self.errors.items() if own.first.certainty is Certainty.LOGGED)
            del self.errors[next(logged, next(iter(self.errors)))]


def comes_after(record: Record, other: Record) -> bool:
    """False where that can't be told."""
    if record.file == other.file:
        return record.line > other.line
    return bool(other.time) and record.time > other.time


def _are_equal(record: Record, other: Record) -> bool:
    return (record.message, record.fields) == (other.message, other.fields)


def _with(records: list[Record], new: Record) -> list[Record]:
    """The last few of these and one more. Another file may hold older ones, or the same ones again."""
    if not records or (new.file == records[-1].file and (new.origin.text or new.time >= records[-1].time)):
        return [*records[1 - _LINES :], new]
    if not new.origin.text and any((own.time, own.seq) == (new.time, new.seq) for own in records):
        return records
    return sorted([*records, new], key=lambda record: record.time)[-_LINES:]
