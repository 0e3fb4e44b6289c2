"""Searches in a block of lines, whether they are JSON or text. A line is given by the offset of its start."""

import collections
import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice, repeat
from typing import NamedTuple

from rankfilter.read.input.files import count_lines
from rankfilter.read.input.kinds import OWN_JSON
from rankfilter.signs.anchors import places_of
from rankfilter.signs.numbers import ZEROS

LINES_AROUND = 8  # So many are read before and after one that matters.
LAST_LINES = 5  # A rank's state keeps no more of its last lines.
_MOST_VALUES = 100  # Names of values that aren't finite, in one block.
_IN_NUMBERS = b"0123456789bcde"  # Hexadecimal ones too, but `nan` and `inf` must stay.
_STATES_AS_LINES = bytes.maketrans(b"\r", b"\n")
# Patterns that each begin with plain text are quicker than one for all.
_NOT_FINITE = [re.compile(word + rb"\b") for word in (b"nan", b"N[aA]N", b"inf", b"I(?:nfinity|NF)")]
_NAME_AT_THE_END = re.compile(rb"([A-Za-z][\w/.]*)(?: is)?[\\\"' :=-]{1,16}(?:[\w.]+\(\[?-?)?$")
A_STEP = re.compile(rb"""te(?:p|r|ration)\\?["']?[ :=\[#]{1,12}'?\d""")


class BlockLines(NamedTuple):
    """Some lines of a block."""

    starts: list[int]  # Their offsets in it.
    lines: list[bytes]


class Gist:
    """A block's different lines, without their numbers. There are mostly few, so a word is soon ruled out."""

    def __init__(self, data: bytes) -> None:
        lines = set(io.BytesIO(data.translate(_STATES_AS_LINES, _IN_NUMBERS)))
        self._data, self.text = data, b"\n".join(lines)
        own_json = tuple(start.translate(None, _IN_NUMBERS) for start in OWN_JSON)
        self.has_text = not all(map(bytes.startswith, lines, repeat(own_json)))

    def may_have(self, word: bytes) -> bool:
        return word.translate(None, _IN_NUMBERS) in self.text

    def places_of(self, word: bytes, most: int | None = None) -> list[int]:
        """Where it stands in the block, once for each line."""
        return list(islice(places_of(word, self._data), most)) if self.may_have(word) else []


def start_of(data: bytes, offset: int) -> int:
    """The start of the line that holds the offset."""
    return data.rfind(b"\n", 0, max(offset, 0)) + 1


def lines_in(data: bytes) -> BlockLines:
    lines = data.removesuffix(b"\n").split(b"\n")
    return BlockLines(list(accumulate(map(len, io.BytesIO(data)), initial=0))[:-1], lines)


def lines_at(data: bytes, starts: list[int]) -> BlockLines:
    ends = (data.find(b"\n", start) for start in starts)
    return BlockLines(
        starts, [data[start : end if end >= 0 else None] for start, end in zip(starts, ends, strict=True)]
    )


def line_places(text: bytes, offsets: Iterable[int]) -> Iterator[int]:
    """For each offset, in rising order, how many lines stand before it."""
    place = last = 0
    for offset in sorted(offsets):
        place, last = place + count_lines(text[last:offset]), offset
        yield place


def last_lines_with(text: bytes, data: bytes) -> Iterator[int]:
    """The starts of the last few lines that hold the text, from the end backwards."""
    end = len(data)
    for _ in range(LAST_LINES):
        if (found := data.rfind(text, 0, end)) < 0:
            break
        end = start_of(data, found)
        yield end


def first_steps(data: bytes, offsets: Iterable[int]) -> Iterator[int]:
    """The first lines with a step after each of those offsets, at which a launch may begin."""
    reached = 0
    for offset in sorted(offsets):
        if offset >= reached:
            found = [match.start() for match in islice(A_STEP.finditer(data, offset), LAST_LINES)]
            yield from (start_of(data, place) for place in found)
            reached = found[0] if found else len(data)


def lines_with_bad_values(data: bytes, gist: bytes) -> dict[bytes, set[int]]:
    """By a value's name, the starts of the lines in which it is not finite. `gist` has all the words of `data`."""
    starts: dict[bytes, set[int]] = collections.defaultdict(set)
    patterns = [pattern for pattern in _NOT_FINITE if pattern.search(gist)]
    for offset in (match.start() for pattern in patterns for match in pattern.finditer(data)):
        before = data[max(0, offset - 60) : offset]
        if name := _name_at_the_end(before.translate(ZEROS)):
            starts[before[name]].add(start_of(data, offset))
    return starts


@functools.lru_cache(maxsize=4096)
def _name_at_the_end(shape: bytes) -> slice | None:
    """The search is slow, but few shapes recur."""
    match = _NAME_AT_THE_END.search(shape)
    return slice(*match.span(1)) if match else None


def where_values_turn(
    data: bytes, bad_lines: dict[bytes, set[int]], writer_at: Callable[[int], object]
) -> Iterator[int]:
    """The lines on either side of where a writer's named value stops being finite, or is finite again."""
    for wanted, bad in islice(bad_lines.items(), _MOST_VALUES):
        last_lines: dict[object, int] = {}  # By writer.
        for start in sorted({start_of(data, offset) for offset in places_of(wanted, data)}):
            writer = writer_at(start)
            if writer not in last_lines:
                yield start
            elif (last_lines[writer] in bad) != (start in bad):
                yield from (last_lines[writer], start)
            last_lines[writer] = start
