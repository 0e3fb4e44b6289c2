"""Cuts a rank's file at its start notes, and parses nothing else. So one launch can be read without the rest."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rankfilter.read.input.cores import map_on_cores
from rankfilter.read.input.files import Block, Source, count_lines, ignore
from rankfilter.read.launches.launch import Life
from rankfilter.read.parse import skim
from rankfilter.read.parse.json_lines import own_records
from rankfilter.read.parse.search import start_of
from rankfilter.read.parse.seek import START_NOTE
from rankfilter.read.record import Record, seconds
from rankfilter.schema import RAY_RUN_PREFIX
from rankfilter.signs.anchors import places_of

_PID = re.compile(rb'"pid": ?(\d{1,9}),')
_TIME = re.compile(rb'\{"timestamp": ?"([-\dT:.]{26}Z)')


@dataclass
class _Span:
    """Where one process's records stand."""

    start: Record
    begin: int
    end: int
    last: float


def lives_in_each(sources: Sequence[Source]) -> Iterator[list[Life]]:
    """The lives in each file, if it holds one rank's processes one after another, each with its start note.

    Any other file gives an empty list, and so does one that is rotated or Ray's.
    """
    cores = min((source.cores for source in sources), default=1)
    found = map_on_cores(_spans_in, sources, cores, sum(source.size - source.start for source in sources))
    for spans, source in zip(found, sources, strict=True):
        yield [replace(Life.after(own.start, source, own.begin), end=own.end, last=own.last) for own in spans or ()]


def _spans_in(source: Source) -> list[_Span] | None:
    if source.parts:
        return None
    spans: list[_Span] = []
    earlier_pids: set[int | None] = set()
    offset = source.start - len(source.earlier)
    for block in source.blocks(1 << 20, ignore):
        data, notes = block.data, _notes_in(block, source.name)
        if notes is None or not (spans or 0 in notes):
            return None
        for begin, end in itertools.pairwise(sorted({0, *notes, len(data)})):
            if note := notes.get(begin):
                if not (start := note.as_start_note()) or not _is_a_plain_ranks(start, spans):
                    return None
                if spans:
                    spans[-1].end = offset + (data.find(b"\n", begin) + 1 or len(data))
                    earlier_pids.add(spans[-1].start.origin.pid)
                spans.append(_Span(start, offset + begin, source.size, seconds(start.time)))
            if not _is_of(spans[-1].start.origin.pid, data[begin:end], earlier_pids):
                return None
            if match := _TIME.match(data, max(begin, data.rfind(b"\n", begin, end - 1) + 1)):
                spans[-1].last = max(spans[-1].last, seconds(match[1].decode()))
        offset = block.end
    return spans


def _notes_in(block: Block, file: str) -> dict[int, Record] | None:
    """By their offsets. None if one isn't as we write it by default."""
    data = block.data
    starts = [start_of(data, offset) for offset in places_of(b'"lifecycle"', data)]
    lines = {start: data[start : data.find(b"\n", start) + 1 or None] for start in starts}
    notes = {start: line for start, line in lines.items() if START_NOTE.search(line)}
    records = own_records(list(notes.values()), file, list(skim.numbers_of(block, notes))) if notes else []
    return None if records is None else dict(zip(notes, records, strict=True))


def _is_a_plain_ranks(start: Record, before: list[_Span]) -> bool:
    """Whether the note is that of a rank outside Ray, and of the same rank as those before it in the file."""
    is_rays = start.field("ray_job") or (start.origin.run_id or "").startswith(RAY_RUN_PREFIX)
    if is_rays or start.origin.rank is None:
        return False
    return not before or before[0].start.origin.rank == start.origin.rank


def _is_of(pid: int | None, lines: bytes, earlier_pids: set[int | None]) -> bool:
    """Whether they are all records of that process or its children. Up to release 0.2, jobs at once shared files."""
    if lines.count(b',"pid":%d,"run_id":' % (pid or 0)) == count_lines(lines) and lines.endswith(b"\n"):
        return True
    others = set(map(int, _PID.findall(lines))) - {pid}
    return skim.is_all_json(lines) and not skim.HAS_NO_RANK.search(lines) and others.isdisjoint(earlier_pids)
