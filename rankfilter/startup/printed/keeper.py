"""Saves entries in a rank's files, and words those that a quiet rank shows."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, time

from rankfilter.signs.secrets import look_at_the_environment, scrub
from rankfilter.startup.printed.sorter import DRAWN, Entry
from rankfilter.write.format import bare_lines
from rankfilter.write.format.clock import timestamp
from rankfilter.write.format.json_formatter import JsonFormatter
from rankfilter.write.handlers.rank_file import RankFileHandler
from rankfilter.write.own_records import own_record
from rankfilter.write.stamps import Origin, stamp_of

_BETWEEN_STATES = 2.0  # Seconds.
_BYTES_AT_ONCE = 8192  # A file is rotated only between writes.


class Bars:
    """Lets a bar's state through every two seconds, at its end, and on both sides of a printed line.

    The Hugging Face Trainer prints its loss without the step, which only its bar has.
    """

    def __init__(self) -> None:
        self.held: list[Entry] = []  # The newest state, if it isn't saved yet. Any thread may pop it.
        self._last = ""  # The state that was saved last, unless a printed line has come since.
        self._due = 0.0  # The time from which the next one is saved.
        self._has_begun = False

    def thinned(self, entries: list[Entry]) -> list[Entry]:
        kept = []
        for entry in entries:
            logger, level, text, _ = entry
            if level == DRAWN:
                kept += self._take(logger, text)
                continue
            if self.held or self._last:
                kept += self.release()
                self._due, self._last = 0.0, ""
            kept.append(entry)
        return kept

    def _take(self, logger: str, state: str) -> list[Entry]:
        if not self._has_begun:  # The very first state says only that nothing is done yet.
            self._has_begun, self._due = True, monotonic() + _BETWEEN_STATES
        if state:
            self.held[:] = [(logger, logging.INFO, state, None)] if state != self._last else []
        return self.release() if self.is_due() or not state else []

    def is_due(self) -> bool:
        return bool(self.held) and monotonic() >= self._due

    def release(self) -> list[Entry]:
        with suppress(IndexError):
            state = self.held.pop()
            self._due, self._last = monotonic() + _BETWEEN_STATES, state[2]
            return [state]
        return []


class Keeper:
    """The files of one process, as it is now."""

    def __init__(self, files: Sequence[RankFileHandler], origin: Origin) -> None:
        self.files, self.origin, self._line = files, origin, bare_lines.BareLines(origin).line
        rank = origin["stamps"]["rank"]
        self.label = "" if rank is None else f"[rank{rank}]:"  # With a space, torch marks an uncaught exception.

    def save(self, entries: list[Entry]) -> bool:
        """Write them at once, so that they outlast a kill. Returns whether a file has them."""
        is_saved, now = False, timestamp(time())
        look_at_the_environment()
        for file in self.files:
            # To make a record would cost more than all the rest, so that is left to the lines and files that need one.
            is_plain = type(file.formatter) is JsonFormatter and file.formatter._has_its_defaults and not file.filters
            lines = ""
            for entry in entries:
                logger, level, text, traceback = entry
                if traceback or not is_plain or len(text) > bare_lines.LONGEST:
                    file._write_lines(lines, self.origin)
                    file.handle(record_of(entry))
                    lines = ""
                    continue
                lines += self._line(now, logger, level, text)
                if len(lines) > _BYTES_AT_ONCE:
                    file._write_lines(lines, self.origin)
                    lines = ""
            file._write_lines(lines, self.origin)
            is_saved = is_saved or not file._lost
        return is_saved

    def labelled(self, entries: list[Entry], least_level: int) -> str:
        """The lines of the entries from that level up, each behind the rank."""
        if not (texts := [text for _, level, text, _ in entries if level >= least_level]):
            return ""
        return self.label + "\n".join(map(scrub, texts)).replace("\n", f"\n{self.label}") + "\n"


def record_of(entry: Entry) -> logging.LogRecord:
    logger, level, text, traceback = entry
    record = own_record(level, traceback.headline() if traceback else text, logger)
    if traceback:
        fields = dict(traceback.fields())
        record.exc_text = fields["exc_info"]
        if traceback.kind:
            stamp_of(record)["exception"] = fields["exc_type"], fields["exc_message"]
    return record
