"""Makes one launch of each Ray job: its driver, its roles that each count their ranks from 0, and its other actors."""

import bisect

from rankfilter.read.launches.launch import Launch, Life
from rankfilter.read.launches.process import Process


def launches_of(processes: list[Process]) -> tuple[list[Launch], list[Process]]:
    """The launches of those processes that are of a Ray job, and the rest of them."""
    if not any(process.ray_job for process in processes):
        return [], processes
    jobs: dict[str, list[list[Process]]] = {}
    rest = []
    for actor in _actors(processes):
        if job := next((process.ray_job for process in reversed(actor) if process.ray_job), None):
            jobs.setdefault(job, []).append(actor)
        else:
            rest += actor
    launches = sorted((_launch_of(job, actors) for job, actors in jobs.items()), key=lambda launch: launch.start)
    rest = [process for process in rest if not _joins_its_rank(process, launches)]
    for launch in launches:
        for group in (*launch.roles, launch):
            group.lives = list(map(Life.of, group.processes()))
    return launches, rest


def _actors(processes: list[Process]) -> list[list[Process]]:
    """An actor's stamps change as it learns its job, rank and role, so it looks like several processes. Group those."""
    by_pid: dict[object, list[list[Process]]] = {}
    for process in sorted(processes, key=lambda process: (process.first, process.last)):
        actors = by_pid.setdefault((process.origin.node, process.origin.pid), [])
        if actors and _goes_on_as(actors[-1], process):
            actors[-1].append(process)
        else:
            actors.append([process])
    return [actor for actors in by_pid.values() for actor in actors]


def _goes_on_as(actor: list[Process], process: Process) -> bool:
    jobs = {other.ray_job for other in (*actor, process)} - {None}
    return len(jobs) <= 1 and not any(other.state.end for other in actor)


def _launch_of(job: str, actors: list[list[Process]]) -> Launch:
    launch = Launch(start=min(actor[0].first for actor in actors), ray_job=job)
    roles: dict[str | None, Launch] = {}
    for actor in sorted(actors, key=lambda actor: actor[0].first, reverse=True):  # A rank's latest start comes first.
        actor = sorted(actor, key=lambda process: (process.origin.rank is not None, process.last), reverse=True)
        origin = actor[0].origin
        if origin.rank is None or any(process.is_ray_driver for process in actor):
            launch.actors.append(actor)
        else:
            role = roles.setdefault(origin.role, Launch(start=launch.start, ray_job=job))
            role.ranks.setdefault(origin.rank, []).extend(actor)
    launch.roles = [roles[name] for name in sorted(roles, key=str)]
    return launch


def _joins_its_rank(process: Process, launches: list[Launch]) -> bool:
    """Add the process to the rank whose child it is, if there is one. A rank's children don't know of Ray."""
    child = process.origin
    place = bisect.bisect(launches, process.first, key=lambda launch: launch.start)
    if not place or process.state.start or child.rank is None:
        return False
    for role in launches[place - 1].roles:
        rank = role.ranks.get(child.rank)
        if rank and child.node == rank[0].origin.node and child.role in (rank[0].origin.role, "default"):
            rank.append(process)
            return True
    return False
