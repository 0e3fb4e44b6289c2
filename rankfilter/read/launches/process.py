"""A process that left lines in the logs, and a launch of such processes."""

import functools
import re
from dataclasses import dataclass, field

from rankfilter.read.input.files import Source
from rankfilter.read.record import Origin, Record, seconds
from rankfilter.read.why.evidence import Report
from rankfilter.read.why.from_records import RecordCollector
from rankfilter.read.why.state import RankState
from rankfilter.schema import OWN_LOGGER, RAY_RUN_PREFIX, STDIO_LOGGERS

_RAY_RUN = re.compile(rf"{RAY_RUN_PREFIX}.*-[0-9a-f]{{8}}")  # A console has no notes, so there the run id must tell.


class Process:
    """One process, or one writer of plain text."""

    def __init__(self, origin: Origin, source: Source, first: str) -> None:
        self.origin, self.source = origin, source
        self.first, self.last = first, ""  # The times of its records.
        self.seq = -1
        self.is_relay = False  # It keeps a rank's output under `run --stdio`, and so speaks for that rank.
        self.ray_job = origin.run_id if _RAY_RUN.fullmatch(origin.run_id or "") else None
        self.is_ray_driver = False
        self.next_start: Record | None = None  # The start note of the process after it in the same rank file.
        self.state = RankState(origin)
        self._collector = RecordCollector()

    def take(self, record: Record) -> None:
        self.first = min(self.first or record.time, record.time) if record.time else self.first
        self.is_relay |= record.logger in STDIO_LOGGERS
        if record.logger == OWN_LOGGER and isinstance(job := record.field("ray_job"), str):
            self.ray_job, self.is_ray_driver = job, self.is_ray_driver or record.field("ray_driver") is True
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
    # A Ray job has its ranks in `roles`, since each role counts from 0.
    ray_job: str | None = None
    roles: "list[Launch]" = field(default_factory=list)
    lives: list[list[Process]] = field(default_factory=list)  # Its driver and other processes, each under all stamps.

    @property
    def groups(self) -> "list[Launch]":
        """The parts within which a rank's number is unique."""
        return self.roles or [self]

    def add(self, process: Process) -> None:
        rank = process.origin.rank
        group = next((own for own in self.roles if own.role == process.origin.role), self.groups[0])
        (self.others if rank is None else group.ranks.setdefault(rank, [])).append(process)

    @property
    def role(self) -> str | None:
        return next((processes[0].origin.role for processes in self.ranks.values()), None)

    def owners(self) -> list[Process]:
        """Each rank's own process."""
        return [processes[0] for group in self.groups for processes in group.ranks.values()]

    def processes(self) -> list[Process]:
        ranks = (processes for group in self.groups for processes in group.ranks.values())
        return [*(process for processes in (*ranks, *self.lives) for process in processes), *self.others]

    @functools.cached_property
    def skew(self) -> float:
        """The most by which its ranks' clocks can differ, to judge by their first records."""
        firsts = [seconds(owner.first) for owner in self.owners() if owner.first]
        return max(firsts, default=0) - min(firsts, default=0)

    @functools.cached_property
    def world_size(self) -> int | None:
        if self.roles:
            return sum(role.world_size or len(role.ranks) for role in self.roles)
        return max((size for p in self.processes() if (size := p.origin.world_size)), default=None)

    @functools.cached_property
    def has_rank_files(self) -> bool:
        ranks = (processes for group in self.groups for processes in group.ranks.values())
        return any(process.state.start for processes in ranks for process in processes)
