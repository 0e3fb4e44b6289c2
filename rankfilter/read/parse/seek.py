"""Finds the last part of a large file without reading the rest."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

from rankfilter.read.input.files import Source, ignore
from rankfilter.read.parse.reader import Reader
from rankfilter.read.record import Record

_PROBE = 3_000  # Bytes on each side of a place.
_MOST_PROBES = 400  # In search of one start note.
_LONGEST_NOTE = 1 << 16
_SAMPLES = 8
_GOLDEN = (math.sqrt(5) - 1) / 2  # Samples that are this share of a file apart can't fall in step with its repeats.
_WRITER = re.compile(rb'"pid": ?(\d+),[^\n]{0,300}?"seq": ?(\d+)')
START_NOTE = re.compile(rb'"lifecycle": ?"(?:start|continued|driver)"')


def last_part(source: Source, size: int) -> Source:
    """About so many bytes from its end, after the start notes that stand before them."""
    kept: list[Source] = []
    for part in _newest_first(source):
        if part.size - part.start > size and not part.is_dump:
            with part.open() as file:
                start = _line_at(file, part.size - size, part)
                if _is_of_a_pod(file, start):
                    return source
                notes = sorted(_StartNotes(file, part, start))
            return _joined([*kept, replace(part, start=start, earlier=b"".join(notes))])
        kept.append(part)
        size -= part.size - part.start
    return source


def _is_of_a_pod(file: BinaryIO, offset: int) -> bool:
    """kubectl puts one pod's log after another's, so the end of its output may be that of just one pod."""
    file.seek(offset)
    return file.read(5) == b"[pod/"


def start_notes_only(source: Source) -> Source:
    """All that it takes to count the launches of a rank file, in each of its parts."""
    return _joined([last_part(part, 0) for part in _newest_first(source)])


def part_from(source: Source, least: Any, value_of: Callable[[Record], Any], size: int) -> Source:
    """A last part, of `size` bytes or more, that has all records whose value is `least` or more.

    It is the whole file unless the values seem to rise, which they don't where several files were joined into one.
    """
    kept: list[Source] = []
    for part in _newest_first(source):
        while (offset := part.size - size) > part.start:
            if (values := _values_at(part, offset, value_of)) and max(values) < least:
                highest = [*_samples_before(offset, part, value_of), max(values)]
                return _joined([*kept, last_part(part, size)]) if highest == sorted(highest) else source
            size *= 2
        kept.append(part)
        if source.parts and (values := _values_at(part, part.start, value_of)) and max(values) < least:
            return _joined(kept)
    return source


def _samples_before(offset: int, source: Source, value_of: Callable[[Record], Any]) -> Iterator[Any]:
    """The highest value at each of a few places before the offset, in the file's order."""
    for share in sorted(number * _GOLDEN % 1 for number in range(_SAMPLES)):
        if values := _values_at(source, source.start + int(share * (offset - source.start)), value_of):
            yield max(values)


def _newest_first(source: Source) -> Iterator[Source]:
    yield replace(source, parts=()) if source.parts else source
    yield from filter(None, (open_part() for open_part in reversed(source.parts)))


def _joined(newest_first: list[Source]) -> Source:
    newest, *older = newest_first
    return replace(newest, parts=[functools.partial(replace, part) for part in reversed(older)]) if older else newest


def first_time_in(source: Source) -> str:
    """Empty if its first lines have none."""
    source = next(source.with_its_parts())
    return min(_values_at(source, source.start, lambda record: record.time or None), default="")


def last_time_in(source: Source) -> str:
    return max((record.time for record in last_records(source, 8 * _PROBE)), default="")


def last_records(source: Source, size: int) -> list[Record]:
    """Those in about so many bytes from the end of the file, even if `source` is less of it."""
    with source.open() as file:
        start = _line_at(file, source.size - size, replace(source, start=0))
    return _records_in(source, start, source.size)


def _values_at(source: Source, offset: int, value_of: Callable[[Record], Any]) -> list[Any]:
    with source.open() as file:
        start = _line_at(file, offset, source)
        end = _line_at(file, start + _PROBE, replace(source, start=start))
    return [value for record in _records_in(source, start, end) if (value := value_of(record)) is not None]


def _records_in(source: Source, start: int, end: int) -> list[Record]:
    part = replace(source, start=start, size=end, earlier=b"", parts=(), advance=int, learnt={})
    return [record for records in Reader(part, ignore).batches(1 << 20) for record in records]


def _line_at(file: BinaryIO, offset: int, source: Source) -> int:
    """The start of the line that holds the offset. In a line of megabytes, such as a progress bar's, the offset."""
    if not source.start < offset < source.size:
        return min(max(offset, source.start), source.size)
    for reach in (_PROBE, 1 << 20):
        begin = file.seek(max(source.start, offset - reach))
        if (cut := file.read(offset - begin).rfind(b"\n") + 1) or begin == source.start:
            return begin + cut
    return offset


class _Probe(NamedTuple):
    offset: int
    seqs: dict[bytes, bytes]  # By pid.
    notes: list[bytes]  # The newest first.


class _StartNotes:
    """The start notes in a rank's file before `end`, newest first, found by binary search.

    If one process wrote at two places, no start note lies between them, so that stretch isn't searched.
    A restart in a container is missed if the new process has the old one's pid and has logged more than that had.
    """

    def __init__(self, file: BinaryIO, source: Source, end: int) -> None:
        self._file, self._start, self._end = file, source.start, end
        self._probes = 0

    def __iter__(self) -> Iterator[bytes]:
        first = self._probe(self._start)
        if not first.notes:
            return
        seen: set[bytes] = set()
        for probe in self._probes_back_to(first):
            yield from (note for note in probe.notes if note not in seen)
            if not seen.issuperset(probe.notes):
                self._probes = 0
            seen.update(probe.notes)

    def _probes_back_to(self, first: _Probe) -> Iterator[_Probe]:
        later = self._probe(self._end)
        yield later
        earlier = [first]
        while earlier:
            probe = earlier[-1]
            goes_on = any(int(seq) <= int(later.seqs.get(pid, -1)) for pid, seq in probe.seqs.items())
            if goes_on or later.offset - probe.offset < _PROBE or self._probes > _MOST_PROBES:
                later = earlier.pop()
                yield later
            else:
                earlier.append(self._probe((probe.offset + later.offset) // 2))

    def _probe(self, offset: int) -> _Probe:
        self._probes += 1
        begin = self._file.seek(max(self._start, offset - _PROBE))
        if begin > self._start:
            begin += len(self._file.readline(_LONGEST_NOTE))
        data = self._file.read(max(0, min(self._end, offset + _PROBE) - begin))
        if data and not data.endswith(b"\n"):
            data += self._file.readline(_LONGEST_NOTE)
        data = data[: data.rfind(b"\n") + 1]
        lines = data.splitlines(keepends=True) if b'"lifecycle"' in data else []
        return _Probe(offset, dict(_WRITER.findall(data)), list(filter(START_NOTE.search, reversed(lines))))
