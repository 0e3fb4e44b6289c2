"""Picks the lines that matter among plain text."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator

from rankfilter.read.input.files import count_lines
from rankfilter.read.parse.prefixes import TIME, any_prefix
from rankfilter.read.parse.search import (
    A_STEP,
    LINES_AROUND,
    first_steps,
    line_places,
    lines_in,
    lines_with_bad_values,
    where_values_turn,
)
from rankfilter.signs.anchors import Anchors, places_of, without_line_starts
from rankfilter.signs.colours import COLOUR
from rankfilter.signs.node_lines import NODE_ANCHORS
from rankfilter.signs.numbers import ZEROS
from rankfilter.signs.sign import Sign
from rankfilter.signs.table import SIGNS

FILE_END = 300  # Lines of text.
LINES_AFTER_A_FRAME = 400  # Many ranks' tracebacks may be mixed, so a frame's exception may come much later.
_IN_A_TRACEBACK = (b"Traceback (most recent", b'", line ')
_OTHER_ANCHORS = (
    *(anchor.decode() for anchor in _IN_A_TRACEBACK),
    *("ERROR", "CRITICAL", "FATAL"),
    *NODE_ANCHORS,
    *("collectives begun: ", "progress resumed after ", "ending the process after "),  # The monitor's lines.
)
_TIME = re.compile(rf"{TIME}|[\d-]{{10}} [\d:.,]{{8,}}".encode())
_COLOUR = re.compile(COLOUR.pattern.encode())


def in_text(lines: list[bytes], disabled: frozenset[str]) -> set[int]:
    """The positions of those that matter among lines of text.

    Many lines have few shapes, in which each digit is a zero. So whatever is slow looks at each shape once.
    """
    text = b"\n".join(lines)
    if b"\x1b" in text and count_lines(plain := _COLOUR.sub(b"", text)) == len(lines) - 1:
        text, lines = plain, plain.split(b"\n")
    shapes = text.translate(ZEROS).split(b"\n")
    different = list(set(shapes))
    gist = b"\n".join(set(b"\r".join(different).split(b"\r")))  # A bar's line has many states of one shape.
    labels = _labels_of(lines, shapes, different, disabled)
    writers = _without_times(labels)
    chosen = _around_signs(text, gist, len(lines)) | _ends_of_writers(writers)
    if _IN_A_TRACEBACK[0] in gist:
        chosen.update(_last_before(line_places(text, places_of(_IN_A_TRACEBACK[0], text)), writers))
    if b"[pod/" in gist:
        chosen.update(_ends_of_pods(lines))
    if b"WARNING" in gist:
        warnings = line_places(text, places_of(b"WARNING", text))
        chosen.update({(labels[place], shapes[place]): place for place in warnings}.values())
    if bad_lines := lines_with_bad_values(text, gist):
        by_start = dict(zip(lines_in(text).starts, writers, strict=False))
        chosen.update(line_places(text, where_values_turn(text, bad_lines, by_start.get)))
    return chosen


def _around_signs(text: bytes, gist: bytes, count: int) -> set[int]:
    """The places of the lines around each possible sign, and of the first steps after it. `text` has `count` lines."""
    chosen, signs = set[int](), [0]
    for offsets, after in _possible_signs(text, gist):
        chosen.update(_around(line_places(text, offsets), after, count))
        signs += offsets
    if A_STEP.search(gist):
        chosen.update(line_places(text, first_steps(text, signs)))
    return chosen


def _possible_signs(text: bytes, gist: bytes) -> Iterator[tuple[list[int], int]]:
    """For each kind of them, their offsets, and how many lines after each matter."""
    signs = tuple(sign for sign in SIGNS if not sign.exception)  # The user's own are added after this is imported.
    for anchor in _anchors_of(signs).possible_in(gist):
        yield list(places_of(anchor, text)), LINES_AFTER_A_FRAME if anchor in _IN_A_TRACEBACK else LINES_AROUND
    if patterns := [sign.regex for sign in signs if not sign.anchor]:
        yield list(_lines_that_match(patterns, text)), LINES_AROUND


@functools.lru_cache(maxsize=1)
def _anchors_of(signs: tuple[Sign, ...]) -> Anchors:
    return Anchors([*(sign.anchor for sign in signs if sign.anchor), *_OTHER_ANCHORS])


def _lines_that_match(patterns: list[re.Pattern[str]], text: bytes) -> Iterator[int]:
    """Their starts. A pattern is meant for a message, so its `^` may stand after a prefix or a time."""
    anywhere = {*patterns, *(re.compile(without_line_starts(own.pattern), own.flags) for own in patterns)}
    start = 0
    for line in text.split(b"\n"):
        message = line.decode(errors="replace").rstrip()
        if any(pattern.search(message) for pattern in anywhere):
            yield start
        start += len(line) + 1


def _around(places: Iterable[int], after: int, count: int) -> Iterator[int]:
    end = 0
    for place in places:
        start = max(end, place - LINES_AROUND)
        end = min(count, place + after + 1)
        yield from range(start, end)


def _ends_of_writers(writers: list[bytes]) -> set[int]:
    places = range(len(writers))
    lasts = dict(zip(writers, places, strict=True))
    firsts = dict(zip(reversed(writers), reversed(places), strict=True))
    return {*firsts.values(), *lasts.values()}


def _last_before(tracebacks: Iterable[int], writers: list[bytes]) -> Iterator[int]:
    """Each writer's last line before each of those places. If another launch follows, that has its last step."""
    done = 0
    for place in tracebacks:
        start, done = max(done, place - LINES_AFTER_A_FRAME), place
        yield from dict(zip(writers[start:place], range(start, place), strict=True)).values()


def _ends_of_pods(lines: list[bytes]) -> Iterator[int]:
    """kubectl puts one pod's log after another's, so each has an end of its own."""
    places: dict[bytes, list[int]] = collections.defaultdict(list)
    for place, line in enumerate(lines):
        places[line.partition(b"]")[0] if line.startswith(b"[pod/") else b""].append(place)
    return (place for own in places.values() for place in own[-FILE_END:])


def _without_times(labels: list[bytes]) -> list[bytes]:
    if not any(map(_TIME.search, set(labels))):
        return labels
    return _TIME.sub(b"", b"\n".join(labels)).split(b"\n")


def _labels_of(
    lines: list[bytes], shapes: list[bytes], different: list[bytes], disabled: frozenset[str]
) -> list[bytes]:
    """What stands before each line's text."""
    found = _labels_pattern(disabled).findall(b"\n" + b"\n".join(different))
    spans = dict(zip(different, map(slice, map(len, found)), strict=True))
    return [line[spans[shape]] for line, shape in zip(lines, shapes, strict=True)]


@functools.cache
def _labels_pattern(disabled: frozenset[str]) -> re.Pattern[bytes]:
    """It finds what stands before each line's text: prefixes, Docker's wrapper, and heads that name a rank."""
    others = r'\{"log": ?"|[\dTZ:., -]{19,32}\[[^\]\s]+ \d+\] |\[(?:(?i:rank)[ :=] ?|[\d :.,-]{0,28}TP)\d+'
    pattern = f"{any_prefix(disabled)}|{others}".replace("[^", r"[^\n")
    return re.compile(rf"\n((?:{pattern}){{0,8}})".encode(), re.MULTILINE)
