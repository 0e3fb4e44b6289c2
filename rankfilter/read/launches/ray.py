"""Makes one launch of each Ray job: its driver, its roles that each count their ranks from 0, and its other actors."""

import bisect

from rankfilter.read.launches.process import Launch, Process


def launches_of(processes: list[Process]) -> tuple[list[Launch], list[Process]]:
    """The launches of those processes that are of a Ray job, and the rest of them."""
    if not any(process.ray_job for process in processes):
        return [], processes
    jobs: dict[str, list[list[Process]]] = {}
    rest = []
    for life in _lives(processes):
        if job := next((process.ray_job for process in reversed(life) if process.ray_job), None):
            jobs.setdefault(job, []).append(life)
        else:
            rest += life
    launches = sorted((_launch_of(job, lives) for job, lives in jobs.items()), key=lambda launch: launch.start)
    return launches, [process for process in rest if not _joins_its_rank(process, launches)]


def _lives(processes: list[Process]) -> list[list[Process]]:
    """A process has other stamps once it knows its job, its rank and its role. This puts those together again."""
    lives: dict[object, list[list[Process]]] = {}
    for process in sorted(processes, key=lambda process: (process.first, process.last)):
        own = lives.setdefault((process.origin.node, process.origin.pid), [])
        jobs = {other.ray_job for other in (*(own[-1] if own else ()), process)} - {None}
        if not own or len(jobs) > 1 or any(other.state.end for other in own[-1]):
            own.append([])
        own[-1].append(process)
    return [life for own in lives.values() for life in own]


def _launch_of(job: str, lives: list[list[Process]]) -> Launch:
    launch = Launch(start=min(life[0].first for life in lives), ray_job=job)
    roles: dict[str | None, Launch] = {}
    for life in sorted(lives, key=lambda life: life[0].first, reverse=True):  # An actor's latest start is its own.
        life = sorted(life, key=lambda process: (process.origin.rank is not None, process.last), reverse=True)
        origin = life[0].origin
        if origin.rank is None or any(process.is_ray_driver for process in life):
            launch.lives.append(life)
        else:
            role = roles.setdefault(origin.role, Launch(start=launch.start, ray_job=job))
            role.ranks.setdefault(origin.rank, []).extend(life)
    launch.roles = [roles[name] for name in sorted(roles, key=str)]
    return launch


def _joins_its_rank(process: Process, launches: list[Launch]) -> bool:
    """A rank's children don't know of Ray."""
    place = bisect.bisect(launches, process.first, key=lambda launch: launch.start)
    for role in launches[place - 1].roles if place and not process.state.start else ():
        rank = role.ranks.get(process.origin.rank) if process.origin.rank is not None else None
        if (
            rank
            and rank[0].origin.node == process.origin.node
            and process.origin.role in (rank[0].origin.role, "default")
        ):
            rank.append(process)
            return True
    return False
