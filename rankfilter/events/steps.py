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
    reporters: dict[tuple[object, ...], Reporter] = field(default_factory=dict)
    cells: set[str] = field(default_factory=set)  # Of the latest attempt that was all ok.
    first_end: int | None = None  # The first and the last step with a StepEnd.
    last_end: int | None = None
    last: int | None = None
    floor: int | None = None  # The last step that has been forgotten.
    has_ends: bool = False  # The job emits StepEnds.
    earlier: list[Replica] = field(default_factory=list)  # The trainers that reported before the restart.

    def following(self) -> "Period":
        trainers = [one.replica for one in self.reporters.values() if one.replica.source == "trainer"]
        return Period(has_ends=self.has_ends, earlier=trainers or self.earlier)


class Gathered:
    """One step's events."""

    def __init__(self, number: int, period: Period) -> None:
        self.number, self.period = number, period
        self.entries: list[Entry] = []
        self._outcomes: dict[int, dict[str, str]] = {}
        self._reports: dict[tuple[object, ...], dict[int, dict[str, str]]] = {}  # By replica, then by attempt.
        self._versions: list[dict[str, str]] = []
        self._spoken_for: dict[tuple[object, str, object], tuple[object, ...]] = {}
        self._processes: dict[tuple[object, ...], object] = {}
        self._rivals: list[tuple[Replica, int, dict[str, str]]] = []  # Other processes that reported as one replica.
        self._cells_before, self._has_lists = period.cells, False
        self.has_ours = self.has_trainers = False

    def add(self, entry: Entry, writer: Writer, process: object) -> None:
        event, period = entry.event, self.period
        if isinstance(event, BUILT_IN):
            self.has_ours, period.last = True, max(self.number, self.number if period.last is None else period.last)
        if isinstance(event, StepEnd):
            cells = self._outcomes.setdefault(event.attempt, {})
            for cell, outcome in event.outcomes.items():
                said = [*([outcome] if isinstance(outcome, str) else outcome), cells.get(str(cell))]
                cells[str(cell)] = next(worst for worst in ("retry", "error", "ok") if worst in said)
                self._has_lists |= len(said) > 2
            period.cells = set(cells) if set(cells.values()) == {"ok"} else period.cells
            period.has_ends, writer.step = True, max(writer.step, self.number)
            period.first_end = self.number if period.first_end is None else period.first_end
            period.last_end = max(self.number, self.number if period.last_end is None else period.last_end)
        elif isinstance(event, WeightChecksum):
            self._add_report(event, entry.rank, writer, process)
        self.entries.append(entry)

    def _add_report(self, event: WeightChecksum, rank: int | None, writer: Writer, process: object) -> None:
        name, reporters = rank if event.replica is None else event.replica, self.period.reporters
        key = (event.source, event.shard, id(writer) if name is None else str(name))
        replica, reports = Replica(event.source, event.shard, name, rank), self._reports.setdefault(key, {})
        object.__setattr__(event, "checksums", hashes := self._shared(event.checksums))
        self.has_trainers |= event.source == "trainer"
        if self._processes.setdefault((key, event.attempt), process) != process:
            self._rivals.append((replica._replace(name=f"{name} (another process)"), event.attempt, hashes))
        else:  # It may report in parts, such as the model and then the optimizer.
            reports[event.attempt] = self._shared({**reports.get(event.attempt, {}), **hashes})
        steps = [self.number, *((reporters[key].first, reporters[key].last) if key in reporters else ())]
        reporters[key] = Reporter(replica, writer, min(steps), max(steps), event.replica is None)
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

    def view(self, is_closed: bool, is_over: bool, *, silence_counts: bool, is_due: bool) -> Step:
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
            attempt = max((n for key, found in self._reports.items() if key[0] == "trainer" for n in found), default=0)
        if attempt is not None:
            self._fill(step, attempt, is_closed, silence_counts, is_due)
        return step

    def _fill(self, step: Step, attempt: int, is_closed: bool, silence_counts: bool, is_due: bool) -> None:
        """Sort the replicas into those with checksums, those that are awaited and those that are missing."""
        cells, reporters = self._outcomes.get(attempt, {}), self.period.reporters
        sources = {key[0] for key, reports in self._reports.items() if key[0] == "engine" or attempt in reports}
        if is_due:
            sources.add("trainer")
        trainers = [one for one in reporters.values() if one.replica.source == "trainer"]
        # Cells are replicas if they have their names. A rank is no replica where a cell has several.
        names = {str(one.replica.name) for one in trainers if not (one.is_a_rank and self._has_lists)}
        cells_are_replicas, all_ok = not names.isdisjoint(cells), set(cells.values()) == {"ok"}
        for key, reporter in reporters.items():
            replica, reports = reporter.replica, self._reports.get(key, {})
            is_ok = _has_succeeded(replica, cells, cells_are_replicas)
            may_have_failed = cells and not is_ok and not (all_ok and reports)
            if replica.source not in sources or may_have_failed:
                continue
            has_left = reporter.has_left(self.number)
            if attempt in reports:
                step.checksums[replica] = reports[attempt]
            elif replica.source == "engine" and reports and (has_left or is_closed or max(reports) > attempt):
                step.checksums[replica] = reports[max(reports)]  # An engine need not know of attempts.
            elif reporter.first <= self.number and not (has_left or is_closed):
                step.awaited.append(replica)
            elif reporter.first < self.number and is_ok and (has_left or silence_counts):
                step.missing.append(replica)
        step.checksums.update({replica: hashes for replica, its, hashes in self._rivals if its == attempt})
        if not cells_are_replicas:
            return
        # Some cells may have succeeded although no replica of their name has reported since the last restart.
        unheard = {cell for cell, outcome in cells.items() if outcome == "ok" and cell not in names}
        gone = [replica for replica in self.period.earlier if str(replica.name) in unheard and "trainer" in sources]
        if is_closed:
            step.missing.extend(gone if silence_counts else ())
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
    return set(cells.values()) == {"ok"}
