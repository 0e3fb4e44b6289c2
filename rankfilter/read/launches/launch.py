"""A launch, the lives of its ranks, and the marks by which their start notes tell it from other launches."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from rankfilter.read.input.files import Source
from rankfilter.read.launches.process import Process
from rankfilter.read.record import Origin, Record, seconds


class JobMarks(NamedTuple):
    """These are equal on all ranks of a launch. A console, or a file of release 0.2, has only the first two."""

    run_id: str | None
    world_size: int | None
    port: str | None  # Of the rendezvous.
    slurm_step: str | None
    slurm_restart: int | None
    mpi_job: str | None


class Marks(NamedTuple):
    """Besides the job's, those that are equal only on the ranks which one launcher has started."""

    job: JobMarks
    host: str | None  # Of the rendezvous, which each node may spell in its own way.
    slurm_job: str | None
    node: str | None
    node_rank: int | None
    agent: str | None
    attempt: int | None
    parent_pid: int | None
    started_by: str | None  # The `rankfilter run` above it.


def marks_of(origin: Origin, start: Record | None) -> Marks:
    given = start.field("launch") if start else None
    said: dict[str, Any] = given if isinstance(given, dict) else {}
    usable: dict[str, Any] = {name: value for name, value in said.items() if type(value) in (str, int)}
    host, _, port = str(usable.get("rendezvous", "")).rpartition(":")
    # Under srun each rank has a `run` of its own, which would make the marks of all of them differ.
    is_its_own = origin.rank is not None and usable.get("started_by") == f"{origin.node}-{origin.pid}"
    job = JobMarks(
        run_id=origin.run_id,
        world_size=origin.world_size,
        port=port or None,
        slurm_step=usable.get("slurm_step"),
        slurm_restart=usable.get("slurm_restart"),
        mpi_job=usable.get("mpi_job"),
    )
    marks = Marks(
        job=_shared(job),
        host=host or None,
        slurm_job=usable.get("slurm_job"),
        node=origin.node,
        node_rank=usable.get("node_rank"),
        agent=usable.get("agent"),
        attempt=usable.get("attempt"),
        parent_pid=usable.get("parent_pid"),
        started_by=None if is_its_own else usable.get("started_by"),
    )
    return cast(Marks, _shared(marks))


@functools.lru_cache(maxsize=1 << 14)
def _shared(value: Any) -> Any:
    """One object for equal values. A folder may hold a hundred thousand starts."""
    return value


@dataclass(slots=True, eq=False)
class Life:
    """One process of a rank. It is small, and unless it has been read, only says where its records stand."""

    marks: Marks
    role: str | None
    rank: int | None
    pid: int | None
    first: float  # The times of its first and last record, in seconds since 1970.
    last: float
    source: Source
    process: Process | None = None
    begin: int = 0  # Offsets in its file: of its start note, and of the end of the next one.
    end: int = 0
    line: int = 0
    launch: "Launch | None" = None

    @classmethod
    def of(cls, process: Process) -> "Life":
        origin, times = process.origin, (seconds(process.first), seconds(process.last))
        marks = marks_of(origin, process.state.start)
        return cls(marks, origin.role, origin.rank, origin.pid, *times, process.source, process)

    @classmethod
    def after(cls, start: Record, source: Source, offset: int) -> "Life":
        origin, time = start.origin, seconds(start.time)
        role, marks = _shared(origin.role), marks_of(origin, start)
        return cls(marks, role, origin.rank, origin.pid, time, time, source, None, offset, source.size, start.line)

    @property
    def has_start(self) -> bool:
        return self.process is None or self.process.state.start is not None

    @property
    def shows_its_start(self) -> bool:
        """On a console, a rank that doesn't speak for its node may first speak at the end."""
        return self.has_start or bool(self.process and any(not line.is_end for line in self.process.node_lines))

    @property
    def part(self) -> Source:
        return self.source.part(self.begin, self.end, self.line)


@dataclass(eq=False)
class Launch:
    """One start of a job. If it has `lives`, only what `Launches.read` returns has their processes in `ranks`."""

    start: str = ""
    number: int = 0
    lives: list[Life] = field(default_factory=list)  # Plain text has none.
    ranks: dict[int, list[Process]] = field(default_factory=dict)  # Each rank's own process first.
    others: list[Process] = field(default_factory=list)  # Of no known rank.
    consoles: list[Process] = field(default_factory=list)  # The ranks' plain text, beside their JSON.
    # A Ray job has its ranks in `roles`, since each role counts from 0.
    ray_job: str | None = None
    roles: "list[Launch]" = field(default_factory=list)
    actors: list[list[Process]] = field(default_factory=list)  # Its driver and other processes, each under all stamps.

    @property
    def groups(self) -> "list[Launch]":
        """The parts within which a rank's number is unique."""
        return self.roles or [self]

    def add(self, process: Process) -> None:
        rank = process.origin.rank
        if rank is None:
            self.others.append(process)
        else:
            group = next((group for group in self.roles if group.role == process.origin.role), self.groups[0])
            group.ranks.setdefault(rank, []).append(process)

    @property
    def role(self) -> str | None:
        return next((processes[0].origin.role for processes in self.ranks.values()), None)

    def processes(self) -> list[Process]:
        ranks = (processes for group in self.groups for processes in group.ranks.values())
        return [*(process for processes in (*ranks, *self.actors) for process in processes), *self.others]

    def all_roles(self) -> set[str]:
        roles = {life.role for life in self.lives}
        roles |= {process.origin.role for process in self.processes() + self.consoles}
        return {role or "default" for role in roles}

    @property
    def run_id(self) -> str | None:
        if self.lives:
            return self.lives[0].marks.job.run_id
        return self.others[0].origin.run_id if self.others else None

    @functools.cached_property
    def last(self) -> float:
        """The time of its ranks' last record."""
        times = [life.last for life in self.lives] or [seconds(process.last) for process in self.processes()]
        return max(times, default=0.0)

    @functools.cached_property
    def skew(self) -> float:
        """The most by which its ranks' clocks can differ, to judge by their first records."""
        firsts = {(life.role, life.rank): life.first for life in reversed(self.lives) if life.rank is not None}
        times = list(firsts.values()) or [seconds(own[0].first) for own in self.ranks.values() if own[0].first]
        return max(times, default=0) - min(times, default=0)

    @property
    def world_size(self) -> int | None:
        if self.roles:
            return sum(role.world_size or len(role.ranks) for role in self.roles)
        sizes = [life.marks.job.world_size for life in self.lives]
        sizes += [process.origin.world_size for process in self.processes()]
        return max(filter(None, sizes), default=None)

    @property
    def least_size(self) -> int:
        """The number of its ranks, as far as their lines tell."""
        return self.world_size or max([*self.ranks, *(life.rank or 0 for life in self.lives)], default=0) + 1

    @property
    def has_rank_files(self) -> bool:
        return any(life.has_start and life.rank is not None for life in self.lives)
