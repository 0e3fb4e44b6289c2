"""What both handlers share: they never raise, say once that they can't write, and count what was lost."""

import logging
import sys
import weakref
from typing import Any

from rankfilter.schema import OWN_LOGGER
from rankfilter.write.streams import write_line
from rankfilter.write.values import text_of

_sinks: "weakref.WeakSet[Sink]" = weakref.WeakSet()


def own_record(level: int, message: str, logger: str = OWN_LOGGER, /, **fields: Any) -> logging.LogRecord:
    """A record of rankfilter's own, for one handler. It passes through no logger."""
    record = logging.LogRecord(logger, level, __file__, 0, message, (), None)
    vars(record).update(fields)
    return record


def warn(text: str) -> bool:
    """Say something about logging itself, on stderr. Returns whether that worked."""
    try:
        write_line(sys.stderr, f"rankfilter: {text}\n")
    except Exception:
        return False
    return True


class Sink(logging.Handler):
    """A handler that outlasts failures of its formatter and its destination."""

    _safe_formatter: type[logging.Formatter]

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self._lost = 0
        self._causes: set[str] = set()
        _sinks.add(self)

    def handle(self, record: logging.LogRecord) -> bool:
        """As the base class's, but only the write is locked: one lock inside another can deadlock a signal handler."""
        if self.filters:
            verdict = self.filter(record)
            if not verdict:
                return False
            record = verdict if isinstance(verdict, logging.LogRecord) else record
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(record, self._line(record))
        except Exception as error:
            self._lost += 1
            self._report(error)
        else:
            if self._lost:
                lost, self._lost = self._lost, 0
                self._note(logging.WARNING, f"writing resumed; {lost} records could not be written", lost=lost)

    def _note(self, level: int, message: str, **fields: Any) -> None:
        """Write a record of rankfilter's own here, whatever the handler's level and filters."""
        self.emit(own_record(level, message, **fields))

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record) + "\n"
        except Exception:  # Someone else's formatter; ours never raise.
            return self._safe_formatter().format(record) + "\n"

    def _report(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or text_of(error)
        if cause in self._causes or len(self._causes) > 20:
            return
        self._causes.add(cause)
        text = f"cannot write to {self._destination()}: {cause}; carrying on, and resuming when possible"
        if not warn(text) and not getattr(self, "all_ranks", False):
            for sink in list(_sinks):  # The console itself is gone, so the rank's files are told.
                if getattr(sink, "all_ranks", False):
                    sink._note(logging.WARNING, text)

    def _write(self, record: logging.LogRecord, line: str) -> None:
        raise NotImplementedError

    def _destination(self) -> str:
        raise NotImplementedError
