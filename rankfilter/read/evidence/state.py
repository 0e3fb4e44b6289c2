"""What is known of one rank, or of one writer that is no rank. It grows by one piece of evidence at a time.

It stays small however long the log is: it keeps the last few lines, and errors that are alike only once.
"""

import collections
import functools
import math
from dataclasses import dataclass, field

from rankfilter.read.evidence.errors import has_exception
from rankfilter.read.evidence.kinds import (
    Batch,
    Beat,
    Certainty,
    Ended,
    Error,
    Evidence,
    Liveness,
    NodeLine,
    OpenCall,
    Order,
    Position,
    Report,
    Said,
    Stack,
    Stall,
    Started,
    is_error,
)
from rankfilter.read.progress import beginning_of, has_training_loss, step_of
from rankfilter.read.record import Origin, Record, seconds
from rankfilter.read.values import is_bad, may_have_a_bad_value, values_of
from rankfilter.signs.numbers import masked
from rankfilter.signs.sign import Meaning

_LINES_KEPT = 5
_ORDINARY_LINES_KEPT = 40  # Those on a console, which show that a program went on.
_ERRORS_KEPT = 100
_WARNINGS_KEPT = 50
_NOT_FINITE_KEPT = 50
_AT_THE_END = 0.5  # Seconds before the end note.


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
    said: list[Said] = field(default_factory=list)  # Its last few lines.
    worked: list[Said] = field(default_factory=list)  # The last few that show progress.
    ordinary: collections.deque[Record] = field(default_factory=lambda: collections.deque(maxlen=_ORDINARY_LINES_KEPT))
    errors: collections.OrderedDict[object, Repeated] = field(default_factory=collections.OrderedDict)
    warnings: dict[tuple[str, str], Record] = field(default_factory=dict)  # The last of each logger and text.
    not_finite: dict[str, NotFinite] = field(default_factory=dict)  # By the value's name.
    positions: dict[str | None, Position] = field(default_factory=dict)  # By group.
    batch: Batch | None = None  # The profiler's last.
    open_calls: dict[object, OpenCall] = field(default_factory=dict)
    ended_late: dict[tuple[str, str], OpenCall] = field(default_factory=dict)  # Each group's last such call.
    stack: Stack | None = None
    beat: Beat | None = None
    last_stall: Stall | None = None  # The monitor's latest line on a stall, which may say that it is over.
    last_open: Stall | None = None  # The latest that says that one has begun.
    was_aborted: bool = False  # By its own monitor.
    is_alive: bool | None = None
    is_ray_worker: bool = False  # Ray ends it with the job, so neither its end nor the lack of one says anything.
    is_quiet: bool = False  # Its node says that the console doesn't show its progress.
    # What it says of others, as a launcher does.
    of_others: dict[object, Report | Error | Position | NodeLine] = field(default_factory=dict)
    # What others say of it.
    exit: Report | None = None
    told_to_end: Report | None = None
    missed: Report | None = None  # Other ranks say that they waited for it.

    @property
    def rank(self) -> int | None:
        return self.origin.rank

    @property
    def lines(self) -> list[Record]:
        return [said.record for said in self.said]

    @property
    def progress(self) -> list[Record]:
        return [said.record for said in self.worked]

    @property
    def stall(self) -> Stall | None:
        """The line on a stall that is still open, or that only ended with the process."""
        last, end = self.last_stall, self.end
        only_ended = last and end and seconds(end.record.time) - seconds(last.record.time) < _AT_THE_END
        return self.last_open if only_ended or (last and last.kind == "open") else None

    @property
    def ended_in_a_stall(self) -> bool:
        """As when a signal's handler exits with status 0."""
        return bool(self.end and self.last_stall and self.last_stall.kind == "open")

    @property
    def predates_the_monitor(self) -> bool:
        """Whether a release up to 0.2 wrote its file. Those left a stack at SIGTERM, and had no monitor."""
        return bool(self.start and self.start.field("signals") != "none")

    def take(self, evidence: Evidence) -> None:
        match evidence:
            case Said():
                self._take_line(evidence)
            case Started(record):
                self.start = record
            case Ended():
                self.end = evidence
            case Report():
                self._take_report(evidence)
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
                self._take_open_call(evidence)
            case Batch():
                self._take_batch(evidence)
            case Stack():
                self.stack = evidence
            case Beat():
                self.beat = evidence
            case Stall(kind="abort"):
                self.was_aborted = True
            case Stall(record):
                if not self.last_stall or comes_after(record, self.last_stall.record):
                    self.last_stall = evidence
                    if evidence.kind == "open":
                        self.last_open = evidence
            case NodeLine(record):
                self.of_others[record.file, record.line] = evidence
            case Liveness(is_alive):
                self.is_alive = is_alive

    def _take_line(self, said: Said) -> None:
        record = said.record
        self.said = _keeping_last(self.said, said)
        if said.is_ordinary and said.order is Order.PLACE:
            self.ordinary.append(record)
        if said.is_progress and self._is_further(record):
            self.worked = _keeping_last(self.worked, said)
        if record.level == "WARNING":
            self._take_warning(record)
        if self.not_finite or may_have_a_bad_value(record):
            self._take_values(record)

    def _take_report(self, report: Report) -> None:
        """Of equal reports the first counts, unless the job has worked since. Each node has a banner."""
        banner = report.record.line if report.sign.meaning is Meaning.START else None
        minute = report.time[:16]
        key = (report.sign, report.worker, report.status, minute, banner)
        earlier = self.of_others.get(key)
        if not isinstance(earlier, Report) or self._went_on(earlier.record):
            self.of_others[key] = report

    def _take_open_call(self, call: OpenCall) -> None:
        key = (call.group_name, call.members, call.number, call.peer)
        if call.is_over:
            self.open_calls.pop(key, None)
            self.ended_late[call.group_name, call.members] = call
        else:
            self.open_calls.setdefault(key, call)

    def _take_batch(self, batch: Batch) -> None:
        """A rank whose later calls end is not stuck: it caught a timeout, or only a listener of its is idle."""
        self.batch, busy = batch, batch.busy_groups
        for name, own in list(self.open_calls.items()):
            if own.group_name in busy or (busy and own.is_transfer):
                del self.open_calls[name]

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
        self.start = self.start or other.start
        self.end = other.end or self.end
        self.batch = self.batch or other.batch
        self.was_aborted |= other.was_aborted
        self.last_stall = self.last_stall or other.last_stall
        self.last_open = self.last_open or other.last_open
        self.said = functools.reduce(_keeping_last, other.said, self.said)
        self.worked = functools.reduce(_keeping_last, other.worked, self.worked)
        self.ordinary += other.ordinary
        self.errors |= other.errors
        self.not_finite = other.not_finite | self.not_finite
        self.warnings = other.warnings | self.warnings
        self.positions |= other.positions
        self.open_calls |= other.open_calls
        self.ended_late |= other.ended_late

    def _is_further(self, record: Record) -> bool:
        """A bar that is only drawn again shows no work. Nor does one without a name, beside lines that have steps."""
        if record.bar and record.bar.is_state:
            if any(said.record.bar == record.bar for said in self.worked):
                return False
            if record.bar.is_a_guess and any(map(_is_a_training_step, self.progress)):
                return False
        return not (self.worked and _are_equal(record, self.worked[-1].record))

    def _went_on(self, record: Record) -> bool:
        return bool(self.worked) and comes_after(self.worked[-1].record, record)

    def _take_values(self, record: Record) -> None:
        if is_error(record) and (has_exception(record) or step_of(record) is None):
            return  # An error that only quotes a value doesn't tell when that began.
        for name, value in values_of(record).items():
            known = self.not_finite.get(name)
            if known and comes_after(record, known.latest_onset or known.first):
                if is_bad(name, value, record):
                    known.latest_onset, known.last = known.latest_onset or record, record
                else:
                    known.latest_onset = None
            elif not known and is_bad(name, value, record) and len(self.not_finite) < _NOT_FINITE_KEPT:
                self.not_finite[name] = NotFinite(record, record, record)

    def lasting_onset(self, name: str) -> Record | None:
        """Where a value stopped being finite, if it was still so in the rank's last few steps."""
        known = self.not_finite[name]
        return None if self.progress and comes_after(self.progress[0], known.last) else known.latest_onset

    def _take_warning(self, record: Record) -> None:
        key = (record.logger, masked(record.message[:1000].partition("\n")[0]))
        self.warnings.pop(key, None)
        self.warnings[key] = record
        if len(self.warnings) > _WARNINGS_KEPT:
            del self.warnings[next(iter(self.warnings))]

    def _take_error(self, error: Error) -> None:
        key = (error.certainty, error.sign if error.is_secondary else masked(error.text[:1000]))
        known = self.errors.get(key)
        if known and error.order is not Order.PLACE and error.record.time <= known.last.record.time:
            return  # The same record stands in the rank's file and on the console.
        if known and not self._went_on(known.last.record):
            known.last, known.count = error, known.count + 1
            return
        self.errors.pop(key, None)
        self.errors[key] = Repeated(error, error)
        if len(self.errors) > _ERRORS_KEPT:  # A flood of logged errors mustn't push a fatal one out.
            logged = (key for key, own in self.errors.items() if own.first.certainty is Certainty.LOGGED)
            del self.errors[next(logged, next(iter(self.errors)))]


def comes_after(record: Record, other: Record) -> bool:
    """False where that can't be told."""
    if record.log == other.log:
        return record.line > other.line
    return bool(other.time) and record.time > other.time


def stands_above(record: Record, other: Record, within: float = math.inf) -> bool:
    """In the same file, and by fewer than so many lines."""
    return record.log == other.log and 0 < other.line - record.line < within


def _is_a_training_step(record: Record) -> bool:
    has_a_loss = has_training_loss(beginning_of(record)) or record.field("loss") is not None
    return has_a_loss and not record.bar and step_of(record) is not None


def _are_equal(record: Record, other: Record) -> bool:
    return (record.message, record.fields) == (other.message, other.fields)


def _keeping_last(last: list[Said], new: Said) -> list[Said]:
    """The last few of these and one more. Another file may hold older ones, or the same ones again."""
    record, is_stamped = new.record, new.order is not Order.PLACE
    before = last[-1].record if last else record
    if record.file == before.file and not (is_stamped and record.time < before.time):
        return [*last[1 - _LINES_KEPT :], new]
    if is_stamped and any((own.record.time, own.record.seq) == (record.time, record.seq) for own in last):
        return last
    return sorted([*last, new], key=lambda said: said.record.time)[-_LINES_KEPT:]
