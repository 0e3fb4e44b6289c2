"""Skims files once, on several cores if they are large, and keeps only where the lines that matter stand."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankfilter.read.input.cores import map_on_cores
from rankfilter.read.input.files import Block, Note, Source
from rankfilter.read.parse import skim
from rankfilter.read.parse.sample import Sample, sample_of
from rankfilter.read.parse.search import line_places

_BLOCK = 1 << 20
_STRETCH = 8 << 20  # Bytes that one core takes at a time. One core alone takes the same, so that it picks the same.


class _Runs(NamedTuple):
    """Runs of neighbouring lines in a block."""

    begins: Sequence[int]  # Offsets in the file.
    ends: Sequence[int]
    places: Sequence[int]  # How many of the block's lines stand before each.


class _OfBlock(NamedTuple):
    lines: int
    for_records: _Runs
    for_survey: _Runs


class _OfStretch(NamedTuple):
    blocks: list[_OfBlock]
    notes: list[str]
    sample: Sample | None  # That of its file, if it was needed.


class Picked(NamedTuple):
    """Some lines of a block."""

    lines: list[bytes]
    numbers: list[int]


class Picks:
    """What skimming has found in one file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._blocks: list[_OfBlock] = []
        self._notes: list[str] = []

    def add(self, found: _OfStretch) -> None:
        self._blocks += found.blocks
        self._notes += found.notes
        if found.sample:
            self._source.learnt[Sample, self._source] = found.sample

    @property
    def last_line(self) -> int:
        *earlier, last = [block.lines for block in self._blocks] or [0]
        return self._source.first_line + sum(earlier) + max(last - 1, 0)

    def read(self, note: Note, for_survey: bool = False) -> Iterator[Picked]:
        for text in self._notes:
            note(text)
        first_line = self._source.first_line
        for block in self._blocks:
            runs = block.for_survey if for_survey else block.for_records
            picked = Picked([], [])
            for data, place in zip(self._source.between(runs.begins, runs.ends, note), runs.places, strict=False):
                lines = data.removesuffix(b"\n").split(b"\n")
                picked.lines.extend(lines)
                picked.numbers.extend(range(first_line + place, first_line + place + len(lines)))
            if picked.lines:
                yield picked
            first_line += block.lines


def pick_ahead(sources: Sequence[Source], errors: bool) -> None:
    """Skim these files and their older parts together, so that all cores have work. `picks_of` then has the result."""
    parts = [part for source in sources for part in source.with_its_parts()]
    cores = min((source.cores for source in sources), default=1)
    for part, picks in zip(parts, _picks_of_each(parts, errors, cores), strict=True):
        part.learnt[Picks, part] = picks


def picks_of(source: Source, errors: bool) -> Picks:
    """Without `errors`, only launches matter in JSON."""
    picks: Picks | None = source.learnt.get((Picks, source))
    return picks or _picks_of_each([source], errors, source.cores)[0]


def forget_picks(source: Source) -> None:
    source.learnt.pop((Picks, source), None)


def _picks_of_each(sources: list[Source], errors: bool, cores: int) -> list[Picks]:
    def skim_stretch(task: tuple[int, Source]) -> _OfStretch:
        number, stretch = task
        return _skim(stretch, sources[number], errors)

    picks = [Picks(source) for source in sources]
    tasks = [(number, stretch) for number, source in enumerate(sources) for stretch in source.cut(_STRETCH)]
    size = sum(source.size - source.start for source in sources)
    for found, (number, stretch) in zip(map_on_cores(skim_stretch, tasks, cores, size), tasks, strict=True):
        picks[number].add(found)
        sources[number].advance(stretch.size - stretch.start)
    return picks


def _skim(stretch: Source, source: Source, errors: bool) -> _OfStretch:
    blocks: list[_OfBlock] = []
    notes: list[str] = []
    begin = stretch.start - len(stretch.earlier)
    for block in stretch.blocks(_BLOCK, notes.append):
        is_first = stretch.start == source.start and block.first_line == 1
        is_last = block.end >= source.size
        if block.data is stretch.earlier:
            chosen = skim.everything(block.data)
        else:
            chosen = skim.skimmed(
                block, lambda: sample_of(source).disabled, errors=errors, is_first=is_first, is_last=is_last
            )
        blocks.append(_OfBlock(block.lines, *(_runs_of(starts, block, begin) for starts in chosen)))
        begin = block.end
    return _OfStretch(blocks, notes, source.learnt.get((Sample, source)))


def _runs_of(starts: list[int], block: Block, begin: int) -> _Runs:
    """`begin` is the block's offset in the file, and `starts` are those of lines in the block."""
    data, firsts, ends = block.data, list[int](), array("q")
    previous_end = -1
    for start in starts:
        if start != previous_end:
            firsts.append(start)
            ends.append(0)
        previous_end = data.find(b"\n", start) + 1 or len(data)
        ends[-1] = begin + previous_end if previous_end < len(data) else block.end  # A huge line was shortened.
    return _Runs(array("q", (begin + start for start in firsts)), ends, array("q", line_places(data, firsts)))
