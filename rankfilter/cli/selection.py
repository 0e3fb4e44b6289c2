"""The options of `merge` that choose what is shown, and the tests that they make."""

import argparse
import logging
import re
from operator import attrgetter

from rankfilter.cli import output
from rankfilter.cli.times import parse_when
from rankfilter.identity.ranks import parse_ranks
from rankfilter.read.launches.launch import Launch
from rankfilter.read.merge.fold import Event, Wanted
from rankfilter.read.progress import step_of
from rankfilter.read.record import Record, level_number

_STEPS = re.compile(r"(?P<first>\d{1,18})?\s*(?:(?P<dash>-|\.\.|:)\s*(?P<last>\d{1,18})?)?", re.ASCII)
_NO_LAST_STEP = 1 << 62


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_launch(parser, "all")
    parser.add_argument("--rank", metavar="R", help="only these ranks: 3, 0-3,8 or last")
    parser.add_argument("--role", metavar="R", action="append", help="only this role; may be repeated")
    parser.add_argument("--level", metavar="L", help="only this level and above; a line without one counts as INFO")
    parser.add_argument(
        "--logger", metavar="N", action="append", help="only this logger and its children; may be repeated"
    )
    parser.add_argument(
        "--since", metavar="T", help="from this time on: 10m, 17:02 or 2026-01-05T09:30; UTC unless it has an offset"
    )
    parser.add_argument("--until", metavar="T", help="up to this time")
    parser.add_argument("--step", metavar="A-B", help="only these steps, with the lines between them: 40, 40-50 or 40-")
    parser.add_argument("--grep", metavar="RE", help="only events with a match in a message, an exception or a field")
    parser.add_argument("--tail", metavar="N", help="only the last N events")


class Selection:
    """Checks the options. Raises ValueError for one that can't be read."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._ranks = None if args.rank is None else parse_ranks(args.rank, "--rank")
        self._least_level = 0 if args.level is None else _level(args.level)
        self._roles = args.role
        self._loggers = tuple(f"{name}." for name in args.logger or ())
        self._since, self._until = parse_when("--since", args.since), parse_when("--until", args.until)
        self.since = self.until = ""  # As timestamps, once `settle_times` has been called.
        self.steps = None if args.step is None else _steps(args.step)
        self.tail = None if args.tail is None else _tail(args.tail)
        self._pattern = None if args.grep is None else _pattern(args.grep)
        self.launch: int | None = None  # Its number, once `last` has been looked up.
        self._sizes: dict[int, int] = {}  # By a launch's number.
        self._last_steps: dict[object, int] = {}
        self._chooses_records = bool(self._ranks is not None or self._least_level or self._roles or self._loggers)

    @property
    def needs_the_end(self) -> bool:
        """Whether a time is given without its day, which is then the one on which the logs end."""
        return any(when and when.needs_a_day for when in (self._since, self._until))

    def settle_times(self, end: str) -> None:
        self.since = self._since.timestamp(end, may_be_future=False) if self._since else ""
        self.until = self._until.timestamp(end, may_be_future=True) if self._until else ""

    def forget_steps(self) -> None:
        """The next events are not those that follow the last."""
        self._last_steps.clear()

    @property
    def before_folding(self) -> Wanted:
        """The test that a record must pass to be folded at all, if there is one.

        With --step, the options that choose records must wait, since a line without a step belongs to the one before
        it. So must they for plain text, where the lines between two equal ones show whether they are copies.
        """
        if self._chooses_records and not self.steps:
            return lambda record, launch: record.origin.text is not None or self._wants_record(record, launch)
        if self.launch:
            return lambda _, launch: launch.number == self.launch
        return None

    def of(self, events: list[Event]) -> list[Event]:
        """What is chosen of folded events. Taking single lines away first would put the ranks out of step."""
        if self.steps:
            events = [event for event in events if self._is_in_steps(event, self.steps)]
        if self._chooses_records:
            events = [event for event in map(self._narrowed, events) if event.records]
            events.sort(key=attrgetter("time"))
        if self.since or self.until or self._pattern:
            events = list(filter(self._wants_event, events))
        return events

    def _wants_record(self, record: Record, launch: Launch) -> bool:
        origin = record.origin
        if self._ranks is not None:
            if launch.number not in self._sizes:
                self._sizes[launch.number] = launch.least_size
            size = origin.world_size or self._sizes[launch.number]
            if not self._ranks.holds((origin.rank, size, False)):
                return False
        return (
            self.launch in (None, launch.number)
            and level_number(record.level) >= self._least_level
            and (not self._roles or (origin.role or "default") in self._roles)
            and (not self._loggers or f"{record.logger}.".startswith(self._loggers))
        )

    def _narrowed(self, event: Event) -> Event:
        records = [record for record in event.records if self._wants_record(record, event.launch)]
        if len(records) == len(event.records):
            return event
        return event._replace(records=records, time=min((record.time for record in records), default=""))

    def _is_in_steps(self, event: Event, steps: range) -> bool:
        """By a record's own step, or else by the last of its rank, or else by the last of its launch."""
        last, launch, found = self._last_steps, event.launch.number, False
        for record in event.records:
            rank = (launch, record.origin.role, record.origin.rank)
            if (step := step_of(record)) is not None:
                last[rank] = last[launch] = step
            step = last.get(rank, last.get(launch))
            if step is not None and step in steps:
                found = True  # The other records' steps must still be noted.
        return found

    def _wants_event(self, event: Event) -> bool:
        if max(record.time for record in event.records) < self.since:
            return False
        if self.until and (event.time > self.until or not event.time):
            return False
        texts = (
            text
            for record in event.records
            for text in (record.message, *(f"{name}={value}" for name, value in record.fields))
        )
        return self._pattern is None or any(map(self._pattern.search, texts))


def _level(text: str) -> int:
    level = int(text) if text.isdecimal() else logging.getLevelName(text.upper())
    if not isinstance(level, int):
        raise ValueError(f"--level: cannot read {text!r}; use DEBUG, INFO, WARNING, ERROR, CRITICAL or a number")
    return level


def _steps(text: str) -> range:
    match = _STEPS.fullmatch(text.strip())
    if match and (match["first"] or match["last"]):
        first = int(match["first"] or 0)
        last = int(match["last"] or _NO_LAST_STEP) if match["dash"] else first
        if first <= last:
            return range(first, last + 1)
    raise ValueError(f"--step: cannot read {text!r}; use a step or a rising range, such as 40, 40-50 or 40-")


def _tail(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"--tail: cannot read {text!r}; use a number of events, such as 100")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"--grep: {text!r} is not a regular expression: {error}") from None
