"""Picks the lines that matter among our own JSON."""

import re
from collections.abc import Iterator
from itertools import islice

from rankfilter.read.parse.search import (
    LINES_AROUND,
    Gist,
    first_steps,
    last_lines_with,
    lines_with_bad_values,
    start_of,
    where_values_turn,
)
from rankfilter.schema import MONITOR_LOGGER
from rankfilter.signs.numbers import ZEROS

_NOTES = (b'"lifecycle"', b'"stall"', f'"{MONITOR_LOGGER}"'.encode())
_ERRORS = (b'"ERROR"', b'"CRITICAL"')
_WARNING = re.compile(rb'"WARNING",([^\n]{0,200})')
_STEP_WORDS = (b"step", b"Step", b"iter", b"Iter", b"oss")
_JSON_WRITER = re.compile(rb'"rank": ?[\w".]+(?:, ?"local_rank":[^{}\n]{0,300}?"pid": ?\d+)?[,}]')
_FIRST_SEQ = re.compile(rb'"seq": ?[012],')  # In a container the pid is the same at each launch.


def json_writers(data: bytes, records: int) -> set[bytes]:
    """The stamps of each process. In a rank's file there is mostly one, which counting shows sooner than a search."""
    first = _JSON_WRITER.search(data)
    if first and data.count(first[0]) == records:
        return {first[0]}
    return set(_JSON_WRITER.findall(data)) if first else set()


def in_json(data: bytes, gist: Gist, writers: set[bytes], errors: bool) -> Iterator[int]:
    """The starts of the lines that matter. Without `errors`, only launches do."""
    for writer in writers:
        yield start_of(data, data.find(writer))
        yield from islice(last_lines_with(writer, data), None if errors else 1)
    marked: list[int] = []
    if gist.places_of(b'"rankfilter', most=1):
        marked += (offset for note in _NOTES for offset in gist.places_of(note))
        batches = gist.places_of(b'"comms":')  # Of the profiler's batches in a rank's file, the last will do.
        yield from (start_of(data, offset) for offset in (batches if len(writers) > 1 else batches[-1:]))
    if errors:
        yield from _steps_and_values(data, gist, marked, has_one_writer=len(writers) == 1)
        if gist.may_have(b'"WARNING"'):
            yield from _one_of_each_warning(data, has_one_writer=len(writers) == 1)
        marked += (offset for level in _ERRORS for offset in gist.places_of(level))
    if len(writers) > 1:
        marked += (match.start() for match in _FIRST_SEQ.finditer(data))
    for offset in marked:
        for _ in range(LINES_AROUND):  # The lines before it may be a launch's last words.
            start = start_of(data, offset)
            yield start
            offset = start - 1


def _steps_and_values(data: bytes, gist: Gist, notes: list[int], has_one_writer: bool) -> Iterator[int]:
    of_notes = {start_of(data, offset) for offset in notes}  # A start note may speak of steps too.
    for word in filter(gist.may_have, _STEP_WORDS):
        if last_steps := set(last_lines_with(word, data)) - of_notes:
            yield from last_steps
            break
    yield from first_steps(data, [0, *notes])
    bad_lines = lines_with_bad_values(data, gist.text)
    yield from where_values_turn(data, bad_lines, lambda start: has_one_writer or _json_writer_at(data, start))


def _one_of_each_warning(data: bytes, has_one_writer: bool) -> list[int]:
    """The last of those that begin alike but for their numbers, for each writer."""
    kinds: dict[object, int] = {}
    for match in _WARNING.finditer(data, max(0, data.find(b'"WARNING"'))):
        writer = None if has_one_writer else _JSON_WRITER.search(data, match.start())
        kinds[match[1].partition(b'"rank"')[0].translate(ZEROS), writer and writer[0]] = match.start()
    return [start_of(data, offset) for offset in kinds.values()]


def _json_writer_at(data: bytes, start: int) -> bytes | None:
    match = _JSON_WRITER.search(data, start)
    return match[0] if match else None
