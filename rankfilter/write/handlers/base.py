"""What both handlers share: they never raise, say once that they can't write, and count what was lost."""

import logging
import weakref
from typing import Any

from rankfilter.process import dynamo, lifetime
from rankfilter.process.notices import warn
from rankfilter.signs import secrets
from rankfilter.write.format.values import text_of
from rankfilter.write.own_code import OWN_CLASSES
from rankfilter.write.own_records import own_record

open_files: "weakref.WeakSet[OwnHandler]" = weakref.WeakSet()
_handlers: "weakref.WeakSet[OwnHandler]" = weakref.WeakSet()


class OwnHandler(logging.Handler):
    """A handler that outlasts failures of its formatter and its destination."""

    lock: Any
    follow_masks, all_ranks = True, False
    _safe_formatter: type[logging.Formatter]

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self._lost = 0
        self._causes: set[str] = set()
        _handlers.add(self)
        dynamo.apply()

    @dynamo.keep_out_of
    def handle(self, record: logging.LogRecord) -> bool:
        """As the base class's, but only the write is locked: one lock inside another can deadlock a signal handler."""
        if self.filters:
            answer = self.filter(record)
            if not answer:
                return False
            record = answer if isinstance(answer, logging.LogRecord) else record
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord, line: str | None = None, stream: Any = None) -> None:
        """`line` is what a formatter of the program's has made of it. `stream` takes the place of a console's own."""
        try:
            self._write(record, self._line(record, line), stream)
        except Exception as error:
            self._lose(1)
            self._report(error)
            return
        if self._lost:
            self._note_that_it_resumed()

    def _note_that_it_resumed(self) -> None:
        if lost := self._take_lost():
            text = f"writing resumed; {lost} records could not be written"
            if not self._note(logging.WARNING, text, lost=lost):
                self._lose(lost)

    def _lose(self, count: int) -> None:
        with self.lock:
            self._lost += count
        lifetime.watch_childs_exit()

    def _take_lost(self) -> int:
        with self.lock:
            lost, self._lost = self._lost, 0
        return lost

    def _note(self, level: int, message: str, **fields: Any) -> bool:
        """Write a record of rankfilter's own here, whatever the handler's level and filters. False if that fails."""
        record = own_record(level, message, **fields)
        try:
            self._write(record, self._line(record))
        except Exception as error:
            self._report(error)
            return False
        return True

    def _line(self, record: logging.LogRecord, line: str | None = None) -> str:
        try:
            line = self.format(record) if line is None else line
            if type(self.formatter) not in OWN_CLASSES:  # Ours scrub each value.
                secrets.look_at_the_environment()
                line = secrets.scrub(line)
            return line + "\n"
        except Exception:  # Someone else's formatter; ours never raise.
            return self._safe_formatter().format(record) + "\n"

    def _report(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or text_of(error)
        if cause in self._causes or len(self._causes) > 20:
            return
        self._causes.add(cause)
        text = f"cannot write to {self._destination()}: {cause}; carrying on, and resuming when possible"
        if not warn(text) and not self.all_ranks:
            for handler in list(_handlers):  # The console itself is gone, so the rank's files are told.
                if handler.all_ranks:
                    handler._note(logging.WARNING, text)

    def _write(self, record: logging.LogRecord, line: str, stream: Any = None) -> None:
        raise NotImplementedError

    def _destination(self) -> str:
        raise NotImplementedError


def _count_at_exit() -> None:
    """Where writing never resumed, this is the last chance to say how much is missing."""
    for handler in list(_handlers):
        if lost := handler._take_lost():
            text = f"{lost} records could not be written to {handler._destination()}"
            if not handler._note(logging.WARNING, text, lost=lost):
                warn(text)


def _after_fork() -> None:
    for handler in _handlers:
        handler._lost = 0  # The parent will say those.


lifetime.at_exit[lifetime.Stage.LOSSES].append(_count_at_exit)
lifetime.after_fork_in_child.append(_after_fork)
