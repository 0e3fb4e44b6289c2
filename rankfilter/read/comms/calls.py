"""Reads the profiler's batches back: the table of a launch's collectives, and each rank's part in each call."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

from rankfilter.identity.ranks import members_of
from rankfilter.read.comms.bandwidth import OpStats, Table
from rankfilter.read.comms.stragglers import Straggler, Waits
from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.launches import Launches
from rankfilter.read.parse.reader import Reader


class Timings(NamedTuple):
    ops: list[OpStats]
    stragglers: list[Straggler]
    compared: bool  # Whether any call could show a straggler.


def is_profiled(launch: Launch) -> bool:
    return any(process.state.batch for process in launch.processes())


def timings(launches: Launches, launch: Launch, note: Note) -> Timings:
    """`launch` has been read."""
    sources = launches.sources_of(launch)
    group = max(launch.groups, key=lambda own: sum(bool(process.state.batch) for process in own.processes()))
    if sum(map(is_profiled, launch.groups)) > 1:
        note(f"these are the timings of the role {group.role}; name another role's files to see its own")
    profiled = {rank for rank, processes in group.ranks.items() if any(p.state.batch for p in processes)}
    role = group.role if launch.roles else None
    table, waits = Table(), Waits(profiled)
    # All files are read side by side, so they share about 4 MB.
    block = min(1 << 18, max(2048, 4_000_000 // max(len(sources), 1)))
    readers = [_calls(source, block, launches, launch, role, note) for source in sources]
    # Side by side, by each rank's own stopwatch, so that few calls wait for the other ranks' parts.
    for _, rank, calls in heapq.merge(*readers, key=lambda batch: batch[0]):
        for start, number, latency, waited, follows, (op, size, name, ranges, members) in calls:
            if size is not None:
                table.add(op, size, ranges, len(members), latency, rank)
            if rank is not None:
                end = start + (latency or 0)
                waited_from = start if waited is None else end - waited
                waits.add(rank, op, (name, members), number, waited_from, end, follows=follows)
    stragglers = waits.stragglers()
    return Timings(table.rows(), stragglers, waits.has_compared)


def _calls(
    source: Source, block: int, launches: Launches, launch: Launch, role: str | None, note: Note
) -> Iterator[Any]:
    """For each batch: how far its rank has got, the rank, and the calls in the order of their start."""
    first_start = None
    for records in Reader(source, note).batches(block):
        for record in records:
            if (batch := record.batch) is None or launches.of(record).number != launch.number:
                continue
            if role and record.origin.role != role:
                continue
            try:
                kinds = [_kind(*kind) for kind in batch["kinds"]]
                calls = [
                    (start / 1e6, int(number), _seconds(latency), _seconds(waited), bool(follows), kinds[kind])
                    for kind, number, start, latency, waited, follows, *_ in batch["calls"]
                ]
            except (LookupError, TypeError, ValueError):
                note(f"{source.name}: passed over a damaged batch of timings")
                continue
            if calls:
                calls.sort(key=lambda call: call[0])
                if first_start is None:
                    first_start = calls[0][0]
                yield calls[-1][0] - first_start, record.origin.rank, calls


def _kind(op: object, size: Any, name: object, group: Any, *newer: object) -> tuple[Any, ...]:
    if type(group) is not str or not (size is None or (type(size) is int and 0 <= size < 1 << 62)):
        raise ValueError
    return str(op), size, str(name), group, members_of(group)


def _seconds(microseconds: int | None) -> float | None:
    return None if microseconds is None else microseconds / 1e6
