"""Sorts raw output into entries: ordinary lines, and errors with all the lines that belong to them."""

import logging
import re
from dataclasses import dataclass

from rankfilter.read.parse.prefixes import split_glued, without_colours
from rankfilter.read.parse.text import level_in, split_head
from rankfilter.read.parse.tracebacks import HEADER, Traceback, begins_traceback, exception_in
from rankfilter.read.record import level_number
from rankfilter.read.why.sign import ENDS, ERRORS, Meaning
from rankfilter.read.why.signs import SIGNS, signs_in

_TROUBLE = [s for s in SIGNS if s.meaning in (*ERRORS, *ENDS, Meaning.ENQUEUED, Meaning.ABSENT) and not s.exception]
_RANK = re.compile(r"\[rank\d+\]:( |$)?")
# What C, C++ and Rust libraries say besides the signs, and the headings that Python puts over a traceback.
_ERROR = re.compile(
    r"^terminate called|^Fatal Python error|^Exception (?:in|ignored)|^--- Logging error|^Segmentation fault|^Aborted\b"
    r"|[Aa]ssertion .*failed|[Cc]heck failed: |NCCL (?:WARN|ERROR)|\bCUDA (?:error|failure)|panicked at"
    r"|^(?:free|malloc|realloc|munmap_chunk)\(\): |^double free|^corrupted (?:size|double)|Sanitizer:|Caught signal \d"
    r"|^\*\*\* .{0,80} \*\*\*: terminated|(?:^|[:\]] )(?i:(?:fatal |internal )?error|fatal):"
)
_GOES_ON = re.compile(
    r"\s|frame #|Exception raised from|CUDA kernel errors|For debugging consider|Compile with `|Search for `|nccl\w+: "
    r"|Last error:|(?:Current t|T)hread 0x|Stack \(most|Extension modules|Python runtime|C\+\+ CapturedTraceback|#\d+ "
)
_ERROR_WAIT = 0.2  # Seconds of quiet after which an error counts as whole.
_LINE_WAIT = 2.0  # The same for a line without an end, counted from its start.
_LONGEST_LINE, _MOST_LINES = 100_000, 1_000


@dataclass
class Entry:
    time: float
    level: int
    lines: list[str]
    traceback: Traceback | None = None


class Sorter:
    def __init__(self) -> None:
        self._unfinished, self._unfinished_since = b"", 0.0
        self._error: Entry | None = None
        self._last_line_at = 0.0
        self._whole: list[Entry] = []

    def take(self, data: bytes, now: float) -> None:
        """`now` is when it was written."""
        *lines, rest = (self._unfinished + data).split(b"\n")
        if lines or not self._unfinished:
            self._unfinished_since = now
        self._unfinished = rest
        for line in lines:
            self._take_line(line, now)

    def entries(self, now: float, is_last: bool) -> list[Entry]:
        """Those that are whole by now."""
        is_overdue = now - self._unfinished_since > _LINE_WAIT or len(self._unfinished) > _LONGEST_LINE
        if self._unfinished and (is_last or is_overdue):
            line, self._unfinished = self._unfinished, b""
            self._take_line(line, self._unfinished_since)
        if self._error:
            is_cut_short = self._error.traceback and not self._error.traceback.kind
            if is_last or now - self._last_line_at > (_LINE_WAIT if is_cut_short else _ERROR_WAIT):
                self._end_error()
        whole, self._whole = self._whole, []
        return whole

    def _take_line(self, raw: bytes, now: float) -> None:
        line = without_colours(raw.decode(errors="replace")).strip("\0").rstrip()
        # Of a progress bar, only its last state is kept.
        for piece in split_glued(line) if "\r" in line else [line]:
            before, header, after = piece.rpartition(HEADER)
            is_glued = header and not after and before.strip() and not _RANK.match(before) and "Group" not in before
            for text in [before, header] if is_glued else [piece]:
                if text.strip():
                    self._take_text(text, now)

    def _take_text(self, line: str, now: float) -> None:
        label = _RANK.match(line)
        text = line[label.end() :] if label else line
        error = self._error
        if error and len(error.lines) < _MOST_LINES and (not text or _goes_on(error, text, bool(label and label[1]))):
            error.lines.append(text)
            self._last_line_at = now
            return
        self._end_error()
        if begins_traceback(text):
            self._error = Entry(now, logging.ERROR, [text], Traceback.beginning_with(text, 0))
        elif (level := _level_of(text)) >= logging.ERROR:
            self._error = Entry(now, level, [text])
        else:
            self._whole.append(Entry(now, level, [line]))
        self._last_line_at = now

    def _end_error(self) -> None:
        if self._error:
            self._whole.append(self._error)
            self._error = None


def _goes_on(error: Entry, text: str, from_hook: bool) -> bool:
    if not error.traceback:
        return bool(_GOES_ON.match(text)) and not begins_traceback(text)
    is_detail = bool(error.traceback.kind and _GOES_ON.match(text))
    return error.traceback.take(text, 0, from_hook or is_detail)


def _level_of(text: str) -> int:
    level = level_number(level_in(split_head(text)[0]))
    is_error = _ERROR.search(text, 0, 2000) or exception_in(text, must_be_sure=True) or any(signs_in(text, _TROUBLE))
    return max(level, logging.ERROR) if is_error else level
