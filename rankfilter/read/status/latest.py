"""Reads only the ends of the files, so that the time it takes doesn't grow with the job's age."""

import statistics
import time
from typing import NamedTuple

from rankfilter.read.evidence.from_beats import is_stale
from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.launches import Launches
from rankfilter.read.parse.seek import first_time_in, last_part
from rankfilter.read.record import seconds
from rankfilter.read.status.standing import state_of
from rankfilter.read.why.gather import job_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.rules import RECENT_SECONDS

_ALL_FILES_BYTES = 16 << 20
_LEAST_BYTES = 8192  # Of each file.
_LARGEST_FILES_BYTES = 1 << 20  # Often only that rank prints steps, and an evaluation's bar may have followed them.
_SAMPLED_FILES = 31
_LOOKED_BACK = 5  # Launches. An earlier one can be running only if it is the last in one of its files.


class Latest(NamedTuple):
    jobs: list[Job]  # Oldest first.
    since: str  # The time from which most files have been read; empty if from their start.


def latest_in(sources: list[Source], note: Note, which: int | str | None = None) -> Latest:
    """The launches that `which` chooses. By default the last one, and all others that are running or belong with it."""
    parts = _ends_of(sources) if which in (None, "last") else sources
    since = _usual_beginning(parts, sources)
    launches = Launches(parts, note)
    if which is not None:
        return Latest([job_of(launches.read(launch), []) for launch in launches.chosen(which)], since)
    last_in_file = {life.source.name: launch for launch in launches.all for life in launch.lives}
    candidates = {*launches.all[-_LOOKED_BACK:], *last_in_file.values()}
    jobs: list[Job] = []
    for launch in reversed(launches.all):
        if launch not in candidates:
            continue
        job = job_of(launches.read(launch), [])
        keeps_its_files = all(last_in_file[life.source.name] is launch for life in launch.lives)
        if not jobs or _is_beside(job, jobs) or _is_running(job, jobs[-1].launch, keeps_its_files=keeps_its_files):
            jobs.insert(0, job)
    return Latest(jobs, since)


def _ends_of(sources: list[Source]) -> list[Source]:
    size = max(_LEAST_BYTES, _ALL_FILES_BYTES // max(len(sources), 1))
    largest = max(sources, key=lambda source: source.size, default=None)
    return [last_part(source, max(size, _LARGEST_FILES_BYTES) if source is largest else size) for source in sources]


def _usual_beginning(parts: list[Source], sources: list[Source]) -> str:
    """The time at which most of these parts begin, judged from a sample. It is empty for a file that is whole."""
    every = max(1, len(parts) // _SAMPLED_FILES)
    pairs = list(zip(parts, sources, strict=True))[::every]
    return statistics.median_high(first_time_in(part) if part is not whole else "" for part, whole in pairs)


def _is_running(job: Job, last: Launch, *, keeps_its_files: bool) -> bool:
    """A launch that was killed on other machines leaves no end either, so it takes some sign of life."""
    now = time.time()

    def shows_life(rank: Rank) -> bool:
        if rank.state.is_alive is not None or not rank.state.start:
            return bool(rank.state.is_alive)
        if rank.state.beat:
            return not is_stale(rank.state.beat, now)
        spoke = seconds(rank.last_line.time) if rank.last_line else 0
        has_outlasted = spoke > seconds(last.start) + job.launch.skew + last.skew
        return has_outlasted or (keeps_its_files and now - spoke < RECENT_SECONDS)

    watched = [job.driver] if job.driver else job.ranks or job.others
    return any(state_of(rank, job) == "running" and shows_life(rank) for rank in watched)


def _is_beside(job: Job, later: list[Job]) -> bool:
    """Whether it is of other roles than those launches, and was not over when they began."""
    roles = {rank.role for other in later for rank in other.ranks}
    if not (job.ranks and roles) or later[-1].launch.ray_job or any(rank.role in roles for rank in job.ranks):
        return False
    is_unfinished = any(rank.state.start and not rank.state.end for rank in job.ranks)
    return is_unfinished or job.launch.last >= seconds(later[0].launch.start)
