"""`emit`: an event goes whole into the rank's file, and in brief to the other handlers."""

import base64
import copy
import datetime
import functools
import json
import logging
import math
import sys
from typing import Any

from rankfilter.events.kinds import BUILT_IN, Event, WeightChecksum
from rankfilter.process.notices import warn
from rankfilter.schema import EVENTS_LOGGER
from rankfilter.write import gate
from rankfilter.write.format.values import jsonable, text_of
from rankfilter.write.own_records import for_any_format, own_record

_SHORT = 120  # Characters.


def emit(event: Event) -> None:
    """Log `event` at INFO, with its type in the field ``event`` and its fields under ``event_data``.

    It reaches the rank's file whatever the levels, and is never cut. The console gets one short line, without the data.
    """
    if not isinstance(event, Event) or _lacks_its_decorator(type(event)):
        raise TypeError(f"emit: expected a frozen dataclass that derives from Event, got a {type(event).__name__}")
    name, data = type(event).__name__, _data_of(event)
    fields = data.items() if isinstance(data, dict) else ()
    message = " ".join([name, *(f"{key}={value}" for key, value in fields if isinstance(value, int | float | str))])
    record = own_record(logging.INFO, message[:_SHORT], EVENTS_LOGGER, event=name, event_data=data)
    for base in BUILT_IN:
        if isinstance(event, base) and type(event) is not base:
            record.event_base = base.__name__  # So that it is checked where its own class isn't imported.
    caller = sys._getframe(1)
    record.pathname, record.lineno, record.funcName = caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name
    is_saved = gate.file_data(record, "event_data")
    brief = copy.copy(record)
    if is_saved:
        del vars(brief)["event_data"]
    elif len(json.dumps(data)) > 2 * _SHORT:
        del vars(brief)["event_data"]
        _warn_once()
    if logging.getLogger(EVENTS_LOGGER).isEnabledFor(logging.INFO):
        gate.submit(for_any_format(brief), to_files=False)


def _lacks_its_decorator(kind: type) -> bool:
    """Without ``@dataclass``, what the class annotates are no fields, and would be left out."""
    return "__dataclass_fields__" not in vars(kind) and bool(getattr(kind, "__annotations__", None))


def _data_of(event: Event) -> Any:
    data = jsonable(event, _simplified, math.inf)
    if isinstance(event, WeightChecksum):  # A tensor may be named like a secret, but its hash must be kept.
        data["checksums"] = {jsonable(str(name)): jsonable(value) for name, value in event.checksums.items()}
    return _without_long_ints(data)


def _without_long_ints(value: Any) -> Any:
    """Most parsers make a float of an integer over 64 bits, so those are written as text."""
    if type(value) is dict:
        return {key: item if type(item) is str else _without_long_ints(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_without_long_ints, value))
    return str(value) if type(value) is int and not -(1 << 63) <= value < 1 << 64 else value


def _simplified(value: object) -> object:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else text_of(value)


@functools.cache
def _warn_once() -> None:
    warn("an event's data is too long for the console, and this rank has no file; pass log_dir to configure()")
