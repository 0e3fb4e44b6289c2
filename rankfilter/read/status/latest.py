"""Reads only the ends of the files, so that the time it takes doesn't grow with the job's age."""

import statistics
from typing import NamedTuple

from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.launches import Launches
from rankfilter.read.launches.process import Launch
from rankfilter.read.parse.seek import first_time_in, last_part
from rankfilter.read.why.gather import job_of
from rankfilter.read.why.job import Job

_ALL_FILES_BYTES = 16 << 20
_LEAST_BYTES = 8192  # Of each file.
_SAMPLED_FILES = 31


class Latest(NamedTuple):
    jobs: list[Job]  # The last launch, after any of other roles that belong with it.
    since: str  # The time from which most files have been read; empty if from their start.


def latest_in(sources: list[Source], note: Note) -> Latest:
    size = max(_LEAST_BYTES, _ALL_FILES_BYTES // max(len(sources), 1))
    parts = [last_part(source, size, launches=1) for source in sources]
    every = max(1, len(parts) // _SAMPLED_FILES)
    pairs = list(zip(parts, sources, strict=True))[::every]
    since = statistics.median_high(first_time_in(part) if part is not whole else "" for part, whole in pairs)
    chosen: list[Launch] = []
    for launch in reversed(Launches(parts, note).all):
        if not chosen or _is_beside(launch, chosen):
            chosen.insert(0, launch)
    return Latest([job_of(launch, []) for launch in chosen], since)


def _is_beside(launch: Launch, later: list[Launch]) -> bool:
    """Whether it is of other roles than those launches, and was not over when they began."""
    if not launch.ranks or later[-1].ray_job or any(_roles(launch) & _roles(other) for other in later):
        return False
    owners = launch.owners()
    return any(owner.last >= later[0].start or (owner.state.start and not owner.state.end) for owner in owners)


def _roles(launch: Launch) -> set[str]:
    return {owner.origin.role or "default" for owner in launch.owners()}
