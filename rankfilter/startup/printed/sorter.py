"""Cuts what one writer prints into entries: lines, errors with all the lines that belong to them, and bars' states."""

import re
from dataclasses import dataclass
from logging import ERROR

from rankfilter.read.parse.tracebacks import CHAINED, HEADER, Traceback, begins_traceback
from rankfilter.signs.colours import without_colours
from rankfilter.startup.printed.levels import level_of

# The logger, the level, the text and its traceback. A plain tuple, since there is one for each print.
Entry = tuple[str, int, str, Traceback | None]

DRAWN = 0  # The level of text that is drawn over, as a bar's state is. Without a text, it says that the state stays.

_TORCHS_LABEL = re.compile(r"\[rank\d+\]:( |$)?")  # With the space, it marks a line of an uncaught exception.
_REST_OF_AN_ERROR = re.compile(
    r"\s|frame #|Exception raised from|CUDA kernel errors|For debugging consider|Compile with `|Search for `|nccl\w+: "
    r"|Last error:|(?:Current t|T)hread 0x|Stack \(most|Extension modules|Python runtime|C\+\+ CapturedTraceback|#\d+ "
    f"|{'|'.join(CHAINED)}"
)
_CURSOR_UP = re.compile(r"\x1b\[1?A")
_ERASE_LINE = "\x1b[2K"
_REST_OF_A_KEY = re.compile(r"\s*(?:[A-Za-z0-9+/=]+|-----END [A-Z ]+-----)")
_LONGEST_LINE, _MOST_LINES = 100_000, 1_000


@dataclass(slots=True)
class _Error:
    level: int
    lines: list[str]
    traceback: Traceback | None


class Sorter:
    """With `sees_each_write`, a text is one call of `write`, and all the rest of a print belongs to an error in it."""

    def __init__(self, logger: str, sees_each_write: bool) -> None:
        self.logger, self._sees_each_write = logger, sees_each_write
        self.unfinished = ""  # The line that has no end yet. It begins with a carriage return if it is a drawing.
        self._entries: list[Entry] = []
        self._error: _Error | None = None
        self._follows_an_error = False  # An indented line is then the rest of that error.
        self._is_in_an_errors_print = False  # The call of `print` in which an error began has not ended.
        self._follows_a_drawing = False  # A blank line then says that the drawing stays.
        self._is_in_a_key = False  # Between the first and the last line of a private key.

    def take(self, text: str, more_follows: bool = False) -> list[Entry]:
        """The entries that are whole with this text. With `more_follows`, the print goes on after it."""
        if "\n" not in text and "\r" not in text and len(self.unfinished) < _LONGEST_LINE:
            self.unfinished += text
            return []
        if _ERASE_LINE in text and "\r" in text and not text.endswith("\n"):
            return self._take_a_frame(text)
        began_earlier = self._is_in_an_errors_print
        lines = (self.unfinished + text).split("\n")
        rest = lines.pop()
        for line in lines:
            self._take_line(line)
        self.unfinished = rest and self._what_stays_of(rest)
        if (self._error or self._is_in_an_errors_print) and not more_follows:
            # A print writes its last newline apart. Some programs write it before the next line instead.
            is_in_a_line = self.unfinished[:1] not in ("", "\r")
            if began_earlier or not is_in_a_line:
                self._end_the_print()
        entries, self._entries = self._entries, []
        return entries

    def flush(self) -> list[Entry]:
        """A flush ends a drawing."""
        if self.unfinished.startswith("\r"):
            self._take_drawing(self.unfinished[1:])
            self.unfinished = ""
        return self._whole_entries()

    def has_begun_an_error(self) -> bool:
        """Whether the unfinished line is the first of one."""
        return self._error is None and level_of(without_colours(self.unfinished[:200])) >= ERROR

    def finish(self) -> list[Entry]:
        """Whatever still waits for its end."""
        self._take_line(self.unfinished)
        self._end_error()
        self.unfinished, self._is_in_an_errors_print = "", False
        return self._whole_entries()

    def is_waiting(self) -> bool:
        return bool(self.unfinished or self._error)

    def _whole_entries(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        return entries

    def _what_stays_of(self, unfinished: str) -> str:
        if "\r" in unfinished:
            *drawings, rest = unfinished.split("\r")
            for drawing in drawings:
                self._take_drawing(drawing)
            unfinished = "\r" + rest
        if len(unfinished) < _LONGEST_LINE:
            return unfinished
        self._take_line(unfinished)
        return ""

    def _take_a_frame(self, text: str) -> list[Entry]:
        """rich goes up over its last frame, writes what was printed meanwhile, and then as many rows as it went up."""
        *printed, frame = text.split("\n", max(0, text.count("\n") - text.count("\x1b[1A")))
        entries = self.take("".join(f"{line}\n" for line in printed))
        self._take_drawing(frame.replace("\r", ""))
        return entries + self._whole_entries()

    def _last_version_of(self, line: str) -> str:
        """A bar's earlier states are not worth saving, since the line ends with its last."""
        versions = [text for text in without_colours(line).split("\r") if text.strip()] or [""]
        for text in versions[:-1]:
            if "%|" not in text:
                self._take_drawing(text)
        return versions[-1]

    def _take_drawing(self, drawing: str) -> None:
        text = without_colours(drawing)
        if not text.strip():
            self._take_blank(drawing, ends_a_drawing=bool(text))  # A bar wipes itself out with spaces.
        elif "%|" not in text and level_of(text) >= ERROR:
            self._take_line(text)
        else:
            self._entries.append((self.logger, DRAWN, text.rstrip(), None))
            self._follows_a_drawing = True

    def _take_blank(self, line: str, ends_a_drawing: bool) -> None:
        """After a move of the cursor, a newline only leads to the next of several bars."""
        if _CURSOR_UP.search(line):
            self._follows_a_drawing = False
        elif self._follows_a_drawing and ends_a_drawing:
            self._entries.append((self.logger, DRAWN, "", None))
            self._follows_a_drawing = False

    def _take_line(self, raw: str) -> None:
        line = self._last_version_of(raw) if "\r" in raw else raw
        line = (without_colours(line) if "\x1b" in line else line).rstrip()
        if not line:
            self._take_blank(raw, ends_a_drawing=True)
            return
        # Only the first line of a private key can be known and scrubbed, so the others are left out.
        if self._is_in_a_key and _REST_OF_A_KEY.fullmatch(line):
            self._is_in_a_key = "-----END" not in line
            return
        self._is_in_a_key = "PRIVATE KEY-----" in line and "-----END" not in line
        label = _TORCHS_LABEL.match(line) if line[0] == "[" else None
        text = line[label.end() :] if label else line
        if self._error and self._goes_on(self._error, text, self._is_in_an_errors_print or bool(label and label[1])):
            return
        level = level_of(text)
        if level < ERROR and not (self._is_in_an_errors_print or (self._follows_an_error and _is_a_rest(text))):
            self._entries.append((self.logger, level, line, None))
            self._follows_an_error = False
        else:
            self._begin_error(max(level, ERROR), text)

    def _begin_error(self, level: int, text: str) -> None:
        is_a_traceback = begins_traceback(text)
        if not is_a_traceback and text.endswith(HEADER):  # It is glued to a print that didn't end its line.
            before, text, is_a_traceback = text.removesuffix(HEADER).rstrip(), HEADER, True
            if before:
                self._entries.append((self.logger, level_of(before), before, None))
        self._error = _Error(level, [text], Traceback.beginning_with(text, 0) if is_a_traceback else None)
        self._follows_an_error, self._is_in_an_errors_print = True, self._sees_each_write

    def _goes_on(self, error: _Error, text: str, surely_belongs: bool) -> bool:
        """Add the line to the error, or else end that."""
        if not text:
            return True
        if len(error.lines) >= _MOST_LINES:
            belongs = False
        elif error.traceback:
            belongs = error.traceback.take(text, 0, surely_belongs or bool(error.traceback.kind and _is_a_rest(text)))
        else:
            belongs = (surely_belongs or _is_a_rest(text)) and not begins_traceback(text)
        if belongs:
            error.lines.append(text)
        else:
            self._end_error()
        return belongs

    def _end_the_print(self) -> None:
        """A traceback that is written line by line still waits for its exception."""
        self._is_in_an_errors_print = False
        if self._error and not (self._error.traceback and not self._error.traceback.kind):
            self._end_error()

    def _end_error(self) -> None:
        if error := self._error:
            self._entries.append((self.logger, error.level, "\n".join(error.lines), error.traceback))
            self._error = None


def _is_a_rest(text: str) -> bool:
    return _REST_OF_AN_ERROR.match(text) is not None
