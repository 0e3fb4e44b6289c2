"""The processes that left lines in the logs."""

import bisect
import collections
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter

from rankfilter.read.evidence.from_nodes import node_line_of
from rankfilter.read.evidence.from_records import RecordCollector
from rankfilter.read.evidence.kinds import NodeLine, Report
from rankfilter.read.evidence.state import RankState
from rankfilter.read.input.files import Source
from rankfilter.read.progress import source_of_step, step_of
from rankfilter.read.record import Origin, Record
from rankfilter.schema import NODE_LOGGER, OWN_LOGGER, RAY_RUN_PREFIX, STDIO_LOGGERS

_RAY_RUN = re.compile(rf"{RAY_RUN_PREFIX}.*-[0-9a-f]{{8}}")  # A console has no notes, so there the run id must tell.

_first = attrgetter("first")


class Process:
    """One process, or one writer of plain text."""

    def __init__(self, origin: Origin, source: Source, first: str) -> None:
        self.origin, self.source = origin, source
        self.first, self.last = first, ""  # The times of its records.
        self.seq = -1
        self.ray_job = origin.run_id if _RAY_RUN.fullmatch(origin.run_id or "") else None
        self.is_ray_driver = False
        self.next_start: Record | None = None  # The start note of the process after it in the same rank file.
        self.first_steps: dict[str, Record] = {}  # Its first line with a step, by `source_of_step`.
        self.state = RankState(origin)
        self.printed: RankState | None = None  # For a rank's child or relay, what its printed lines alone show.
        self._collector = RecordCollector()

    def saw(self, record: Record) -> None:
        """Take only the time of a record."""
        if record.time:
            self.first = min(self.first or record.time, record.time)
        if record.time >= self.last:
            self.last, self.seq = record.time, record.seq

    def take(self, record: Record) -> None:
        self.saw(record)
        if record.logger == OWN_LOGGER and isinstance(job := record.field("ray_job"), str):
            self.ray_job = job
            self.is_ray_driver |= record.field("ray_driver") is True
        for evidence in self._collector.collect(record):
            self.state.take(evidence)
            if record.logger in STDIO_LOGGERS and not self.state.start:
                self.printed = self.printed or RankState(self.origin)
                self.printed.take(evidence)
        if self.state.worked and self.state.worked[-1].record is record:
            source = source_of_step(record)
            if source not in self.first_steps and step_of(record) is not None:
                self.first_steps[source] = record

    def finish(self) -> None:
        """Call it when all files have been read."""
        for evidence in self._collector.finish():
            self.state.take(evidence)

    @property
    def launch_clues(self) -> object:
        """A value that changes with whatever may put the process into another launch."""
        state = self.state
        return bool(state.start), bool(state.end), bool(self.first_steps), self.ray_job, len(state.of_others)

    @property
    def reports(self) -> list[Report]:
        """What it says of other processes, as a launcher does."""
        return [evidence for evidence in self.state.of_others.values() if isinstance(evidence, Report)]

    @property
    def node_lines(self) -> list[NodeLine]:
        return [evidence for evidence in self.state.of_others.values() if isinstance(evidence, NodeLine)]


class Processes:
    """Hands each record to the process that wrote it."""

    def __init__(self) -> None:
        self._by_origin: dict[object, list[Process]] = collections.defaultdict(list)
        self._last_started: dict[object, Process] = {}

    def __iter__(self) -> Iterator[Process]:
        return (process for processes in self._by_origin.values() for process in processes)

    def of(self, record: Record) -> Process | None:
        known = self._by_origin.get(_writer_of(record))
        return known[max(0, bisect.bisect(known, record.time, key=_first) - 1)] if known else None

    def add(self, records: Iterable[Record], source: Source, *, for_verdicts: bool) -> bool:
        """Returns whether the records may change what the launches are: a rank's further lines don't."""
        has_news = False
        for record in records:
            start = record.as_start_note() if record.logger == OWN_LOGGER else None
            record = start or record
            process = self.of(record)
            if process is None or _begins_anew(process, record, is_start=start is not None):
                process, has_news = Process(record.origin, source, record.time), True
                bisect.insort(self._by_origin[_writer_of(record)], process, key=_first)
            if start:
                self._note_start(process, start, source)
            is_ours = record.logger in (OWN_LOGGER, NODE_LOGGER)
            if for_verdicts or is_ours or record.origin.rank is None or record.origin.text:
                before = process.launch_clues
                process.take(record)
                has_news |= before != process.launch_clues
            else:
                process.saw(record)
        return has_news

    def _note_start(self, process: Process, start: Record, source: Source) -> None:
        process.source = source
        slot = (source.name, start.origin.rank, start.origin.role)
        if (before := self._last_started.get(slot)) and before.first < process.first:
            before.next_start = start
        self._last_started[slot] = process


def _writer_of(record: Record) -> object:
    """In plain text, stdout and stderr count their launches apart."""
    return (record.origin, record.file) if record.origin.text else record.origin


def _begins_anew(process: Process, record: Record, is_start: bool) -> bool:
    """In a container the pid is the same at each launch. Then a start note tells, or `seq` beginning again."""
    if record.logger == NODE_LOGGER and not record.origin.text and (line := node_line_of(record)) and not line.is_end:
        return any(not own.is_end and own.time != line.time for own in process.node_lines)
    if record.time <= process.last or record.origin.text:
        return False
    if is_start:
        return True
    if process.state.start:
        return False
    # A new process counts from the beginning. Further on, only a long way back tells, as records may be out of order.
    slack = 100 if record.seq > 2 else 0
    return record.seq < process.seq - slack
