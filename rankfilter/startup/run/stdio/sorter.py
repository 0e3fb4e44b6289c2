"""Sorts raw output into entries: ordinary lines, and errors with all the lines that belong to them."""

import logging
import re
from dataclasses import dataclass

from rankfilter.read.parse.anchors import Anchors
from rankfilter.read.parse.prefixes import split_glued, without_colours
from rankfilter.read.parse.text import level_in, split_head
from rankfilter.read.parse.tracebacks import HEADER, Traceback, begins_traceback, exception_in
from rankfilter.read.record import level_number
from rankfilter.read.why.sign import ENDS, ERRORS, Meaning, Sign
from rankfilter.read.why.signs import SIGNS, signs_in

_TROUBLE = [s for s in SIGNS if s.meaning in (*ERRORS, *ENDS, Meaning.ENQUEUED, Meaning.ABSENT) and not s.exception]
# What C, C++ and Rust libraries say besides the signs, and the headings that Python puts over a traceback.
_OTHER_ERRORS = (
    *("^terminate called", "^Fatal Python error", "^Exception (?:in|ignored)", "^--- Logging error"),
    *("^Segmentation fault", r"^Aborted\b", "ssertion(?: [`'\"(].*)? failed", "heck failed: ", "NCCL (?:WARN|ERROR)"),
    *(r"\bCUDA (?:error|failure)", "panicked at", r"^free\(\): ", r"^(?:m|re)alloc\(\): ", r"^munmap_chunk\(\): "),
    *("^double free", "^corrupted (?:size|double)", "Sanitizer:", r"Caught signal \d", r"\*\*\*: terminated"),
    *(r"(?:^|[:\]] )(?:[Ff]atal e|[Ii]nternal e|[Ee])rror: *[^\d\s.-]", r"(?:^|[:\]] )[Ff]atal: "),
)
_ERROR_SIGNS = [*_TROUBLE, *(Sign(Meaning.CAUSE, pattern, example="") for pattern in _OTHER_ERRORS)]
_ANCHORS = Anchors(sign.anchor for sign in _ERROR_SIGNS)
# A line may also be an error by its level, or by being a part of a traceback.
_MAY_BE_AN_ERROR = re.compile(rb"ERROR|CRITICAL|FATAL|Error|Exception|Interrupt|Traceback|[EF]\d{3,4} ")
_RANK = re.compile(r"\[rank\d+\]:( |$)?")
_GOES_ON = re.compile(
    r"\s|frame #|Exception raised from|CUDA kernel errors|For debugging consider|Compile with `|Search for `|nccl\w+: "
    r"|Last error:|(?:Current t|T)hread 0x|Stack \(most|Extension modules|Python runtime|C\+\+ CapturedTraceback|#\d+ "
)
_ERROR_WAIT = 0.001  # Seconds of quiet after which an error is given out. More of its lines may still follow.
_LINE_WAIT = 2.0  # The same for a line without an end, and for a traceback that has not got to its exception.
_LONGEST_LINE, _MOST_LINES = 100_000, 1_000


@dataclass
class Entry:
    time: float
    level: int
    lines: list[str]
    traceback: Traceback | None = None
    is_bulk: bool = False  # Each of its lines is one by itself.


class Sorter:
    def __init__(self) -> None:
        self._unfinished, self._unfinished_since = b"", 0.0
        self._error: Entry | None = None
        self._follows_an_error = self._is_in_a_marked_error = False
        self._last_line_at = 0.0
        self._signs: list[Sign] = []  # Those that the lines in hand may hold.
        self._whole: list[Entry] = []

    def take(self, data: bytes, now: float, in_bulk: bool) -> None:
        """`now` is when it was written. With `in_bulk`, lines that are all ordinary aren't looked at singly."""
        whole, newline, rest = (self._unfinished + data).rpartition(b"\n")
        if newline or not self._unfinished:
            self._unfinished_since = now
        self._unfinished = rest
        if newline:
            self._take_lines(whole, now, in_bulk)

    def mark_error(self, is_open: bool, now: float) -> None:
        """The rank says that one error's lines begin or end here."""
        self._take_unfinished()
        self._end_error()
        self._is_in_a_marked_error, self._follows_an_error, self._last_line_at = is_open, False, now

    def entries(self, now: float, is_last: bool) -> list[Entry]:
        """Those that are whole by now."""
        if is_last or now - self._unfinished_since > _LINE_WAIT or len(self._unfinished) > _LONGEST_LINE:
            self._take_unfinished()
        if error := self._error:
            goes_on = self._is_in_a_marked_error or (error.traceback and not error.traceback.kind)
            if is_last or now - self._last_line_at > (_LINE_WAIT if goes_on else _ERROR_WAIT):
                self._end_error()
        whole, self._whole = self._whole, []
        return whole

    def _take_unfinished(self) -> None:
        line, self._unfinished = self._unfinished, b""
        if line:
            self._take_lines(line, self._unfinished_since, in_bulk=False)

    def _take_lines(self, data: bytes, now: float, in_bulk: bool) -> None:
        text = without_colours(data.decode(errors="replace"))
        anchors = {anchor.decode() for anchor in _ANCHORS.possible_in(text.encode())}
        self._signs = [sign for sign in _ERROR_SIGNS if sign.anchor in anchors and sign.anchor in text]
        if in_bulk and not (self._signs or self._follows_an_error or _MAY_BE_AN_ERROR.search(data)):
            self._whole.append(Entry(now, logging.INFO, list(filter(None, text.splitlines())), is_bulk=True))
            return
        for line in text.split("\n"):
            line = line.strip("\0").rstrip()
            for piece in split_glued(line) if "\r" in line else [line]:  # Of a progress bar, the last state is kept.
                for part in _with_header_apart(piece):
                    if part.strip():
                        self._take_line(part, now)

    def _take_line(self, line: str, now: float) -> None:
        label = _RANK.match(line)
        text = line[label.end() :] if label else line
        error, belongs = self._error, self._is_in_a_marked_error or bool(label and label[1])
        self._last_line_at = now
        if error and len(error.lines) < _MOST_LINES and (not text or _goes_on(error, text, belongs)):
            error.lines.append(text)
            return
        self._end_error()
        level = max(level_number(level_in(split_head(text)[0])), logging.ERROR if self._is_error(text) else 0)
        if begins_traceback(text):
            self._error = Entry(now, logging.ERROR, [text], Traceback.beginning_with(text, 0))
        elif level >= logging.ERROR:
            self._error = Entry(now, level, [text])
        else:
            self._whole.append(Entry(now, level, [line]))
        self._follows_an_error = self._error is not None

    def _is_error(self, text: str) -> bool:
        is_the_rest_of_one = self._follows_an_error and _GOES_ON.match(text)
        return bool(is_the_rest_of_one or exception_in(text, must_be_sure=True) or any(signs_in(text, self._signs)))

    def _end_error(self) -> None:
        if self._error:
            self._whole.append(self._error)
            self._error = None


def _with_header_apart(line: str) -> list[str]:
    """A traceback may begin behind a print that didn't end its line."""
    before, header, after = line.rpartition(HEADER)
    is_glued = header and not after and before.strip() and not _RANK.match(before) and "Group" not in before
    return [before, header] if is_glued else [line]


def _goes_on(error: Entry, text: str, belongs: bool) -> bool:
    """`belongs` if it is known to be a line of some exception."""
    if not error.traceback:
        return bool(_GOES_ON.match(text)) and not begins_traceback(text)
    is_detail = bool(error.traceback.kind and _GOES_ON.match(text))
    return error.traceback.take(text, 0, belongs or is_detail)
