"""A process that left lines in the logs, and a launch of such processes."""

import functools
from dataclasses import dataclass, field

from rankfilter.read.input.files import Source
from rankfilter.read.record import Origin, Record, seconds
from rankfilter.read.why.evidence import Report
from rankfilter.read.why.from_records import RecordCollector
from rankfilter.read.why.state import RankState
from rankfilter.schema import STDIO_LOGGERS


class Process:
    """One process, or one writer of plain text."""

    def __init__(self, origin: Origin, source: Source, first: str) -> None:
        self.origin, self.source = origin, source
        self.first, self.last = first, ""  # The times of its records.
        self.seq = -1
        self.is_relay = False  # It keeps a rank's output under `run --stdio`, and so speaks for that rank.
        self.next_start: Record | None = None  # The start note of the process after it in the same rank file.
        self.state = RankState(origin)
        self._collector = RecordCollector()

    def take(self, record: Record) -> None:
        self.first = min(self.first or record.time, record.time) if record.time else self.first
        self.is_relay |= record.logger in STDIO_LOGGERS
        if record.time >= self.last:
            self.last, self.seq = record.time, record.seq
        for evidence in self._collector.collect(record):
            self.state.take(evidence)

    @property
    def reports(self) -> list[Report]:
        """What it says of other processes, as a launcher does."""
        return [evidence for evidence in self.state.of_others.values() if isinstance(evidence, Report)]


@dataclass(eq=False)
class Launch:
    """One start of a job."""

    ranks: dict[int, list[Process]] = field(default_factory=dict)  # Each rank's own process first.
    others: list[Process] = field(default_factory=list)  # Of no known rank.
    start: str = ""
    number: int = 0

    def add(self, process: Process) -> None:
        rank = process.origin.rank
        (self.others if rank is None else self.ranks.setdefault(rank, [])).append(process)

    def processes(self) -> list[Process]:
        return [*(process for processes in self.ranks.values() for process in processes), *self.others]

    @functools.cached_property
    def skew(self) -> float:
        """The most by which its ranks' clocks can differ, to judge by their first records."""
        firsts = [seconds(found[0].first) for found in self.ranks.values() if found[0].first]
        return max(firsts, default=0) - min(firsts, default=0)

    @functools.cached_property
    def world_size(self) -> int | None:
        return max((size for p in self.processes() if (size := p.origin.world_size)), default=None)

    @functools.cached_property
    def has_rank_files(self) -> bool:
        return any(process.state.start for processes in self.ranks.values() for process in processes)
