"""Chooses the last parts of large files that hold what `--since`, `--step` or `--tail` asks for."""

import collections
from collections.abc import Callable, Iterable

from rankfilter.read.input.files import Source
from rankfilter.read.merge.fold import Event
from rankfilter.read.parse.seek import first_time_in, last_part, part_from, start_notes_only
from rankfilter.read.progress import step_of
from rankfilter.read.record import Record, seconds, timestamp

_ALL_FILES_BYTES = 2 << 20  # So much is read in any case.
_LEAST_BYTES = 8192  # Of each file.
_MARGIN = 30.0  # Seconds. The ranks that are first with an event may have it before the time that is asked for.


def parts_since(sources: list[Source], time: str) -> list[Source]:
    least = timestamp(max(0.0, seconds(time) - _MARGIN))
    return [part_from(source, least, lambda record: record.time or None, _share(sources)) for source in sources]


def parts_from_step(sources: list[Source], step: int) -> list[Source]:
    """A file with several launches is read whole, since an earlier one may have had the same steps."""
    parts = [part_from(source, step, _own_step, _share(sources)) for source in sources]
    return [whole if _has_restarted(whole, part) else part for part, whole in zip(parts, sources, strict=True)]


def _own_step(record: Record) -> int | None:
    """A few lines alone don't show what a bar counts."""
    return None if record.bar else step_of(record)


def _has_restarted(whole: Source, part: Source) -> bool:
    """Whether more than one start note stands before `part`, or in all the parts of a rotated file."""
    if part.earlier.count(b"\n") > 1:
        return True
    if not whole.parts:
        return False
    return sum(notes.earlier.count(b'"start"') for notes in start_notes_only(whole).with_its_parts()) > 1


def last_events(sources: list[Source], count: int, events_in: Callable[[list[Source]], Iterable[Event]]) -> list[Event]:
    """It reads more and more of the files' ends, until the last `count` events lie well inside what it has read."""
    size = _share(sources)
    while True:
        parts = [last_part(source, size) for source in sources]
        starts = [first_time_in(part) for part, whole in zip(parts, sources, strict=True) if part is not whole]
        events = collections.deque(events_in(parts), maxlen=2 * count + 1)
        if not starts or (len(events) > 2 * count and events[0].time >= max(starts)):
            return list(events)[max(0, len(events) - count) :]
        size *= 4


def _share(sources: list[Source]) -> int:
    return max(_LEAST_BYTES, _ALL_FILES_BYTES // max(len(sources), 1))
