"""Reads events back from rank files."""

import os
from collections.abc import Iterable, Iterator

from rankfilter.events.decoding import decode
from rankfilter.events.kinds import Entry, by_name
from rankfilter.process.notices import warn
from rankfilter.read.input.files import opened
from rankfilter.read.parse.reader import Reader
from rankfilter.read.record import Record

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def read(paths: Paths) -> Iterator[Entry]:
    """The events in some files or folders, file by file, each decoded by its class's annotations.

    :raises ValueError: if a path can't be read.
    """
    with opened(names_of(paths), warn) as sources:
        for source in sources:
            for records in Reader(source, warn).batches(1 << 18):
                yield from filter(None, map(entry_of, records))


def names_of(paths: Paths) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def entry_of(record: Record) -> Entry | None:
    """None unless the record is an event."""
    if len(record.fields) < 2:  # This spares most records the dict.
        return None
    fields = dict(record.fields)
    if not isinstance(fields.get("event"), str) or "event_data" not in fields:
        return None
    name = fields["event"] if fields["event"] in by_name else str(fields.get("event_base", fields["event"]))
    event, extra = decode(name, fields["event_data"])
    return Entry(event, record.origin.rank, record.origin.role, record.time, extra)
