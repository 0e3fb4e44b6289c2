"""Brings all the evidence of one launch together, and hands each report to the rank that it is about."""

from dataclasses import replace

from rankfilter.read.evidence.from_beats import beat_of
from rankfilter.read.evidence.from_dumps import Dump, dump_in
from rankfilter.read.evidence.from_machine import liveness_of, stack_of
from rankfilter.read.evidence.kinds import Liveness, NodeLine, Report, Worker
from rankfilter.read.evidence.state import RankState
from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.families import DAY, SLACK
from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.placing import launch_at
from rankfilter.read.launches.process import Process
from rankfilter.read.record import Origin, Record, seconds
from rankfilter.read.why.directory import Directory
from rankfilter.read.why.job import Job
from rankfilter.read.why.nodes import LARGEST_JOB, nodes_of, tell_the_ranks
from rankfilter.read.why.timeline import Timeline
from rankfilter.schema import STDIO_LOGGERS
from rankfilter.signs.sign import Meaning


def dumps_by_launch(launches: list[Launch], sources: list[Source], note: Note) -> dict[int, list[Dump]]:
    """By the launch's number."""
    dumps: dict[int, list[Dump]] = {}
    found = {source: dump for source in sources if source.is_dump and (dump := dump_in(source, note))}
    if not found:
        return {}
    newest = max(seconds(dump.time) for dump in found.values())
    owners = _owners_of_dumps(launches)
    for source, dump in found.items():
        theirs = owners.get(dump.rank, {})
        name = next((name for name in theirs if name and name in source.name), None)
        launch = launch_at(dump.time, theirs.get(name) or launches)
        # Launches overwrite each other's dumps, but not that of a rank which wrote none. Text has no time zone.
        earliest = max(seconds(launch.start) - (SLACK if launch.has_rank_files else DAY), newest - DAY)
        if dump.time and seconds(dump.time) < earliest:
            note(f"{source.name}: passed over this flight recorder dump, as it is older than the others or the launch")
        else:
            dumps.setdefault(launch.number, []).append(dump)
    return dumps


def _owners_of_dumps(launches: list[Launch]) -> dict[int | None, dict[str | None, list[Launch]]]:
    """The launches that may have written a dump: by its rank, and by the node and pid in its name, or None.

    A rank whose file another job held has its node and pid in the name of its own file, and in that of its dump too.
    """
    owners: dict[int | None, dict[str | None, list[Launch]]] = {}
    for launch in launches:
        for life in launch.lives:
            mark = f"{life.marks.node}-{life.pid}."
            by_name = owners.setdefault(life.rank, {})
            by_name.setdefault(mark if mark in f"{life.source.name}." else None, []).append(launch)
    return owners


def job_of(launch: Launch, dumps: list[Dump]) -> Job:
    if not launch.ray_job:
        return _job_of_a_group(launch, dumps)
    # A console's lines name ranks without their roles, so they are taken to be of the first role.
    first, *rest = launch.groups
    job = _job_of_a_group(replace(first, others=launch.others), dumps if not rest else [])
    roles = [job, *(_job_of_a_group(group, []) for group in rest)] if launch.roles else []
    lives = {life[0]: _state_of(life) for life in launch.actors}
    drivers = [lives[life[0]] for life in launch.actors if any(process.is_ray_driver for process in life)]
    return job.joined(launch, roles, list(lives.values()), next(iter(drivers), None))


def _job_of_a_group(launch: Launch, dumps: list[Dump]) -> Job:
    ranks = {rank: _state_of(processes) for rank, processes in launch.ranks.items()}
    others = [_state_of([process]) for process in launch.others]
    processes = launch.processes()
    all_reports = [report for process in processes for report in process.reports]
    timeline = Timeline([*ranks.values(), *others], all_reports, _undivided_files(processes), launch.start)
    node_lines = [] if launch.has_rank_files or launch.ray_job else [own for p in processes for own in p.node_lines]
    stated_size = launch.world_size or max((line.size for line in node_lines), default=None)
    nodes = nodes_of(node_lines, ranks, all_reports, stated_size or 0)
    directory = Directory(ranks, all_reports, stated_size, nodes)
    tell_the_ranks(nodes, ranks)

    _add_positions(ranks, dumps, timeline)
    reports = [_handed_to_its_rank(report, ranks, directory) for report in timeline.reports]
    for process in processes:
        others += _hand_over_errors(process, ranks, directory, timeline)
    size = stated_size or _printed_size(ranks, reports, dumps)
    expects_files = launch.has_rank_files and not launch.ray_job
    if expects_files and size and size <= LARGEST_JOB:  # Then a rank without a file is news.
        ranks |= {rank: RankState(Origin(rank)) for rank in range(size) if rank not in ranks}
    workers = len({report.worker.pid for report in reports} - {None})
    named = (directory.rank_of(report.worker, report.record.origin.pod) for report in all_reports)
    highest = max([*ranks, *filter(None, named)], default=-1)
    least_size = max(size or 0, highest + 1, workers)
    return Job(launch, [ranks[rank] for rank in sorted(ranks)], others, timeline, reports, size, least_size, nodes)


def _state_in(ranks: dict[int, RankState], rank: int) -> RankState:
    """It is added if the rank has written nothing itself."""
    return ranks.get(rank) or ranks.setdefault(rank, RankState(Origin(rank)))


def _add_positions(ranks: dict[int, RankState], dumps: list[Dump], timeline: Timeline) -> None:
    for state in ranks.values():
        positions = state.positions.items()
        state.positions = {group: own for group, own in positions if timeline.is_current(own.proof, state.origin)}
    for dump in dumps:
        _state_in(ranks, dump.rank).positions |= {position.group: position for position in dump.positions}


def _handed_to_its_rank(report: Report, ranks: dict[int, RankState], directory: Directory) -> Report:
    """Returns the report with that rank filled in."""
    # "Fatal Python error" and the like name nobody, as a rank writes them itself.
    is_writers_own = report.sign.meaning is Meaning.EXIT and report.worker == Worker()
    writer = report.record.origin
    rank = writer.rank if is_writers_own else directory.rank_of(report.worker, writer.pod)
    if rank is not None:
        _state_in(ranks, rank).hear(report)
    return replace(report, worker=report.worker._replace(rank=rank))


def _hand_over_errors(
    process: Process, ranks: dict[int, RankState], directory: Directory, timeline: Timeline
) -> list[RankState]:
    """Give the workers the errors and positions that it quotes of them. Returns a state for each of unknown rank."""
    unranked = []
    for evidence in process.state.of_others.values():
        if isinstance(evidence, Report | NodeLine):
            continue
        if not (evidence.worker and timeline.is_current(evidence.proof, process.origin)):
            continue
        if (rank := directory.rank_of(evidence.worker, process.origin.pod)) is None:
            state = RankState(process.origin)
            unranked.append(state)
        else:
            state = _state_in(ranks, rank)
        state.take(replace(evidence, worker=None))
    return unranked


def _printed_size(ranks: dict[int, RankState], reports: list[Report], dumps: list[Dump]) -> int | None:
    """One that leaves no room for a rank which has spoken is only that of a node."""
    sizes = filter(None, [*(report.size for report in reports), *(dump.size for dump in dumps)])
    return max((size for size in sizes if size > max(ranks, default=-1)), default=None)


def _undivided_files(processes: list[Process]) -> set[str]:
    """Those that hold earlier launches too, since only the other of stdout and stderr shows where this one begins."""
    names = {process.source.name: process.origin.text for process in processes if process.origin.text}
    last = {name.family: name for name in sorted(names.values())}
    return {file for file, name in names.items() if name != last[name.family]}


def _state_of(processes: list[Process]) -> RankState:
    """A rank's own process is the first. Of its children only the prints count: their errors reach it as exceptions.

    The relay of `run --stdio` is such a child. Where the rank prints its steps itself, no child's steps count.
    """
    owner = processes[0]
    state = RankState(owner.origin)
    prints_its_steps = any(line.logger in STDIO_LOGGERS for line in owner.state.progress)
    for process in processes:
        if process.origin.pid in (owner.origin.pid, None):
            state.absorb(process.state)
        elif printed := process.printed:
            state.absorb(replace(printed, worked=[]) if prints_its_steps else printed)
    if start := state.start:
        state.is_ray_worker = any(p.ray_job for p in processes) and not any(p.is_ray_driver for p in processes)
        liveness = None if state.end else liveness_of(start, owner.last) or _was_replaced(owner, start)
        stack = stack_of(start, owner.next_start)
        if stack and not (stack.crash or state.predates_the_monitor):
            stack = None  # Without a crash, it tells something only if the rank would have written at SIGTERM.
        for evidence in (stack, beat_of(start), liveness):
            if evidence is not None:
                state.take(evidence)
    return state


def _was_replaced(owner: Process, start: Record) -> Liveness | None:
    """A rerun that has its file shows that it is dead. Up to release 0.2, another job could share the file."""
    later = owner.next_start
    is_a_rerun = later and (start.field("launch") or later.origin.run_id == start.origin.run_id)
    return Liveness(is_alive=False) if later and is_a_rerun and owner.last < later.time else None
