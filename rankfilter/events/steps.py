"""What is known of one step so far: the attempt that counts, the checksums that can be compared, and who is missing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rankfilter.events.kinds import Entry, StepEnd, WeightChecksum


class Replica(NamedTuple):
    source: str
    shard: int | str
    name: int | str | None
    rank: int | None  # For one that a controller reports for, its own number.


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
    """How far a process has got."""

    step: int
    ended: str | None = None  # The outcome in its end note.
    is_late: bool = False  # It is at steps that have been forgotten.


@dataclass
class Reporter:
    """A replica that has reported since the last restart."""

    replica: Replica
    writer: Writer
    first: int  # The first step.
    is_a_rank: bool  # It has no name of its own.


@dataclass
class Period:
    """The job between two restarts."""

    writers: dict[object, Writer] = field(default_factory=dict)
    reporters: dict[tuple[object, ...], Reporter] = field(default_factory=dict)
    cells: set[str] = field(default_factory=set)  # Of the latest attempt that was all ok.
    first_end: int | None = None  # The first and the last step with a StepEnd.
    last_end: int | None = None
    last: int | None = None
    floor: int | None = None  # The last step that has been forgotten.


class Gathered:
    """One step's events."""

    def __init__(self, number: int, period: Period) -> None:
        self.number, self.period = number, period
        self.entries: list[Entry] = []
        self._outcomes: dict[int, dict[str, str]] = {}
        self._reports: dict[tuple[object, ...], dict[int, dict[str, str]]] = {}  # By replica, then by attempt.
        self._versions: list[dict[str, str]] = []
        self._spoken_for: dict[tuple[object, str, object], tuple[object, ...]] = {}
        self._cells_before, self._has_lists = period.cells, False

    def add(self, entry: Entry, writer: Writer) -> None:
        event, period = entry.event, self.period
        if isinstance(event, StepEnd):
            cells = self._outcomes.setdefault(event.attempt, {})
            for cell, outcome in event.outcomes.items():
                said = [*([outcome] if isinstance(outcome, str) else outcome), cells.get(str(cell))]
                cells[str(cell)] = next(worst for worst in ("retry", "error", "ok") if worst in said)
                self._has_lists |= len(said) > 2
            period.cells = set(cells) if set(cells.values()) == {"ok"} else period.cells
            period.first_end = self.number if period.first_end is None else period.first_end
            period.last_end = max(self.number, self.number if period.last_end is None else period.last_end)
        elif isinstance(event, WeightChecksum):
            self._add_report(event, entry.rank, writer)
        self.entries.append(entry)

    def _add_report(self, event: WeightChecksum, rank: int | None, writer: Writer) -> None:
        name, reporters = rank if event.replica is None else event.replica, self.period.reporters
        key = (event.source, event.shard, id(writer) if name is None else str(name))
        hashes = next((known for known in self._versions if known == event.checksums), None)
        if hashes is None:
            self._versions.append(hashes := dict(event.checksums))
        object.__setattr__(event, "checksums", hashes)  # Equal replicas share one, to save memory and comparisons.
        self._reports.setdefault(key, {})[event.attempt] = hashes
        first = min(reporters[key].first, self.number) if key in reporters else self.number
        reporters[key] = Reporter(Replica(event.source, event.shard, name, rank), writer, first, event.replica is None)
        if (other := self._spoken_for.setdefault((id(writer), event.source, event.shard), key)) != key:
            for reporter in (reporters[key], reporters[other]):  # A controller's own rank would name the wrong one.
                number = reporter.replica.name
                reporter.replica = reporter.replica._replace(rank=number if type(number) is int else None)

    def view(self, is_closed: bool, is_over: bool, silence_counts: bool) -> Step:
        """`is_closed`: no more is waited for. `silence_counts`: a replica that hasn't written by now is missing."""
        last_end = self.period.last_end
        is_over = is_over or (last_end is not None and last_end > self.number)
        step = Step(self.number, self.entries, self._outcomes, self._accepted(is_over or is_closed), is_over)
        if step.attempt is not None:
            self._fill(step, step.attempt, is_closed, silence_counts)
        elif not self._outcomes and (last_end is None or is_over or is_closed):  # No StepEnd will say which counts.
            attempts = [attempt for key, reports in self._reports.items() if key[0] == "trainer" for attempt in reports]
            self._fill(step, max(attempts, default=0), is_closed, silence_counts)
        return step

    def _fill(self, step: Step, attempt: int, is_closed: bool, silence_counts: bool) -> None:
        cells, reporters = self._outcomes.get(attempt, {}), self.period.reporters
        sources = {key[0] for key, reports in self._reports.items() if key[0] == "engine" or attempt in reports}
        trainers = [one for one in reporters.values() if one.replica.source == "trainer"]
        # Cells are replicas if they have their names. A rank is no replica where a cell has several.
        named = {str(one.replica.name) for one in trainers if not (one.is_a_rank and self._has_lists)}
        by_cell, all_ok = not named.isdisjoint(cells), set(cells.values()) == {"ok"}
        for key, reporter in reporters.items():
            replica, writer, reports = reporter.replica, reporter.writer, self._reports.get(key, {})
            is_engine, has_left = replica.source == "engine", writer.step > self.number or writer.ended == "exit"
            has_cell = by_cell and not is_engine
            is_ok = cells.get(str(replica.name)) == "ok" if has_cell else all_ok or (is_engine and bool(cells))
            if replica.source not in sources or (has_cell and not is_ok and (key[2] in cells or not reports)):
                continue
            if attempt in reports:
                step.checksums[replica] = reports[attempt]
            elif is_engine and reports and (has_left or is_closed or max(reports) > attempt):
                step.checksums[replica] = reports[max(reports)]  # An engine need not know of attempts.
            elif reporter.first <= self.number and not (has_left or is_closed):
                step.awaited.append(replica)
            elif reporter.first < self.number and is_ok and (has_left or silence_counts):
                step.missing.append(replica)
        if by_cell and not is_closed and all(one.first >= self.number for one in trainers):
            late = [cell for cell in cells if cell not in named and cells[cell] == "ok"]  # They have yet to begin.
            shards = {one.replica.shard for one in trainers}
            step.awaited.extend(Replica("trainer", shard, cell, None) for cell in late for shard in shards)

    def _accepted(self, is_settled: bool) -> int | None:
        """The last attempt that none retried and some cell ended well. Unless all did, another may yet follow."""
        for attempt, cells in sorted(self._outcomes.items(), reverse=True):
            outcomes = set(cells.values())
            if outcomes == {"ok"} and (is_settled or cells.keys() >= self._cells_before):
                return attempt
            if outcomes == {"ok", "error"} and is_settled and attempt == max(self._outcomes):
                return attempt
        return None
