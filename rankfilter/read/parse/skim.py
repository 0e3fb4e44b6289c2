"""Picks the lines of a block that matter to a verdict, without parsing the others.

These are each writer's first and last lines, steps and bars, our notes, the errors, one warning of each kind, the
lines where a value stops being finite, and the lines around anything that may be a sign.
"""

import collections
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice, repeat
from typing import NamedTuple

from rankfilter.read import bars
from rankfilter.read.input.files import Block
from rankfilter.read.input.kinds import OWN_JSON
from rankfilter.read.parse.search import (
    LAST_LINES,
    LINES_AROUND,
    BlockLines,
    Gist,
    last_lines_with,
    line_places,
    lines_at,
    lines_in,
    start_of,
)
from rankfilter.read.parse.skim_json import in_json, json_writers
from rankfilter.read.parse.skim_text import FILE_END, in_text
from rankfilter.signs.anchors import places_of

_FILE_START = 100
_MAY_TELL_OF_NODES = (
    *(b"]:", b"local_rank: ", b" holds rank"),
    *(b"torch/distributed", b"torch.distributed", b"[launch.py:", b"OMP_NUM_THREADS"),
)
_BEFORE_TEXT = re.compile(rb'\n(?!\{"@?timestamp")')
HAS_NO_RANK = re.compile(rb'"rank": ?null')
_BAR_MARKS = [mark.encode() for mark in bars.MARKS]
_BARS_TOTALS = [re.compile(rb"/(?<=\d/)([\d?-]{1,18}) +[\[\d]"), re.compile(rb"it \[()(?=\d)")]
_MOST_BARS = 50  # Of different lengths in one block.


class Chosen(NamedTuple):
    """The offsets of lines in a block, in order."""

    for_records: list[int]
    for_survey: list[int]  # These are lines of text.


def is_all_json(data: bytes) -> bool:
    """Whether each line begins as our own JSON does."""
    return data.startswith(OWN_JSON) and not _BEFORE_TEXT.search(data, 0, len(data) - 1)


def text_in(data: bytes) -> BlockLines:
    """The lines that don't begin as our own JSON does."""
    if data.startswith(OWN_JSON):  # Then they are mostly few, and a search is quicker than a look at each line.
        return lines_at(data, [match.end() for match in _BEFORE_TEXT.finditer(data, 0, len(data) - 1)])
    starts, lines = lines_in(data)
    if b'timestamp"' not in data:
        return BlockLines(starts, lines)
    is_text = list(map(operator.not_, map(bytes.startswith, lines, repeat(OWN_JSON))))
    return BlockLines(list(compress(starts, is_text)), list(compress(lines, is_text)))


def numbers_of(block: Block, starts: Iterable[int]) -> Iterator[int]:
    """The numbers in the file of the lines that begin at those offsets."""
    return (block.first_line + place for place in line_places(block.data, starts))


def everything(data: bytes) -> Chosen:
    return Chosen(lines_in(data).starts, text_in(data).starts)


def skimmed(
    block: Block, disabled: Callable[[], frozenset[str]], *, errors: bool, is_first: bool, is_last: bool
) -> Chosen:
    """`disabled` gives the prefixes that don't count in this file. Without `errors`, only launches matter in JSON."""
    data = block.data
    gist = Gist(data)
    text = text_in(data) if gist.has_text else BlockLines([], [])
    writers = json_writers(data, block.lines - len(text.lines)) if gist.may_have(b'"rank"') else set()
    starts = {0, start_of(data, len(data) - 1)}
    if writers:
        starts.update(in_json(data, gist, writers, errors))
    prefixes = disabled() if text.lines else frozenset()
    places = in_text(text.lines, prefixes) if text.lines else set()
    for_survey = _for_survey(text, gist, places)
    if any(map(HAS_NO_RANK.match, writers)):  # A launcher's records hold signs.
        text = lines_in(data)
        places = in_text(text.lines, prefixes)
    for place in places | _at_the_ends(len(text.lines), is_first=is_first, is_last=is_last):
        start = text.starts[place]
        starts |= {start, start_of(data, start - 1)}  # Text takes the time of the line before it.
    if errors and any(gist.places_of(mark, most=1) for mark in _BAR_MARKS):
        starts |= _around_bars(data, starts)
    return Chosen(sorted(starts), for_survey)


def _for_survey(text: BlockLines, gist: Gist, places: set[int]) -> list[int]:
    marks = filter(gist.may_have, _MAY_TELL_OF_NODES)
    if not any(map(b"\n".join(text.lines).__contains__, marks)):
        return []
    ends = _at_the_ends(len(text.lines), is_first=True, is_last=False)
    return [text.starts[place] for place in sorted(places | ends)]


def _at_the_ends(count: int, *, is_first: bool, is_last: bool) -> set[int]:
    """The places at the ends of a block of `count` lines of text. There are more in a file's first and last block."""
    first = _FILE_START if is_first else 0
    last = FILE_END if is_last else LINES_AROUND
    return {*range(count)[:first], *range(count)[-last:]}


def _around_bars(data: bytes, chosen: set[int]) -> set[int]:
    """Each bar's first and last states, the first and last losses, and the bars that give the losses their steps."""
    by_total: dict[bytes, list[int]] = collections.defaultdict(list)
    for pattern in _BARS_TOTALS:
        for match in pattern.finditer(data):
            by_total[match[1]].append(match.start())
    longest = sorted(by_total.values(), key=len)[-_MOST_BARS:]
    ends = (offset for offsets in longest for offset in (*offsets[:LAST_LINES], *offsets[-LAST_LINES:]))
    starts = {start_of(data, offset) for offset in (*ends, *islice(places_of(b"oss", data), LAST_LINES))}
    starts.update(last_lines_with(b"oss", data))
    for start, line in zip(*lines_at(data, list(starts | chosen)), strict=True):
        if b"oss" in line:
            starts.add(start_of(data, start - 1))
            starts.add(start_of(data, min(start + len(line) + 1, len(data) - 1)))
    return starts
