"""A record's texts, and a line that the program's code has made of them."""

import copy
import functools
import json
import logging
import math
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankfilter.write.filter.backlog import Entries
from rankfilter.write.format.fields import message_fields, user_fields
from rankfilter.write.format.message import exc_info_of, exc_text_of, message_of, traceback_of
from rankfilter.write.format.values import jsonable, text_of
from rankfilter.write.own_code import library_of
from rankfilter.write.stamps import STAMP, copy_of, uncounted_stamp_of

HEADER = "Traceback (most recent call last):"
_HEADER = re.compile(r"(?:  \+ Exception Group )?Traceback \(most recent call last\)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NUMBERS = frozenset({int, bool, type(None)})
_format_exception = functools.partial(logging.Formatter.formatException, logging.Formatter())


class Texts:
    """All that a record says, as it is now. The program's code may change the record afterwards."""

    message: str
    trace: str

    def __init__(self, record: logging.LogRecord, logged: "Texts | None" = None) -> None:
        dict_message = message_fields(record) if type(record.msg) is not str else {}
        self.message = text_of(dict_message.pop("message", "")) if dict_message else message_of(record)
        self.fields_of_the_message = dict_message.keys()
        self.fields, has_texts = {}, False
        extra = user_fields(record) | dict_message
        if record.stack_info:
            extra["stack_info"] = record.stack_info
        for name, value in extra.items():
            if type(value) in _NUMBERS or (type(value) is float and math.isfinite(value)):
                self.fields[name] = value
            elif not isinstance(value, Entries):  # A backlog is masked already.
                self.fields[name], has_texts = jsonable(value), True
        self.exc_info = exc_info_of(record)
        self.trace = text_of(text) if (text := exc_text_of(record)) else ""
        if self.exc_info and not self.trace:
            is_same = logged and logged.exc_info and logged.exc_info[1] is self.exc_info[1]
            self.trace = logged.trace if logged and is_same else traceback_of(self.exc_info, _format_exception)
        elif logged and logged.trace and not self.trace:  # A QueueHandler joins message and traceback.
            self.message, self.trace = _split(self.message)
        self.is_only_a_message = not (self.trace or has_texts)  # Numbers aside.


class Line:
    """What a filter, a formatter or a stream of the program's made of the texts that it was `given`."""

    def __init__(
        self,
        handler: logging.Handler | None,
        given: Texts,
        text: str,
        *,
        ask: Callable[[str], str | None] | None = None,
        record: logging.LogRecord | None = None,
        filtered: Texts | None = None,
    ) -> None:
        self.record = record  # With `ask`, for a formatter's line. `filtered` is for a filter's.
        self.handler, self.given, self.ask, self.filtered = handler, given, ask, filtered
        self.text = self._readable = _COLOUR.sub("", text) if "\x1b" in text else text
        self._values = None if filtered else _values_of_json(self.text)
        self.is_json = self._values is not None
        if self._values:
            self._readable = "\n".join([*self._values, self.text])
        self.holds_its_message = self.holds(given.message)

    @property
    def message(self) -> str:
        """The line, less its traceback."""
        if self.filtered:
            return self.filtered.message
        return (_split(self.text)[0] if self.given.trace and not self.is_json else self.text).rstrip("\r\n")

    def holds(self, text: str) -> bool:
        return bool(self._values and text in self._values) or holds(self._readable, text)

    def trace(self, logged: Texts) -> str:
        """Its own version of the traceback. Empty if it leaves that out, or shows only the exception's text, whole."""
        if self.filtered:
            return self.filtered.trace
        parts = [part.replace(self.given.message, "", 1) for part in self._values or [self.text]]
        if theirs := next(filter(None, (_split(part)[1] for part in parts)), ""):
            return theirs
        if not logged.exc_info:
            return ""
        name, text = type(logged.exc_info[1]).__name__, text_of(logged.exc_info[1])
        words = {name, *re.findall(r"\w{4,}|[A-Za-z]{3}\b", text)}
        part = next((part for part in parts if not words.isdisjoint(re.findall(r"\w+", part))), None)
        if part is None or self.holds(text):
            return ""
        return f"{frames_and_type(logged)}: {part.rpartition(f'{name}: ')[2].strip()}"

    def reads(self, fields: list[Any]) -> bool:
        """Whether the formatter uses one of these fields by its name. structlog's are made to show them all."""
        if self.handler is None or self.record is None:
            return False
        if library_of(self.handler.formatter) == "structlog":
            return True
        without = copy_of(self.record)
        for name in fields:
            vars(without).pop(name, None)
        lines = (_dry_run(self.handler, record, {}) for record in (self.record, without))
        return len({line and re.sub(r"\d+", "", line) for line in lines}) > 1  # It may count, or read the clock.

    def ask_about_a_trace(self, trace: str) -> str | None:
        """What the formatter would make of this traceback, if it were a message."""
        answer = self.ask(trace) if self.ask else None
        if not answer:
            return answer
        if holds(answer, trace):
            return trace
        return _split(answer)[1] or answer


def line_of(handler: logging.Handler, record: logging.LogRecord, given: Texts, text: str | None) -> Line | None:
    """A formatter's line. Without `text`, it is asked what it would make of the record. None if it fails."""
    ask = functools.partial(_ask, handler, record)
    if text is None:
        text = _dry_run(handler, record, {}) or ask(given.message)
    return None if text is None else Line(handler, given, text, ask=ask, record=record)


def _ask(handler: logging.Handler, record: logging.LogRecord, message: str) -> str | None:
    """What the handler's formatter would make of another message."""
    changes = {"msg": message, "args": (), "exc_info": None, "exc_text": None, "stack_info": None}
    answer = _dry_run(handler, record, changes)
    if not answer:
        return answer
    is_whole_in_json = message in (_values_of_json(answer) or ())
    return _COLOUR.sub("", message if is_whole_in_json else answer)


def _dry_run(handler: logging.Handler, record: logging.LogRecord, changes: dict[str, Any]) -> str | None:
    """It is made with copies, since a formatter may change the record or count its calls."""
    try:
        record = copy_of(record, changes)
        if changes:
            vars(record).pop("_logger", None)  # With that, structlog expects the message to be a dict.
        vars(record)[STAMP] = uncounted_stamp_of(record)  # Our own formatters mustn't count it either.
        return text_of(copy_of(handler, {"formatter": copy.copy(handler.formatter)}).format(record))
    except Exception:
        return None


def holds(line: str, text: str) -> bool:
    """Whether `line` has all of `text`. Colours and the amount of white space make no difference."""
    return text in line or _plain(text) in _plain(line)


def _plain(text: str) -> str:
    return text.strip() if text.isprintable() and "  " not in text else " ".join(_COLOUR.sub("", text).split())


def texts_in(value: object, name: object = "") -> list[tuple[Any, str]]:
    """The texts in a value that is fit for JSON, a dict's keys too, each with the key that it stands under."""
    found, waiting = [], [(name, value)]
    for key, item in waiting:
        if isinstance(item, str) and item not in ("", "NaN", "Infinity", "-Infinity"):
            found.append((key, item))
        elif isinstance(item, list):
            waiting += [(key, member) for member in item]
        elif isinstance(item, dict):
            waiting += [*((key, inner) for inner in item), *item.items()]
    return found


def frames_and_type(logged: Texts) -> str:
    """A traceback without the exception's text, and without source lines, which may quote a secret."""
    if not logged.exc_info:
        return HEADER
    frames = traceback.walk_tb(logged.exc_info[2])
    rows = [f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}' for frame, line in frames]
    return "\n".join([HEADER, *rows, type(logged.exc_info[1]).__name__])


def _split(text: str) -> tuple[str, str]:
    """What stands before a traceback, and the traceback."""
    start = match.start() if (match := _HEADER.search(text)) else len(text)
    return text[:start].removesuffix("\n"), text[start:].rstrip()


def _values_of_json(line: str) -> dict[str, None] | None:
    """The texts in a line of JSON, without their escapes; None for any other line."""
    if line[:1] == "{":
        with suppress(ValueError, RecursionError):
            return dict.fromkeys(text for _, text in texts_in(json.loads(line)))
    return None
