"""Learns from a file's first lines of text how its lines look."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rankfilter.read.input.files import Source, ignore
from rankfilter.read.parse import skim
from rankfilter.read.parse.heads import first_date_in
from rankfilter.read.parse.label_check import Sampled, are_labels
from rankfilter.read.parse.lines import Lines
from rankfilter.read.parse.prefixes import AMBIGUOUS

_LINES = 3_000
_AT_EACH_END = 10_000  # Bytes of a line. Those of a bar may hold thousands of states.


class Sample(NamedTuple):
    disabled: frozenset[str]  # The prefixes that are ordinary output in this file.
    mpi_adds_a_space: bool  # Open MPI 5 puts one after its label.
    first_date: str


def sample_of(source: Source) -> Sample:
    if (Sample, source) not in source.learnt:
        lines = list(itertools.islice(_lines_of(source), _LINES))
        mpi = [line.text for line in lines if "open mpi" in line.labels.rows]
        source.learnt[Sample, source] = Sample(
            disabled=frozenset(row for row in AMBIGUOUS if not are_labels(row, lines)),
            mpi_adds_a_space=bool(mpi) and all(text[:1] in (" ", "") for text in mpi),
            first_date=first_date_in(line.text for line in lines),
        )
    sample: Sample = source.learnt[Sample, source]
    return sample


def _lines_of(source: Source) -> Iterator[Sampled]:
    lines, blanks = Lines(frozenset()), 0
    for number, raw in _text_of(source):
        ends = raw if len(raw) <= 2 * _AT_EACH_END else raw[:_AT_EACH_END] + raw[-_AT_EACH_END:]
        found = [line for line in lines.read(ends) if line.text or line.labels.rows not in ((), ("wrapper",))]
        if not found:
            blanks += 1
        yield from (Sampled(number - blanks, line.text, line.labels) for line in found if not line.is_drawn_over)


def _text_of(source: Source) -> Iterator[tuple[int, bytes]]:
    for block in source.blocks(1 << 18, ignore):
        text = skim.text_in(block.data)
        yield from zip(skim.numbers_of(block, text.starts), text.lines, strict=True)
