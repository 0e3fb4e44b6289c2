"""What is known of one step so far: the attempt that counts, the checksums that can be compared, and who is missing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rankfilter.events.kinds import BUILT_IN, Entry, StepEnd, WeightChecksum


class Replica(NamedTuple):
    source: str
    shard: int | str
    name: int | str | None
    rank: int | None  # For one that a controller reports for, its own number.


class _Key(NamedTuple):
    """Tells one replica's reports from another's."""

    source: str
    shard: int | str
    who: str | int  # Its name as text, or the `id` of its writer if it has none.


@dataclass(frozen=True)
class Step:
    """What a rule is given. It gets a step again whenever more is known, and repeated findings are dropped."""

    number: int | None  # None for the events that have no `step`.
    entries: list[Entry]
    outcomes: dict[int, dict[str, str]] = field(default_factory=dict)  # By attempt and cell, the worst of its ranks'.
    attempt: int | None = None  # The one that was accepted.
    is_over: bool = False  # The job has moved on, or has ended for good.
    checksums: dict[Replica, dict[str, str]] = field(default_factory=dict)  # Those of the accepted attempt.
    awaited: list[Replica] = field(default_factory=list)  # They may yet write theirs.
    missing: list[Replica] = field(default_factory=list)  # They won't.


@dataclass
class Writer:
    """How far a rank has got."""

    step: float = -math.inf  # Of its StepEnds.
    ended: str | None = None  # The outcome in its end note.
    is_late: bool = False  # It is at steps that have been forgotten.


@dataclass
class Reporter:
    """A replica that has reported since the last restart."""

    replica: Replica
    writer: Writer
    first: int  # Its first and last step.
    last: int
    is_a_rank: bool  # It has no name of its own.

    def has_left(self, step: int) -> bool:
        """Whether it is past the step, or has exited. An engine may lag behind the StepEnds of its process."""
        has_ended_a_later_step = self.replica.source != "engine" and self.writer.step > step
        return self.last > step or has_ended_a_later_step or self.writer.ended == "exit"


@dataclass
class Period:
    """The job between two restarts."""

    writers: dict[object, Writer] = field(default_factory=dict)
    reporters: dict[_Key, Reporter] = field(default_factory=dict)
    cells: set[str] = field(default_factory=set)  # Of the latest attempt that was all ok.
    first_end: int | None = None  # The first and the last step with a StepEnd.
    last_end: int | None = None
    last: int | None = None
    floor: int | None = None  # The last step that has been forgotten.
    has_ends: bool = False  # The job emits StepEnds.
    earlier: list[Replica] = field(default_factory=list)  # The trainers that reported before the restart.

    def trainers(self) -> list[Reporter]:
        return [one for one in self.reporters.values() if one.replica.source == "trainer"]

    def following(self) -> "Period":
        trainers = [one.replica for one in self.trainers()]
        return Period(has_ends=self.has_ends, earlier=trainers or self.earlier)


class Gathered:
    """One step's events."""

    def __init__(self, number: int, period: Period) -> None:
        self.number, self.period = number, period
        self.entries: list[Entry] = []
        self._outcomes: dict[int, dict[str, str]] = {}
        self._reports: dict[_Key, dict[int, dict[str, str]]] = {}  # By replica, then by attempt.
        self._versions: list[dict[str, str]] = []  # The different checksums that have come.
        self._spoken_for: dict[tuple[int, str, object], _Key] = {}  # By writer, source and shard, its first replica.
        self._processes: dict[tuple[_Key, int], object] = {}  # By replica and attempt, the first that reported.
        self._rivals: list[tuple[Replica, int, dict[str, str]]] = []  # Other processes that reported as one replica.
        self._cells_before = period.cells
        self._has_cells_of_several_ranks = False
        self.has_ours = False  # Some of the events are built-in ones.
        self.has_trainers = False

    def add(self, entry: Entry, writer: Writer, process: object) -> None:
        event = entry.event
        if isinstance(event, BUILT_IN):
            self.has_ours, self.period.last = True, _later(self.number, self.period.last)
        if isinstance(event, StepEnd):
            self._add_end(event, writer)
        elif isinstance(event, WeightChecksum):
            self._add_report(event, entry.rank, writer, process)
        self.entries.append(entry)

    def _add_end(self, event: StepEnd, writer: Writer) -> None:
        cells, period = self._outcomes.setdefault(event.attempt, {}), self.period
        for cell, outcome in event.outcomes.items():
            of_its_ranks = [outcome] if isinstance(outcome, str) else list(outcome)
            known = [*of_its_ranks, cells.get(str(cell))]
            cells[str(cell)] = next(worst for worst in ("retry", "error", "ok") if worst in known)
            self._has_cells_of_several_ranks |= len(of_its_ranks) > 1
        if _are_all_ok(cells):
            period.cells = set(cells)
        if period.first_end is None:
            period.first_end = self.number
        period.has_ends, period.last_end = True, _later(self.number, period.last_end)
        writer.step = max(writer.step, self.number)

    def _add_report(self, event: WeightChecksum, rank: int | None, writer: Writer, process: object) -> None:
        name = rank if event.replica is None else event.replica
        key = _Key(event.source, event.shard, id(writer) if name is None else str(name))
        replica = Replica(event.source, event.shard, name, rank)
        reporters, reports = self.period.reporters, self._reports.setdefault(key, {})
        hashes = self._shared(event.checksums)
        object.__setattr__(event, "checksums", hashes)  # The event is kept too, and would hold its own copy.
        self.has_trainers |= event.source == "trainer"
        if self._processes.setdefault((key, event.attempt), process) != process:
            self._rivals.append((replica._replace(name=f"{name} (another process)"), event.attempt, hashes))
        else:  # It may report in parts, such as the model and then the optimizer.
            reports[event.attempt] = self._shared({**reports.get(event.attempt, {}), **hashes})
        steps = [self.number]
        if key in reporters:
            steps += [reporters[key].first, reporters[key].last]
        reporters[key] = Reporter(replica, writer, min(steps), max(steps), is_a_rank=event.replica is None)
        if (other := self._spoken_for.setdefault((id(writer), event.source, event.shard), key)) != key:
            for reporter in (reporters[key], reporters[other]):  # A controller's own rank would name the wrong one.
                number = reporter.replica.name
                reporter.replica = reporter.replica._replace(rank=number if type(number) is int else None)

    def _shared(self, hashes: Mapping[str, str]) -> dict[str, str]:
        """Equal replicas share one dict, to save memory and comparisons."""
        known = next((known for known in self._versions if known == hashes), None)
        if known is None:
            self._versions.append(known := dict(hashes))
        return known

    def view(self, *, is_closed: bool, is_over: bool, silence_counts: bool, is_due: bool) -> Step:
        """The step as far as it is known.

        :param is_closed: no more is waited for.
        :param silence_counts: a replica that hasn't written by now is missing.
        :param is_due: the trainers report at every step, so they are expected even if none has.
        """
        period = self.period
        is_over = is_over or (period.last_end is not None and period.last_end > self.number)
        step = Step(self.number, self.entries, self._outcomes, self._accepted(is_over or is_closed), is_over)
        attempt = step.attempt
        if not self._outcomes and (is_over or not period.has_ends):  # No StepEnd will say which counts.
            of_trainers = (max(reports) for key, reports in self._reports.items() if key.source == "trainer")
            attempt = max(of_trainers, default=0)
        if attempt is not None:
            self._fill(step, attempt, is_closed, silence_counts, is_due)
        return step

    def _fill(self, step: Step, attempt: int, is_closed: bool, silence_counts: bool, is_due: bool) -> None:
        """Sort the replicas into those with checksums, those that are awaited and those that are missing."""
        cells, names = self._outcomes.get(attempt, {}), self._names_of_trainers()
        sources = {key.source for key, reports in self._reports.items() if key.source == "engine" or attempt in reports}
        if is_due:
            sources.add("trainer")
        cells_are_replicas, all_ok = not names.isdisjoint(cells), _are_all_ok(cells)
        for key, reporter in self.period.reporters.items():
            reports = self._reports.get(key, {})
            is_ok = _has_succeeded(reporter.replica, cells, cells_are_replicas)
            may_have_failed = cells and not is_ok and not (all_ok and reports)
            if reporter.replica.source not in sources or may_have_failed:
                continue
            has_left = reporter.has_left(self.number)
            is_done = has_left or is_closed
            if (checksums := _checksums_of(reporter.replica, reports, attempt, is_done)) is not None:
                step.checksums[reporter.replica] = checksums
            elif reporter.first <= self.number and not is_done:
                step.awaited.append(reporter.replica)
            elif reporter.first < self.number and is_ok and (has_left or silence_counts):
                step.missing.append(reporter.replica)
        step.checksums.update({replica: hashes for replica, its, hashes in self._rivals if its == attempt})
        if cells_are_replicas:
            self._add_the_unheard(step, cells, "trainer" in sources, is_closed, silence_counts)

    def _names_of_trainers(self) -> set[str]:
        """Cells are replicas if they have these names. A rank is no replica where a cell has several."""
        trainers = self.period.trainers()
        return {str(one.replica.name) for one in trainers if not (one.is_a_rank and self._has_cells_of_several_ranks)}

    def _add_the_unheard(
        self, step: Step, cells: dict[str, str], expects_trainers: bool, is_closed: bool, silence_counts: bool
    ) -> None:
        """Some cells may have succeeded although no replica of their name has reported since the last restart."""
        trainers = self.period.trainers()
        unheard = {cell for cell, outcome in cells.items() if outcome == "ok"} - self._names_of_trainers()
        expected = self.period.earlier if expects_trainers else []
        gone = [replica for replica in expected if str(replica.name) in unheard]
        if is_closed:
            if silence_counts:
                step.missing.extend(gone)
        elif all(one.first >= self.number for one in trainers):  # At the first step, only the cells say who is to come.
            shards = {one.replica.shard for one in trainers}
            step.awaited.extend(Replica("trainer", shard, cell, None) for cell in sorted(unheard) for shard in shards)
        else:
            step.awaited.extend(gone)

    def _accepted(self, is_settled: bool) -> int | None:
        """The last attempt that none retried and some cell ended well. Unless all did, another may yet follow."""
        for attempt, cells in sorted(self._outcomes.items(), reverse=True):
            outcomes = set(cells.values())
            if outcomes == {"ok"} and (is_settled or cells.keys() >= self._cells_before):
                return attempt
            if outcomes == {"ok", "error"} and is_settled and attempt == max(self._outcomes):
                return attempt
        return None


def _has_succeeded(replica: Replica, cells: dict[str, str], cells_are_replicas: bool) -> bool:
    """Whether the outcomes of an attempt, by cell, show that this replica ended it well."""
    if replica.source == "engine":
        return bool(cells)
    if cells_are_replicas:
        return cells.get(str(replica.name)) == "ok"
    return _are_all_ok(cells)


def _are_all_ok(cells: dict[str, str]) -> bool:
    return set(cells.values()) == {"ok"}


def _checksums_of(
    replica: Replica, reports: dict[int, dict[str, str]], attempt: int, is_done: bool
) -> dict[str, str] | None:
    """Of its `reports`, by attempt, the one that counts. An engine need not know of attempts, so its last may do."""
    if attempt in reports:
        return reports[attempt]
    if replica.source == "engine" and reports and (is_done or max(reports) > attempt):
        return reports[max(reports)]
    return None


def _later(step: int, other: int | None) -> int:
    return step if other is None else max(step, other)
