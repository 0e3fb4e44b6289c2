"""What loguru would write to the console becomes a record instead. Its other sinks are left alone.

This reads private attributes of loguru's handlers. The public way, removing the sink and adding ours, lasts only
until the program's own ``logger.remove()`` and ``logger.add(sys.stderr)``.
"""

import logging
import math
import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.process.streams import is_standard_stream
from rankfilter.write import destinations, gate
from rankfilter.write.format.fields import add_without_clash
from rankfilter.write.stamps import RECORD_ATTRIBUTES, copy_of, in_flight

private_loggers: list[Any] = []
_thread = threading.local()


def is_logger(value: object) -> bool:
    """Whether `value` is a loguru logger."""
    return any(kind.__module__.startswith("loguru.") and kind.__name__ == "Logger" for kind in type(value).__mro__)


def start(patches: Patches, choice: object) -> None:
    """Capture the global logger, and `choice` too if it is a logger."""
    if is_logger(choice) and choice not in private_loggers:
        private_loggers.append(choice)

    def adapt(loguru: Any) -> None:
        for handler in loguru.logger._core.handlers.values():  # Fails here, if at all, and not while logging.
            _ = handler._filter, handler._sink, handler._enqueue
        patches.wrap(loguru._handler.Handler, "emit", lambda *call: _emit(loguru.logger, *call))

    after_import(patches, "loguru", adapt)


class _Sink(destinations.CapturedConsole):
    """One of loguru's console sinks as a handler, so that its stream and its masks count as any handler's do."""

    def __init__(self, handler: Any, entry: dict[str, Any], emit: Callable[[Any, dict[str, Any]], None]) -> None:
        super().__init__(handler._sink._stream)
        self._handler, self._entry, self._emit = handler, entry, emit
        self.text = self._text_for(handler, {**entry, "exception": None})  # Empty if the sink refuses the entry.
        vars(self)["format"] = partial(self._format)  # As a partial, it counts as the program's own code.

    def _format(self, record: logging.LogRecord) -> str:
        if (trip := in_flight.trip_of(record)) and record.msg is trip.record.msg:
            return self.text
        entry = {**self._entry, "message": record.getMessage(), "exception": None, "extra": dict(self._entry["extra"])}
        return self._text_for(copy_of(self._handler, {"_filter": None}), entry)

    def _text_for(self, handler: Any, entry: dict[str, Any]) -> str:
        texts: list[str] = []
        self._emit(copy_of(handler, {"_sink": SimpleNamespace(write=texts.append), "_enqueue": False}), entry)
        return "".join(texts).removesuffix("\n")


def _emit(global_logger: Any, emit: Any, handler: Any, entry: dict[str, Any], *options: Any) -> None:
    if getattr(_thread, "is_forwarding", False):
        return  # The program hands logging's records to loguru, and this one has just come from there.
    consoles = _consoles_beside(handler, global_logger)
    if handler not in consoles:
        emit(handler, entry, *options)
    elif handler is consoles[0]:  # loguru calls each of them, and one record serves them all.
        sinks = [_Sink(console, entry, lambda *call: emit(*call, *options)) for console in consoles]
        sinks = [sink for sink in sinks if sink.text]
        if (trip := in_flight.trip) and trip.is_listening:  # A handler has passed a record of logging's on.
            for step in trip.add(sinks, trip.record):
                step.handle(trip.record)
        elif sinks:
            _forward(entry, sinks)


def _consoles_beside(handler: Any, global_logger: Any) -> list[Any]:
    """The console handlers of the logger that has this handler. There are none if that logger isn't captured."""
    for logger in (global_logger, *private_loggers):
        handlers = list(logger._core.handlers.values())
        if handler in handlers:
            return [one for one in handlers if is_standard_stream(getattr(one._sink, "_stream", None))]
    return []


def _has_our_default_level(logger: logging.Logger) -> bool:
    """Nobody has chosen that level, so it must not hide a line that loguru would show."""
    managed = destinations.managed
    return managed.is_in_effect() and managed.asked_level == math.inf and logger.getEffectiveLevel() == managed.level


def _forward(entry: dict[str, Any], sinks: list[_Sink]) -> None:
    logger, level = logging.getLogger(entry["name"] or "loguru"), entry["level"]
    if destinations.main_consoles() and not (logger.isEnabledFor(level.no) or _has_our_default_level(logger)):
        return
    error: Any = entry["exception"] and tuple(entry["exception"])
    where = entry["file"].path, entry["line"]
    record = logger.makeRecord(logger.name, level.no, *where, entry["message"], (), error, entry["function"])
    # As `extra`, a field would raise if the program's record factory has set one of the same name.
    add_without_clash(vars(record), entry["extra"], RECORD_ATTRIBUTES)
    record.levelname = level.name
    _thread.is_forwarding = True
    try:
        gate.submit(record, captured=True, through=sinks)
    finally:
        _thread.is_forwarding = False
