"""Decides whether a line belongs to the record before it. On a console, much can come between a traceback's lines."""

import re
from dataclasses import dataclass, field

from rankfilter.read.parse.tracebacks import HEADER, Traceback, exception_in, is_frame, is_sure
from rankfilter.read.progress import has_loss, step_in_text
from rankfilter.read.record import Record
from rankfilter.signs.table import signs_in

_PATIENCE = 50  # Other lines in a row, after which a traceback counts as cut short.
_ZEROS = str.maketrans("123456789", "000000000")
_SOURCE_LINE = "    "
_END_OF_A_LABEL = re.compile(r"(?:r?a?n?k?\d*\])?: ")  # Of `[rank12]: `.


@dataclass(slots=True)
class OpenRecord:
    """A writer's latest record, which further lines may add to."""

    record: Record
    traceback: Traceback | None = None
    margins: tuple[str, ...] = ()  # What stood before the traceback's header. A logger may repeat it on each line.
    plain: list[Record] | None = None  # For frames without a header: their records, in case no exception follows.
    last_line: int = 0  # The number of the last line that was added.
    backlog: list[str] = field(default_factory=list)
    interruptions: int = 0  # The lines since then that were someone's prints.

    def take(self, text: str, number: int, from_hook: bool) -> bool:
        """Add the line to the traceback, if it belongs there."""
        assert self.traceback
        if not (text := self._without_margin(text)):
            return True
        if self.traceback.kind and has_loss(text) and step_in_text(text) is not None:
            return False  # A print that had waited in a buffer, with a label like the hook's.
        is_in_doubt = not from_hook and (self.interruptions or (self.plain and not self.traceback.kind))
        if is_in_doubt and not (is_frame(text) or text.startswith(_SOURCE_LINE) or is_sure(text)):
            return False
        if not self.traceback.take(text, number, from_hook):
            return False
        self.last_line, self.interruptions = number, 0
        return True

    def waits_for_more(self) -> bool:
        """Whether it stays open while other lines come. A print such as `Epoch: 3` can look like its exception."""
        if not self.traceback or self.plain or self.interruptions >= _PATIENCE:
            return False
        return not self.traceback.kind or self.traceback.may_end_in_a_print

    def print_shown_by(self, text: str) -> Record | None:
        """If the frames go on with this line, what was taken for the exception was a print. That is taken out."""
        traceback = self.traceback
        if not (traceback and traceback.may_end_in_a_print):
            return None
        text = self._without_margin(text)
        is_source = text.startswith(_SOURCE_LINE) and is_frame(traceback.lines[-2])
        if not (is_frame(text) or is_source or is_sure(text)):
            return None
        self.traceback = traceback.with_lines(traceback.lines[:-1], self.last_line)
        return self.record._replace(level="", logger="", message=traceback.lines[-1], line=self.last_line)

    def takes_the_rest_of_its_line(self, text: str) -> bool:
        """srun may cut a line in two. The pieces are joined only if together they say more than apart."""
        if self.traceback and not self.traceback.kind and (label := _END_OF_A_LABEL.match(text)):
            return self.take(text[label.end() :], self.last_line, from_hook=True)
        if not self.traceback or self.interruptions:
            return False
        *earlier, start = self.traceback.lines
        # The space at which it was cut may be lost.
        whole = next((own for own in (start + text, f"{start} {text}") if _says_more(own, start, text)), None)
        if whole is None:
            return False
        self.traceback = self.traceback.with_lines([*earlier, whole], self.last_line)
        return True

    def records(self) -> list[Record]:
        """What it comes to, once nothing more is added."""
        record, traceback = self.record, self.traceback
        if traceback and self.plain and not traceback.kind:
            return self.plain
        if traceback:
            record = record._replace(fields=traceback.fields())
            if not record.message:  # No log line introduced it.
                record = record._replace(message=traceback.headline(), line=traceback.exception_line or record.line)
        if self.backlog:
            record = record._replace(fields=(("backlog", self.backlog), *record.fields))
        return [record]

    def _without_margin(self, text: str) -> str:
        for margin in self.margins:
            if text[: len(margin)].ljust(len(margin)).translate(_ZEROS) == margin:
                return text[len(margin) :]
        return text


def margins_of(line: str, message: str) -> tuple[str, ...]:
    """For a line that ends in a traceback's header: all that stands before that, and the line's head alone."""
    margins = (line.removesuffix(HEADER), line.removesuffix(message) if line.endswith(message) else "")
    return tuple(margin.translate(_ZEROS) for margin in margins if margin.strip())


def _says_more(whole: str, start: str, rest: str) -> bool:
    """Whether the two pieces together make a frame, an exception or a sign that they don't make apart."""
    if is_frame(whole) and not is_frame(start):
        return True
    if not exception_in(whole):
        return False
    if not is_sure(start):
        return is_sure(whole) and ":" not in start
    is_cut_at_the_colon = start.endswith(":") or rest.startswith(":")
    is_new = not any(signs_in(start)) and (is_cut_at_the_colon or not any(signs_in(rest)))
    return is_new and any(signs_in(whole))
