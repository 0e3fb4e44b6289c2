"""Puts events into streams, and cuts those into batches that Loki takes at the first try and at any repeat.

Loki refuses an entry that is over an hour behind the newest of its stream. Of a request with several streams, it
reports only what went wrong with the last. So a batch is a short stretch of one stream, in time order.
"""

import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from rankfilter.read.launches.launch import Launch
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.summary import by_rank
from rankfilter.read.record import Record, seconds
from rankfilter.read.ship.entries import Entry, cut, entries_of

_STRETCH = 30 * 60 * 10**9  # Nanoseconds. A batch that begins so far behind, and is so long, is within Loki's hour.
_BATCH_BYTES, _BATCH_ENTRIES = 1 << 20, 2_000  # Loki takes bursts of 6 MB.
_NAME_PART_BYTES = 300  # Of each part of a stream's name. Loki takes 2,048 in all.


class Batch(NamedTuple):
    stream: str
    entries: list[Entry]


class _Group(NamedTuple):
    """Records that are sent as one."""

    launch: int
    stream: str
    time: int  # In nanoseconds.
    event: Event
    records: Sequence[Record]


def batches_of(events: list[Event], newest: dict[str, int], *, each_record: bool) -> Iterator[Batch]:
    """`newest` has the time of the latest entry that the server has taken for each stream."""
    groups = sorted(_groups(events, each_record), key=attrgetter("launch", "stream", "time"))
    for stream, own in itertools.groupby(groups, lambda group: _stream_that_takes(group, newest)):
        entries = (entry for group in own for entry in entries_of(group.event, group.records, group.time))
        for batch in _in_batches(entries):
            yield Batch(stream, batch)


def _groups(events: list[Event], each_record: bool) -> Iterator[_Group]:
    stream_of, time_of_file = functools.cache(_stream_of), functools.cache(_time_of_file)
    for event in events:
        parts = [[record] for record in event.records] if each_record else [by_rank(event.records)]
        for records in parts:
            first = records[0]
            stream = stream_of(event.launch, first.origin.run_id, first.origin.role, each_record)
            if when := min(record.time for record in records):
                nanoseconds = _nanoseconds(seconds(when))
            else:  # The line's number keeps such lines in order.
                nanoseconds = _nanoseconds(time_of_file(first.file, event.launch)) + first.line
            yield _Group(event.launch.number, stream, nanoseconds, event, records)


def _stream_of(launch: Launch, run_id: str | None, role: str | None, each_record: bool) -> str:
    """A launch goes by its start, since each folder has a launch 1, and many jobs have no run id."""
    parts = [run_id or launch.ray_job, launch.start or _place_of(launch), "all" if each_record else None]
    return "/".join(cut(part, _NAME_PART_BYTES) for part in (*parts, role or "default") if part)


def _place_of(launch: Launch) -> str:
    """For plain text without any times."""
    file = min((process.source.name for process in launch.processes()), default="")
    return f"{file}:{launch.number}"


def _time_of_file(file: str, launch: Launch) -> float:
    """For a line without a time. It is not the time of sending, which would make each repeat a new entry."""
    if times := [process.first for process in launch.processes() if process.first and process.source.name == file]:
        return seconds(min(times)) - 1  # It stands before the file's first time.
    try:
        return os.path.getmtime(file)
    except OSError:  # It is a pipe.
        return time.time()


def _nanoseconds(time: float) -> int:
    """Within what the protocol can hold. To it, 0 means that there is no time."""
    return max(1, min(round(time * 1e6) * 1000, 1 << 62))


def _stream_that_takes(group: _Group, newest: dict[str, int]) -> str:
    """What comes too late for its own stream goes to one for its half hour, which takes it in any order."""
    if group.time >= newest.get(group.stream, 0) - _STRETCH:
        return group.stream
    launch, _, role = group.stream.rpartition("/")
    return f"{launch}/late-{group.time // _STRETCH}/{role}"


def _in_batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        is_full = size > _BATCH_BYTES or len(batch) >= _BATCH_ENTRIES
        if batch and (is_full or entry.time - batch[0].time > _STRETCH):
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.message.ByteSize()
    if batch:
        yield batch
