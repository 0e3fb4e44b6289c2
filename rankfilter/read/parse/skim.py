"""Picks the lines of a block that matter to a verdict, without parsing the others.

These are each writer's first and last lines and last steps, our notes, the errors, one warning of each kind, the
lines where a value stops being finite, and the lines around anything that may be a sign.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice
from typing import NamedTuple

from rankfilter.read.input.files import Block
from rankfilter.read.merge.numbers import ZEROS
from rankfilter.read.parse.anchors import Anchors, places_of
from rankfilter.read.parse.prefixes import COLOUR, TIME, any_prefix
from rankfilter.read.why.signs import SIGNS

_AROUND = 8  # Lines before and after one that matters.
_LAST = 5  # A rank's state keeps no more of its last lines.
_AFTER_A_FRAME = 400  # Many ranks' tracebacks may be mixed, so a frame's exception may come much later.
_MOST_VALUES = 100  # Names of values that aren't finite, in one block.
_FILE_START, _FILE_END = 100, 300
_IN_A_TRACEBACK = (b"Traceback (most recent", b'", line ')
_ANCHORS = Anchors(
    [
        *(sign.anchor for sign in SIGNS if not sign.exception),
        *(anchor.decode() for anchor in _IN_A_TRACEBACK),
        *("ERROR", "CRITICAL", "FATAL"),
    ]
)
OWN_JSON = (b'{"timestamp"', b'{"@timestamp"')
_BEFORE_TEXT = re.compile(rb'\n(?!\{"@?timestamp")')
_HAS_NO_RANK = re.compile(rb'"rank": ?null')
_NOTES = (b'"lifecycle"', b'"stall"')
_ERRORS = (b'"ERROR"', b'"CRITICAL"')
_WARNING = re.compile(rb'"WARNING",([^\n]{0,200})')
# Patterns that each begin with plain text are quicker than one for all.
_NOT_FINITE = [re.compile(word + rb"\b") for word in (b"nan", b"N[aA]N", b"inf", b"I(?:nfinity|NF)")]
_NAME_AT_THE_END = re.compile(rb"([A-Za-z][\w/.]*)(?: is)?[\\\"' :=-]{1,16}(?:[\w.]+\(\[?-?)?$")
_STEP_WORDS = (b"step", b"Step", b"iter", b"Iter")
_JSON_WRITER = re.compile(rb'"rank": ?[\w".]+(?:, ?"local_rank":[^{}\n]{0,300}?"pid": ?\d+)?[,}]')
_FIRST_SEQ = re.compile(rb'"seq": ?[012],')  # In a container the pid is the same at each launch.
_TIME = re.compile(rf"{TIME}|[\d-]{{10}} [\d:.,]{{8,}}".encode())
_COLOUR = re.compile(COLOUR.pattern.encode())


class Picked(NamedTuple):
    """Some lines of a block."""

    starts: list[int]  # Their offsets in it.
    lines: list[bytes]


def is_all_json(data: bytes) -> bool:
    """Whether each line begins as our own JSON does."""
    return data.startswith(OWN_JSON) and not _BEFORE_TEXT.search(data, 0, len(data) - 1)


def text_in(data: bytes) -> Picked:
    """The lines that don't begin as our own JSON does."""
    starts = [match.end() for match in _BEFORE_TEXT.finditer(data, 0, len(data) - 1)]
    return _lines_at(data, starts if data.startswith(OWN_JSON) else [0, *starts])


def numbers_of(block: Block, starts: Iterable[int]) -> list[int]:
    """The numbers in the file of the lines that begin at those offsets."""
    return [block.first_line + place for place in _line_places(block.data, starts)]


def skimmed(block: Block, disabled: Callable[[], frozenset[str]], errors: bool, is_last: bool) -> Picked:
    """`disabled` gives the prefixes that don't count in this file. Without `errors`, only launches matter in JSON."""
    data = block.data
    text = text_in(data)
    writers = _json_writers(data, block.lines - len(text.lines))
    starts = {0, _start_of(data, len(data) - 1), *_in_json(data, writers, errors)}
    prefixes = disabled() if text.lines else frozenset()
    if any(map(_HAS_NO_RANK.match, writers)):  # A launcher's records hold signs.
        text = _lines_at(data, [0, *(match.end() for match in re.finditer(b"\n", data[:-1]))])
    for place in in_text(text.lines, prefixes, block.first_line == 1, is_last) if text.lines else ():
        start = text.starts[place]
        starts |= {start, _start_of(data, start - 1)}  # Text takes the time of the line before it.
    return _lines_at(data, sorted(starts))


def _json_writers(data: bytes, records: int) -> set[bytes]:
    """The stamps of each process. In a rank's file there is mostly one, which counting shows sooner than a search."""
    first = _JSON_WRITER.search(data)
    if first and data.count(first[0]) == records:
        return {first[0]}
    return set(_JSON_WRITER.findall(data)) if first else set()


def _in_json(data: bytes, writers: set[bytes], errors: bool) -> Iterator[int]:
    for writer in writers:
        yield _start_of(data, data.find(writer))
        yield from islice(_last_lines_with(writer, data), None if errors else 1)
    if writers and errors:
        yield from next(filter(None, (list(_last_lines_with(word, data)) for word in _STEP_WORDS)), ())
        yield from _where_values_turn(
            data, _lines_with_bad_values(data), lambda start: len(writers) == 1 or _json_writer_at(data, start)
        )
        yield from _one_of_each_warning(data, has_one_writer=len(writers) == 1)
    marked: list[int] = []
    if writers and b'"rankfilter' in data:
        marked += (offset for note in _NOTES for offset in places_of(note, data))
        batches = list(places_of(b'"comms":', data))  # Of the profiler's batches in a rank's file, the last will do.
        yield from (_start_of(data, offset) for offset in (batches if len(writers) > 1 else batches[-1:]))
    if writers and errors:
        marked += (offset for level in _ERRORS for offset in places_of(level, data))
    if len(writers) > 1:
        marked += (match.start() for match in _FIRST_SEQ.finditer(data))
    for offset in marked:
        for _ in range(_AROUND):  # The lines before it may be a launch's last words.
            yield (start := _start_of(data, offset))
            offset = start - 1


def _last_lines_with(text: bytes, data: bytes) -> Iterator[int]:
    end = len(data)
    for _ in range(_LAST):
        if (found := data.rfind(text, 0, end)) < 0:
            break
        yield (end := _start_of(data, found))


def _one_of_each_warning(data: bytes, has_one_writer: bool) -> list[int]:
    """The last of those that begin alike but for their numbers, for each writer."""
    kinds: dict[object, int] = {}
    for match in _WARNING.finditer(data, max(0, data.find(b'"WARNING"'))):
        writer = None if has_one_writer else _JSON_WRITER.search(data, match.start())
        kinds[match[1].partition(b'"rank"')[0].translate(ZEROS), writer and writer[0]] = match.start()
    return [_start_of(data, offset) for offset in kinds.values()]


def _lines_with_bad_values(data: bytes) -> dict[bytes, set[int]]:
    """By a value's name, the starts of the lines in which it is not finite."""
    starts: dict[bytes, set[int]] = collections.defaultdict(set)
    for offset in (match.start() for pattern in _NOT_FINITE for match in pattern.finditer(data)):
        before = data[max(0, offset - 60) : offset]
        if name := _name_at_the_end(before.translate(ZEROS)):
            starts[before[name]].add(_start_of(data, offset))
    return starts


@functools.lru_cache(maxsize=4096)
def _name_at_the_end(shape: bytes) -> slice | None:
    """The search is slow, but few shapes recur."""
    match = _NAME_AT_THE_END.search(shape)
    return slice(*match.span(1)) if match else None


def _where_values_turn(
    data: bytes, bad_lines: dict[bytes, set[int]], writer_at: Callable[[int], object]
) -> Iterator[int]:
    """The lines on either side of where a writer's named value stops being finite, or is finite again."""
    for wanted, bad in islice(bad_lines.items(), _MOST_VALUES):
        last_lines: dict[object, int] = {}  # By writer.
        for start in sorted({_start_of(data, offset) for offset in places_of(wanted, data)}):
            writer = writer_at(start)
            if writer not in last_lines:
                yield start
            elif (last_lines[writer] in bad) != (start in bad):
                yield from (last_lines[writer], start)
            last_lines[writer] = start


def _json_writer_at(data: bytes, start: int) -> bytes | None:
    match = _JSON_WRITER.search(data, start)
    return match[0] if match else None


def _start_of(data: bytes, offset: int) -> int:
    return data.rfind(b"\n", 0, max(offset, 0)) + 1


def _lines_at(data: bytes, starts: list[int]) -> Picked:
    ends = (data.find(b"\n", start) for start in starts)
    return Picked(starts, [data[start : end if end >= 0 else None] for start, end in zip(starts, ends, strict=True)])


def in_text(lines: list[bytes], disabled: frozenset[str], is_first: bool, is_last: bool) -> set[int]:
    """The positions of those that matter among lines of text. The flags tell of the file's own ends."""
    text, count = b"\n".join(lines), len(lines)
    if b"\x1b" in text:
        plain = _COLOUR.sub(b"", text)
        text = plain if plain.count(b"\n") == text.count(b"\n") else text
    chosen = {*range(min(_FILE_START, count) if is_first else 0)}
    chosen.update(range(max(0, count - (_FILE_END if is_last else _AROUND)), count))
    for anchor in _ANCHORS.possible_in(text):
        after = _AFTER_A_FRAME if anchor in _IN_A_TRACEBACK else _AROUND
        chosen.update(_around(_line_places(text, places_of(anchor, text)), after, count))
    labels = _labels_pattern(disabled).findall(b"\n" + text)
    warnings = _line_places(text, places_of(b"WARNING", text))
    chosen.update({(labels[place], lines[place].translate(ZEROS)): place for place in warnings}.values())
    if bad_lines := _lines_with_bad_values(text):
        starts = accumulate((len(line) + 1 for line in lines), initial=0)
        writers = {start: _TIME.sub(b"", label) for start, label in zip(starts, labels, strict=False)}
        chosen.update(_line_places(text, _where_values_turn(text, bad_lines, writers.get)))
    for places in (range(count), range(count - 1, -1, -1)):  # Of equal labels the last stays, and then the first.
        by_labels = dict(zip(map(labels.__getitem__, places), places, strict=True))
        chosen.update({_TIME.sub(b"", own): place for own, place in by_labels.items()}.values())
    return chosen


@functools.cache
def _labels_pattern(disabled: frozenset[str]) -> re.Pattern[bytes]:
    """It finds what stands before each line's text: prefixes, Docker's wrapper, and the head of TextFormatter."""
    others = r'\{"log": ?"|[\dTZ:., -]{19,32}\[[^\]\s]+ \d+\] '
    pattern = f"{any_prefix(disabled)}|{others}".replace("[^", r"[^\n")
    return re.compile(rf"\n((?:{pattern}){{0,8}})".encode(), re.MULTILINE)


def _line_places(text: bytes, offsets: Iterable[int]) -> Iterator[int]:
    place = last = 0
    for offset in sorted(offsets):
        place, last = place + text.count(b"\n", last, offset), offset
        yield place


def _around(places: Iterable[int], after: int, count: int) -> Iterator[int]:
    done = 0
    for place in places:
        yield from range(max(done, place - _AROUND), done := min(count, place + after + 1))
