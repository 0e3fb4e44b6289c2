"""Brings all the evidence of one launch together, and hands each report to the rank that it is about."""

from collections.abc import Iterator
from dataclasses import replace

from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.families import DAY, SLACK
from rankfilter.read.launches.launches import Launches
from rankfilter.read.launches.process import Launch, Process
from rankfilter.read.record import Origin, seconds
from rankfilter.read.why.evidence import Report, Worker
from rankfilter.read.why.from_dumps import Dump, dump_in
from rankfilter.read.why.from_machine import answer_of, liveness_of, stack_of
from rankfilter.read.why.job import Job
from rankfilter.read.why.sign import Meaning
from rankfilter.read.why.state import RankState
from rankfilter.read.why.timeline import Timeline

_LARGEST_JOB = 1 << 20


def jobs_of(launches: Launches, sources: list[Source], note: Note, latest: int | None = None) -> Iterator[Job]:
    """One for each launch, oldest first; or for the `latest` few."""
    everything = launches.all or [Launch(number=1)]
    dumps: dict[Launch, list[Dump]] = {}
    found = {source: dump for source in sources if source.is_dump and (dump := dump_in(source, note))}
    newest = max((seconds(dump.time) for dump in found.values()), default=0.0)
    for source, dump in found.items():
        launch = launches.at(dump.time) if launches.all else everything[0]
        # Launches overwrite each other's dumps, but not that of a rank which wrote none. Text has no time zone.
        earliest = max(seconds(launch.start) - (SLACK if launch.has_rank_files else DAY), newest - DAY)
        if dump.time and seconds(dump.time) < earliest:
            note(f"{source.name}: passed over this flight recorder dump, as it is older than the others or the launch")
        else:
            dumps.setdefault(launch, []).append(dump)
    for launch in everything[-latest:] if latest else everything:
        yield job_of(launch, dumps.get(launch, []))


def job_of(launch: Launch, dumps: list[Dump]) -> Job:
    if not launch.ray_job:
        return _job_of_a_group(launch, dumps)
    # A console's lines name ranks without their roles, so they are taken to be of the first role.
    first, *rest = launch.groups
    job = _job_of_a_group(replace(first, others=launch.others), dumps if not rest else [])
    roles = [job, *(_job_of_a_group(group, []) for group in rest)] if launch.roles else []
    lives = {life[0]: _state_of(life) for life in launch.lives}
    drivers = [lives[life[0]] for life in launch.lives if any(process.is_ray_driver for process in life)]
    return job.joined(launch, roles, list(lives.values()), next(iter(drivers), None))


def _job_of_a_group(launch: Launch, dumps: list[Dump]) -> Job:
    ranks = {rank: _state_of(processes) for rank, processes in launch.ranks.items()}
    others = [_state_of([process]) for process in launch.others]
    processes = launch.processes()
    all_reports = [report for process in processes for report in process.reports]
    timeline = Timeline([*ranks.values(), *others], all_reports)
    directory = _Directory(ranks, all_reports, launch.world_size)

    def state_of(rank: int) -> RankState:
        return ranks.get(rank) or ranks.setdefault(rank, RankState(Origin(rank)))

    for state in ranks.values():
        state.positions = {g: own for g, own in state.positions.items() if timeline.is_current(own.proof)}
    for dump in dumps:
        state_of(dump.rank).positions |= {position.group: position for position in dump.positions}
    reports = []
    for report in timeline.reports:
        # "Fatal Python error" and the like name nobody, as a rank writes them itself.
        is_writers_own = report.sign.meaning is Meaning.EXIT and report.worker == Worker()
        rank = report.record.origin.rank if is_writers_own else directory.rank_of(report.worker)
        reports.append(replace(report, worker=report.worker._replace(rank=rank)))
        if rank is not None:
            state_of(rank).hear(report)
    for process in processes:
        for evidence in process.state.of_others.values():
            if isinstance(evidence, Report) or not (evidence.worker and timeline.is_current(evidence.proof)):
                continue
            if (rank := directory.rank_of(evidence.worker)) is None:
                others.append(RankState(process.origin))
            (others[-1] if rank is None else state_of(rank)).take(replace(evidence, worker=None))

    printed = [report.size for report in reports if report.size] + [dump.size for dump in dumps if dump.size]
    size = launch.world_size or max((size for size in printed if size > max(ranks, default=-1)), default=None)
    if (
        launch.has_rank_files and not launch.ray_job and size and size <= _LARGEST_JOB
    ):  # Then a rank without a file is news.
        ranks |= {rank: RankState(Origin(rank)) for rank in range(size) if rank not in ranks}
    workers = len({report.worker.pid for report in reports} - {None})
    highest = max([*ranks, *(directory.rank_of(report.worker) or -1 for report in all_reports)], default=-1)
    least_size = max(size or 0, highest + 1, workers)
    return Job(launch, [ranks[rank] for rank in sorted(ranks)], others, timeline, reports, size, least_size)


def _state_of(processes: list[Process]) -> RankState:
    """A rank's own process is the first. Its children don't count: their errors reach it as exceptions."""
    owner = processes[0]
    state = RankState(owner.origin)
    for process in processes:
        if process.origin.pid in (owner.origin.pid, None) or process.is_relay:
            state.absorb(process.state)
    if start := state.start:
        state.is_ray_worker = any(p.ray_job for p in processes) and not any(p.is_ray_driver for p in processes)
        liveness = None if state.end else liveness_of(start, owner.last)
        for evidence in (stack_of(start, owner.next_start), answer_of(start), liveness):
            if evidence is not None:
                state.take(evidence)
    return state


class _Directory:
    """Finds the rank of a worker that a line names by its pid, its local rank or its task."""

    def __init__(self, ranks: dict[int, RankState], reports: list[Report], world_size: int | None) -> None:
        known: list[Origin | Worker] = [*(state.origin for state in ranks.values()), *(r.worker for r in reports)]
        self._by_pid: dict[int, int | None] = {}
        for pid, rank in {(own.pid, own.rank) for own in known}:
            if pid is not None and rank is not None:  # In containers, ranks on different nodes share a pid.
                self._by_pid[pid] = None if pid in self._by_pid else rank

        tasks = {report.worker.task for report in reports if report.worker.task is not None}
        agents = {r.record.origin.node for r in reports if r.worker.local_rank is not None and r.record.origin.text}
        banners = [r for r in reports if r.sign.meaning is Meaning.START and r.record.origin.text]
        has_later_node = any(own.rank is not None and own.local_rank not in (None, own.rank) for own in known)
        self._is_one_node = not has_later_node and max(len(tasks), len(agents), len(banners)) < 2
        self._lowest_speaker = min(ranks, default=0)

        has_agents = any(report.sign.has_agent for report in reports)
        # A single task 0 may be a script that starts all ranks.
        # And a rank that was killed can't have had a secondary error.
        may_be_a_script = tasks == {0} and world_size != 1 and not any(rank > 0 for rank in ranks)
        killed = {r.worker.task for r in reports if r.sign.meaning is Meaning.OUT_OF_MEMORY}
        victims = {rank for rank, state in ranks.items() if any(e.first.is_secondary for e in state.errors.values())}
        self._tasks_are_ranks = not (has_agents or may_be_a_script or killed & victims)

    def rank_of(self, worker: Worker) -> int | None:
        if worker.task is not None:
            return worker.task if self._tasks_are_ranks else None
        if worker.rank is not None:
            return worker.rank
        if worker.pid is not None and (rank := self._by_pid.get(worker.pid)) is not None:
            return rank
        # If only higher ranks speak, this may be the log of a later node.
        is_first_node = worker.local_rank is not None and self._lowest_speaker <= worker.local_rank + 1
        return worker.local_rank if self._is_one_node and is_first_node else None
