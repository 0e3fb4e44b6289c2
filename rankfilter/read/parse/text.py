"""Makes records of plain lines: finds their time, level and launch, and joins each writer's tracebacks."""

import bisect
import datetime
import re
from dataclasses import dataclass
from operator import attrgetter

from rankfilter.read.input.files import Source
from rankfilter.read.parse.boundaries import Boundaries
from rankfilter.read.parse.lines import Line
from rankfilter.read.parse.survey import Survey, node_of
from rankfilter.read.parse.tracebacks import HEADER, Traceback, begins_traceback
from rankfilter.read.record import Origin, Record, parse_time, timestamp
from rankfilter.read.why.progress import is_progress

UNCAUGHT = "py.exceptions"  # The logger of a traceback that no log line introduces, as under `capture`.

_LEVEL = r"(?P<level>DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"
_TIME = r"(?P<time>\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?)"
_NAME = r"(?P<logger>[\w.]+)"
# How a line's own head may look; the first that matches counts.
_HEADS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_TIME} \[(?P<role>[^\]\s]+) (?P<rank>\d{{1,9}}|\?)\] {_LEVEL} (?P<logger>\S+): ",  # TextFormatter
        rf"{_TIME} - {_NAME} - {_LEVEL} - ",
        rf"{_TIME} - {_LEVEL} - {_NAME} - +",
        rf"\[{_TIME}\]\[{_NAME}\]\[{_LEVEL}\] - ",  # Hydra
        rf"\[?{_TIME}\]?[\s|:-]*(?:\[?{_LEVEL}\b\]?[ |:-]*(?:{_NAME}: )?)?",
        r"\[?(?P<letter>[IWEF])(?P<month>\d\d?)(?P<day>\d\d) (?P<clock>\d\d:\d\d:\d\d\.\d+) "
        r"(?:\d+ )?(?P<logger>\S+?):\d+\] ?",
        rf"{_LEVEL}:{_NAME}:",  # basicConfig
        rf"\[?{_LEVEL}\b[\]:]? +",
    )
]
_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL", "WARN": "WARNING", "FATAL": "CRITICAL"}
_PATIENCE = 5_000  # Lines of others, after which a writer's record counts as whole.


def split_head(text: str) -> tuple[dict[str, str], str]:
    """What a line's own head says, such as its time and level, and the rest of the line."""
    for pattern in _HEADS:
        if match := pattern.match(text):
            return match.groupdict(""), text[match.end() :]
    return {}, text


def level_in(head: dict[str, str]) -> str:
    """Empty if the head names none."""
    level = head.get("level") or head.get("letter") or ""
    return _LEVELS.get(level, level)


@dataclass(slots=True)
class _Open:
    """A writer's latest record, which further lines may add to."""

    record: Record
    traceback: Traceback | None = None
    last_line: int = 0  # That of the last one that was added.


class Text:
    """Takes one file's lines in order. `take` gives the records that are whole, in the file's order."""

    def __init__(self, source: Source, survey: Survey) -> None:
        self.time = ""  # The latest in the file, which a line without one is given.
        self.trusts_clocks = True  # A line's own time has no zone, and so can't be set beside JSON's.
        self.boundaries = Boundaries(survey)
        self._source, self._survey = source, survey
        self._open: dict[Origin, _Open] = {}
        self._whole: list[Record] = []
        self._last_text_formatter: Origin | None = None

    def add_records(self, records: list[Record]) -> None:
        self._whole += records

    def is_idle(self) -> bool:
        """Whether it holds no record back."""
        return not (self._open or self._whole)

    def origin_of(self, line: Line, number: int) -> Origin:
        """Who wrote the line, in which launch. Ask once for each line."""
        labels = line.labels
        if labels.time:
            self.time, labels = parse_time(labels.time) or self.time, labels._replace(time=None)
        origin = self._survey.origin(labels, 0)
        launch = self.boundaries.launch_of(line.text, number, node_of(labels), origin, self.time)
        return self._survey.origin(labels, launch) if launch else origin

    def add(self, line: Line, origin: Origin, number: int) -> None:
        text, from_hook = line.text.rstrip(), line.labels.hook is not None
        if origin.rank is None and text.startswith("    ") and self._last_text_formatter:
            origin = self._last_text_formatter  # It writes a record's lines together, and indents the later ones.
        current = self._open.get(origin)
        if not text or (current and self._continues(current, text, number, from_hook)):
            return
        if begins_traceback(text):
            self._begin_traceback(line, text, origin, number)
            return
        record = self._record_of(line, text, origin, number)
        ends_in_header = record.message.endswith(HEADER)
        if ends_in_header and not record.level:  # It is glued to the end of someone's print.
            if before := record.message.removesuffix(HEADER).rstrip():
                self._begin(_Open(record._replace(message=before)))
            self._begin_traceback(line, HEADER, origin, number)
        else:
            self._begin(_Open(record, Traceback([HEADER]) if ends_in_header else None))

    def _record_of(self, line: Line, text: str, origin: Origin, number: int) -> Record:
        head, text = split_head(text)
        self._last_text_formatter = None
        if "role" in head:
            rank = int(head["rank"]) if head["rank"] != "?" else origin.rank
            role = None if head["role"] == "default" else head["role"]
            self._last_text_formatter = origin = origin._replace(rank=rank, role=role)
        own_time = self.time if line.labels.time else self._time_of(head) if self.trusts_clocks else None
        self.time = own_time or self.time
        level = level_in(head)
        record = Record(self.time, level, head.get("logger", ""), text, origin, 0, (), self._source.name, number)
        node = node_of(line.labels)
        is_work = origin.text and self.boundaries.wants_progress(node) and level in ("", "INFO")
        if origin.text and is_work and (is_progress(record) or self.boundaries.is_long_after_a_stop(node, own_time)):
            launch = origin.text._replace(number=self.boundaries.saw_progress(node, own_time))
            return record._replace(origin=origin._replace(text=launch))
        return record

    def _begin_traceback(self, line: Line, text: str, origin: Origin, number: int) -> None:
        level = "ERROR" if line.labels.hook is None else "CRITICAL"  # Without the hook, it may be survived.
        record = Record(self.time, level, UNCAUGHT, "", origin, 0, (), self._source.name, number)
        self._begin(_Open(record, Traceback.beginning_with(text, number)))
        self.boundaries.saw_traceback(node_of(line.labels))

    def _continues(self, current: _Open, text: str, number: int, from_hook: bool) -> bool:
        current.last_line = number
        if current.traceback:
            return current.traceback.take(text, number, from_hook)
        is_introduced = current.record.level in ("ERROR", "CRITICAL") or text.startswith(" ")
        if is_introduced and not from_hook and text.lstrip() == HEADER:
            current.traceback = Traceback([text.lstrip()], indent=len(text) - len(text.lstrip()))
        return current.traceback is not None

    def _time_of(self, head: dict[str, str]) -> str | None:
        if "clock" not in head:
            return parse_time(head["time"]) if "time" in head else None
        # torch's lines have no year. They are from the last year that doesn't put them after the file's last change.
        latest = self._source.modified + 2 * 86_400
        year = datetime.datetime.fromtimestamp(latest).year
        times = (parse_time(f"{y}-{int(head['month']):02d}-{head['day']} {head['clock']}") for y in (year, year - 1))
        return next((time for time in times if time and time <= timestamp(latest)), None)

    def _begin(self, new: _Open) -> None:
        if done := self._open.get(new.record.origin):
            self._close(done)
        self._open[new.record.origin] = new

    def _close(self, done: _Open) -> None:
        record, traceback = done.record, done.traceback
        if traceback:
            record = record._replace(fields=traceback.fields(), message=record.message or traceback.headline())
            if record.logger == UNCAUGHT:
                record = record._replace(line=traceback.exception_line or record.line)
        self._whole.append(record)

    def release(self, line: int, earlier_line: int) -> list[Record]:
        """As `take`, for a file that still grows: a record is whole if nothing was added to it after that line.

        A traceback that has not got to its exception waits longer, and is measured by `earlier_line`.
        """
        for origin, current in list(self._open.items()):
            is_cut_short = current.traceback and not current.traceback.kind
            if max(current.record.line, current.last_line) <= (earlier_line if is_cut_short else line):
                self._close(self._open.pop(origin))
        return self.take(line)

    def take(self, line: int | None) -> list[Record]:
        """`line` is how far the file has been read, or None if no record will go on."""
        for origin, current in list(self._open.items()):
            length = len(current.traceback.lines) if current.traceback else 0
            if line is None or line - current.record.line > _PATIENCE + length * len(self._open):
                self._close(self._open.pop(origin))
        first_open = min((current.record.line for current in self._open.values()), default=float("inf"))
        self._whole.sort(key=attrgetter("line"))
        count = bisect.bisect_left(self._whole, first_open, key=attrgetter("line"))
        ready, self._whole = self._whole[:count], self._whole[count:]
        return ready
