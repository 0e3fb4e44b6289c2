"""Groups the lives of ranks into launches: by their marks, and where those are equal, by order and time."""

import bisect
import collections
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from rankfilter.read.align import by_time
from rankfilter.read.launches.families import SLACK
from rankfilter.read.launches.launch import Launch, Life
from rankfilter.read.record import timestamp

_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0", "::1", "[::1]")
_NEAR = 50  # A life is compared with so many of those before it, and so is a launch.

_first = attrgetter("first")
Item = TypeVar("Item")


def launches_of(lives: list[Life]) -> list[Launch]:
    """All of `lives` have a rank."""
    followers: dict[Life, list[Life]] = collections.defaultdict(list)
    owners = [owner for own in grouped(lives, attrgetter("rank")) for owner in _owners(own, followers)]
    launches = []
    for job in grouped(owners, attrgetter("marks.job")):
        found = [launch for part in _parts_of(job) for launch in _matched(part)]
        for members in _joined_across_spellings(sorted(found, key=lambda own: min(map(_first, own)))):
            members.sort(key=lambda life: (life.rank, life.first))
            everyone = [life for owner in members for life in (owner, *followers.get(owner, ()))]
            first = min(map(_first, members))
            launches.append(Launch(start=timestamp(first) if first else "", lives=everyone))
    return launches


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _owners(lives: list[Life], followers: dict[Life, list[Life]]) -> list[Life]:
    """Of one rank's lives, those that are its own process. The others are children, copies, or later stamps."""
    owners: list[Life] = []
    for life in sorted(lives, key=lambda life: (life.first, not life.has_start)):
        if owner := _owner_of(life, owners[-_NEAR:][::-1]):
            followers[owner].append(life)
        else:
            owners.append(life)
    return owners


def _owner_of(life: Life, earlier: list[Life]) -> Life | None:
    """`earlier` has the latest first."""
    same = next((own for own in earlier if own.pid == life.pid and own.marks.node == life.marks.node), None)
    if life.has_start:  # A process repeats its note when its file is made anew, or its role changes.
        return same if same and same.first == life.first else None
    stamps = _stamps_of(life)
    if same and (same.has_start or _stamps_of(same) != stamps):
        return same if same.marks.job.run_id in (None, life.marks.job.run_id) else None
    alike = [own for own in earlier if _stamps_of(own) == stamps]
    owner = max(alike, key=lambda own: own.has_start and own.source.name == life.source.name, default=None)
    return owner if owner and (owner.has_start or life.first <= owner.last) else None


def _stamps_of(life: Life) -> tuple[object, ...]:
    """What each of its records says of the job, also where there is no start note."""
    return life.role, life.marks.job.run_id, life.marks.job.world_size


def _parts_of(job: list[Life]) -> Iterator[list[Life]]:
    """The lives with the same marks of a job, split where no launch can have some of each part."""
    for meeting in grouped(job, _host_of):
        is_one_launchers = len({(life.marks.node, life.marks.node_rank) for life in meeting}) == 1
        attempts = grouped(meeting, lambda life: life.marks.attempt) if is_one_launchers else [meeting]
        for attempt in attempts:
            yield from _parts_of_an_attempt(attempt)


def _parts_of_an_attempt(attempt: list[Life]) -> Iterator[list[Life]]:
    """Lives with equal marks that fill the job are one part. The rest part by folder, if each has a whole job."""
    rest = []
    for alike in grouped(attempt, attrgetter("marks")):
        if len(alike) == alike[0].marks.job.world_size and _begins_whole(alike):
            yield alike
        else:
            rest += alike
    folders = grouped(rest, lambda life: os.path.dirname(life.source.name))
    parts = folders if all(map(_begins_whole, folders)) else [rest]
    for part in parts:
        # Roles that count their ranks separately are separate jobs.
        if len({life.rank for life in part}) < len({(life.role, life.rank) for life in part}):
            yield from grouped(part, attrgetter("role"))
        else:
            yield part


def _host_of(life: Life) -> str | None:
    return life.marks.node if life.marks.host in _THIS_MACHINE else life.marks.host


def _begins_whole(lives: list[Life]) -> bool:
    """Whether every rank is among the first of them to start."""
    latest = min(map(_first, lives)) + SLACK
    return len({life.rank for life in lives if life.first < latest}) == lives[0].marks.job.world_size


def _matched(lives: list[Life]) -> list[list[Life]]:
    """Whoever started most often gives the launches, and the others' starts are matched to those.

    The ranks that one attempt of one torchrun has started stay together.
    """
    starts: dict[object, list[list[Life]]] = {}
    for crew in _crews(lives):
        marks = crew[0].marks
        starts.setdefault(("node", marks.node_rank) if marks.agent else crew[0].rank, []).append(crew)
    reference = [crew[0].first for crew in max(starts.values(), key=lambda own: (len(own), -own[0][0].first))]
    launches: list[list[Life]] = [[] for _ in reference]
    while starts:
        _, crews = starts.popitem()
        times = [crew[0].first for crew in crews]
        positions = by_time(times, reference)
        if not crews[0][0].shows_its_start and len(times) < len(reference):
            positions = [max(0, bisect.bisect(reference, time + 1) - 1) for time in times]
        for position, crew in zip(positions, crews, strict=True):
            launches[position] += crew
    return launches


def _crews(lives: list[Life]) -> list[list[Life]]:
    """A crew is the ranks that one torchrun has started together. Any other life is a crew by itself.

    When another node has failed, torchrun starts its ranks again and doesn't count that as an attempt. So a rank that
    comes a second time begins a new crew.
    """
    crews: list[list[Life]] = []
    latest: dict[Hashable, list[Life]] = {}
    for life in sorted(lives, key=_first):
        marks = life.marks
        key = (marks.node, marks.node_rank, marks.agent, marks.attempt)
        crew = latest.get(key)
        if marks.agent and crew and all(own.rank != life.rank for own in crew):
            crew.append(life)
        else:
            crews.append([life])
            latest[key] = crews[-1]
    return crews


def _joined_across_spellings(launches: list[list[Life]]) -> list[list[Life]]:
    """One node may call the rendezvous `localhost`, another by a name and a third by its address."""
    joined: list[list[Life]] = []
    for lives in launches:
        marks, rest = lives[0].marks, None
        if marks.host and len(lives) < (marks.job.world_size or 0):
            rest = next((other for other in reversed(joined[-_NEAR:]) if _are_parts_of_one(other, lives)), None)
        if rest:
            rest += lives
        else:
            joined.append(lives)
    return joined


def _are_parts_of_one(earlier: list[Life], later: list[Life]) -> bool:
    if min(map(_first, later)) > max(life.last for life in earlier) + SLACK:
        return False
    ways = (attrgetter("rank"), attrgetter("marks.node"), _host_of)
    return all(set(map(way, earlier)).isdisjoint(map(way, later)) for way in ways)
