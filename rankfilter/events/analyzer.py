"""`Analyzer`: runs the rules over a job's events as they are written, at a cost that doesn't grow with the job."""

import heapq
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rankfilter.events.kinds import BUILT_IN, Entry, UnknownEvent
from rankfilter.events.reading import Paths, entry_of, names_of
from rankfilter.events.restarts import Restarts, lifecycle_of
from rankfilter.events.rules import RULES, Finding, Rule
from rankfilter.events.steps import Gathered, Period, Step, Writer
from rankfilter.process.notices import warn
from rankfilter.read.input.files import Note, Source
from rankfilter.read.input.follow import Follower
from rankfilter.read.parse.reader import Reader
from rankfilter.read.record import Record, seconds

WINDOW = 128  # Steps that are kept, and so the most by which a replica's file may lag.
_RECENT = 300.0  # Seconds after its last event in which a job without end notes may still be running.
_MOST_STEPLESS = 1000  # The rules get events without a step in batches of this size.

Key = tuple[float, int]  # The time at which a period began, and a step in it.


class CheckFailed(Exception):
    """Raised by ``check(strict=True)``. Its `findings` are those that the call would have returned."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return "; ".join(f"step {one.step}, {one.rule}: {one.message}" for one in self.findings[:5])


class Analyzer:
    """Follows the rank files at `paths`, which are files or folders, and need not exist yet.

    :param rules: functions that take a step and yield findings. To add your own, pass ``[*RULES, mine]``.
    """

    def __init__(self, paths: Paths, rules: Iterable[Rule] = RULES) -> None:
        self._paths, self._rules = names_of(paths), list(rules)
        if not all(map(callable, self._rules)):
            raise ValueError(f"rules: expected functions that take a step and yield findings, got {rules!r}")
        self._note: Note = warn
        self._follower, self._restarts = Follower(self._paths, lambda text: self._note(text)), Restarts()
        self._periods: dict[float, Period] = {}
        self._steps: dict[Key, Gathered] = {}
        self._told: dict[Key, set[tuple[Any, ...]]] = {}  # What has been found at each of those.
        self._unsettled: dict[Key, object] = {}  # The steps of which more may be learnt, and what the rules last saw.
        self._only_users: dict[Key, None] = {}  # The steps that have only users' events, which have their own window.
        self._found: list[Finding] = []
        self._last_time = ""

    def check(self, strict: bool = False) -> list[Finding]:
        """The findings that are new since the last call. With `strict`, any raises `CheckFailed` instead."""
        found = self._check(offline=False)
        if strict and found:
            raise CheckFailed(found)
        return found

    def _check(self, *, offline: bool, launch: int | str | None = None) -> list[Finding]:
        with self._follower.news(last_time=offline) as news:
            sources = list(news.values())
            self._restarts.add(sources)
            wanted = None if launch in (None, "all") else self._restarts.periods_of(launch)
            block = min(1 << 18, max(2048, 4_000_000 // max(len(sources), 1)))
            stepless: list[Entry] = []
            # Side by side, by step and not by anybody's clock.
            files = [self._read(source, block) for source in sources]
            for (start, _), record, entry in heapq.merge(*files, key=lambda item: item[0]):
                if wanted is not None and start not in wanted:
                    continue
                if entry:
                    self._last_time = max(self._last_time, record.time or "0")
                if entry and _step_of(entry) is None:
                    stepless.append(entry)
                    if len(stepless) >= _MOST_STEPLESS:
                        self._apply(Step(None, stepless), set())
                        stepless = []
                else:
                    self._add(start, record, entry)
            if stepless:
                self._apply(Step(None, stepless), set())
        for key in list(self._unsettled):
            self._judge(key, offline=offline)
        found, self._found = self._found, []
        if not self._last_time:
            return [Finding("no_events", None, [], f"there are no events in {', '.join(self._paths)}")]
        return found

    def _read(self, source: Source, block: int) -> Iterator[tuple[Key, Record, Entry | None]]:
        """The file's events and end notes, each with how far the file has got.

        Users' events may count their steps otherwise, so they say how far only until a built-in event has come.
        """
        step, has_ours = -(1 << 62), False
        for records in Reader(source, self._note).batches(block):
            for record in records:
                if entry := entry_of(record):
                    is_ours, number = isinstance(entry.event, BUILT_IN), _step_of(entry)
                    has_ours = has_ours or is_ours
                    if number is not None and (is_ours or not has_ours):
                        step = number
                if entry or lifecycle_of(record).get("lifecycle") == "end":
                    yield (self._restarts.period(record), step), record, entry

    def _add(self, start: float, record: Record, entry: Entry | None) -> None:
        origin = record.origin
        who = (origin.role, origin.rank) if origin.rank is not None else (origin.node, origin.pid)
        if entry is None or (number := _step_of(entry)) is None:
            if start in self._periods and (writer := self._periods[start].writers.get(who)):
                writer.ended = str(lifecycle_of(record).get("outcome"))
            return
        key, period = (start, number), self._period_at(start)
        writer = period.writers.setdefault(who, Writer())
        if isinstance(entry.event, BUILT_IN):
            is_late = period.floor is not None and number <= period.floor
            if is_late and not writer.is_late:
                text = f"its events came over {WINDOW} steps late, and were not checked"
                self._found.append(Finding("unchecked", number, _ranks(entry), text))
            writer.is_late, writer.ended = is_late, None
            if is_late:
                return
        is_new = key not in self._steps or not self._steps[key].has_ours
        if key not in self._steps:
            self._steps[key] = Gathered(number, period)
        gathered = self._steps[key]
        if not any(entry.timestamp == other.timestamp and entry == other for other in gathered.entries):
            gathered.add(entry, writer, (origin.node, origin.pid))  # Unless it was read twice, as from a copy.
        self._unsettled.setdefault(key, None)
        if gathered.has_ours:
            self._only_users.pop(key, None)
        else:
            self._only_users.setdefault(key)
        if len(self._only_users) > WINDOW:
            self._forget(next(iter(self._only_users)))
        if is_new and len(self._steps) - len(self._only_users) > WINDOW:
            self._make_room(start)

    def _period_at(self, start: float) -> Period:
        if start not in self._periods:
            before = [own for own in self._periods if self._restarts.follows(start, own)]
            self._periods[start] = self._periods[max(before)].following() if before else Period()
        return self._periods[start]

    def _make_room(self, start: float) -> None:
        """The periods that are over go first. Jobs that run at once have a window each."""
        kept = self._steps.keys() - self._only_users.keys()
        over = set(itertools.filterfalse(self._restarts.is_current, {own for own, _ in kept} - {start}))
        of_this_period = [key for key in kept if key[0] == start]
        if over:
            self._forget(min(key for key in kept if key[0] in over))
        elif len(of_this_period) > WINDOW:
            self._forget(min(of_this_period))

    def _forget(self, key: Key) -> None:
        if key in self._unsettled:
            self._judge(key, forgotten=True)
        if (gathered := self._steps.pop(key)).has_ours:
            gathered.period.floor = key[1]
            for old in [start for start in self._periods if self._restarts.follows(key[0], start)]:
                del self._periods[old]
        for table in (self._told, self._unsettled, self._only_users):
            table.pop(key, None)

    def _judge(self, key: Key, *, offline: bool = False, forgotten: bool = False) -> None:
        (start, number), gathered = key, self._steps[key]
        period, is_current = gathered.period, self._restarts.is_current(start)
        has_ended, is_behind = self._has_ended(period, offline), period.last != number
        is_closed = forgotten or not is_current or has_ended or (offline and is_behind)
        is_over = (is_current and has_ended) or self._has_resumed_past(key)
        before = [self._steps.get((start, number - back)) for back in (1, 2)]
        step = gathered.view(
            is_closed=is_closed,
            is_over=is_over,
            # A rank that dies takes its last checksums with it. That is for `why` to tell.
            silence_counts=is_closed and is_behind and is_current,
            is_due=all(earlier and earlier.has_trainers for earlier in before),
        )
        state = (len(step.entries), step.attempt, step.is_over, len(step.checksums), step.awaited, step.missing)
        if state != self._unsettled[key]:
            self._unsettled[key] = state
            self._apply(step, self._told.setdefault(key, set()))
        has_moved_on = step.is_over or (is_behind and not period.has_ends)
        if not gathered.has_ours or (has_moved_on and not step.awaited):
            del self._unsettled[key]

    def _has_ended(self, period: Period, offline: bool) -> bool:
        if all(writer.ended for writer in period.writers.values()):
            return True
        return offline and time.time() - seconds(self._last_time) > _RECENT

    def _has_resumed_past(self, key: Key) -> bool:
        """Otherwise, a step that a restart cut short is done again."""
        start, number = key
        for later, period in self._periods.items():
            if self._restarts.follows(later, start) and period.first_end is not None:
                return period.first_end > number
        return False

    def _apply(self, step: Step, told: set[tuple[Any, ...]]) -> None:
        for rule in (*self._rules, _unreadable):
            try:
                findings = list(rule(step) or ())
                keys = [(one.rule, tuple(one.ranks), one.message) for one in findings]
            except Exception as error:  # It may run inside a job.
                findings = [Finding("rule_failed", step.number, [], f"{getattr(rule, '__name__', rule)}: {error!r}")]
                keys = [("", (), findings[0].message)]
            self._found += [one for one, key in zip(findings, keys, strict=True) if key not in told]
            told.update(keys)


def check_offline(paths: list[str], note: Note, launch: int | str | None = None) -> list[Finding]:
    """Every finding in a job's files, without waiting for any rank to catch up."""
    analyzer = Analyzer(paths)
    analyzer._note = note
    findings = analyzer._check(offline=True, launch=launch)
    return sorted(findings, key=lambda finding: (finding.step is not None, finding.step))


def _unreadable(step: Step) -> Iterator[Finding]:
    for entry in step.entries:
        if isinstance(entry.event, UnknownEvent) and entry.event.type in ("StepEnd", "WeightChecksum"):
            text = f"cannot read a {entry.event.type}, so it was not checked"
            yield Finding("unchecked", step.number, _ranks(entry), text)


def _ranks(entry: Entry) -> list[int]:
    return [] if entry.rank is None else [entry.rank]


def _step_of(entry: Entry) -> int | None:
    event = entry.event
    if isinstance(event, UnknownEvent) and isinstance(event.data, dict):
        step = event.data.get("step")
    else:
        step = getattr(event, "step", None)
    return step if type(step) is int else None
