"""Takes a record apart into what both formatters show: its stamps, its exception and the user's fields."""

import logging
import re
from collections.abc import Container
from typing import Any

from rankfilter.schema import CLASH_PREFIX
from rankfilter.signs.secrets import look_at_the_environment, scrub
from rankfilter.write.format.clock import timestamp
from rankfilter.write.format.dedup import dedup_key
from rankfilter.write.format.message import (
    exc_info_of,
    exc_text_of,
    message_of,
    structlog_event,
    summary_of,
    traceback_of,
)
from rankfilter.write.format.values import jsonable, text_of, unique_name
from rankfilter.write.stamps import RECORD_ATTRIBUTES, STAMP, Stamp, flat_values

Fields = dict[Any, Any]

NOT_FIELDS = RECORD_ATTRIBUTES | {STAMP, "all_ranks"}

_BEFORE_A_TRACEBACK = r"\n(?=(?:  \+ Exception Group )?Traceback \(most recent call last\):\n)"
_STANDARD_COUNT = len(vars(logging.LogRecord("", 0, "", 0, "", None, None)))  # Those attributes stand first.


def fields_of(
    record: logging.LogRecord, stamp: Stamp, formatter: logging.Formatter, dict_message: Fields
) -> tuple[Fields, Fields, Fields]:
    """The record's 13 stamps, the user's fields and those of its exception. Never raises.

    `dict_message` is the record's `message_fields`, from which this takes the message.
    """
    look_at_the_environment()
    summary = None
    exception: Fields = {}
    if is_a_dict := bool(dict_message):
        compared = repr(jsonable(dict_message))  # Its items are the fields, so they count for the key.
        message = text_of(dict_message.pop("message", ""))
    else:
        compared = message = message_of(record)
    if is_a_dict or record.exc_info or record.exc_text or "exception" in stamp:
        message, exception = _exception_fields(record, stamp, message, formatter)
        if not dict_message:
            compared = message
        summary = (exception["exc_type"], exception["exc_message"]) if "exc_type" in exception else None
    if record.stack_info:
        exception["stack_info"] = formatter.formatStack(text_of(record.stack_info))
    stamps = stamp["origin"]["line"].copy()
    stamps["timestamp"] = timestamp(record.created)
    stamps["level"] = level = record.levelname
    stamps["logger"] = logger = record.name
    record.message, stamps["message"] = message, scrub(message)
    stamps["seq"] = stamp["seq"]
    stamps["dedup_key"] = dedup_key(stamp, logger, level, compared, summary)
    fields = user_fields(record)
    if "node" in fields:
        fields = _without_flat_values(fields, stamp)
    return stamps, fields, exception


def _without_flat_values(fields: Fields, stamp: Stamp) -> Fields:
    """The copy of a record that another library's handler gets has our own values on it."""
    ours = flat_values(stamp)
    if not all(fields.get(name) is ours.get(name) for name in ("node", "role")):
        return fields
    return {name: value for name, value in fields.items() if name not in ours or value is not ours[name]}


def message_fields(record: logging.LogRecord) -> Fields:
    """The items of a message that is a dict."""
    if event := structlog_event(record):
        not_fields = ("event", "exc_info", "exception", "level", "logger")
        fields = {name: value for name, value in event.items() if name not in not_fields}
        return {"message": event.get("event", ""), **fields}
    if isinstance(record.msg, dict):
        return dict(record.msg) or {"message": ""}
    return {}


def user_fields(record: logging.LogRecord) -> Fields:
    """What `extra` and `context` added. As in python-json-logger, a name starting with `_` is private."""
    fields, attributes = {}, record.__dict__
    first_to_check = _STANDARD_COUNT if type(record) is logging.LogRecord else 0
    for name in [*attributes][first_to_check:]:
        if name not in NOT_FIELDS and (type(name) is not str or name[:1] != "_"):
            fields[name] = attributes[name]
    return fields


def _exception_fields(
    record: logging.LogRecord, stamp: Stamp, message: str, formatter: logging.Formatter
) -> tuple[str, Fields]:
    """The message without any traceback, and the exception's fields."""
    info, trace = exc_info_of(record), exc_text_of(record)
    is_standard = formatter.formatException.__module__ in ("logging", "pythonjsonlogger.core")
    summary = summary_of(info[1]) if info else stamp.get("exception")
    if info and not (trace and is_standard):
        trace = traceback_of(info, formatter.formatException)
        if is_standard and summary:
            return message, {"exc_type": summary[0], "exc_message": summary[1], "exc_info": trace}
    elif not trace and summary and record.args is None:  # A QueueHandler has joined message and traceback.
        message, *rest = re.split(_BEFORE_A_TRACEBACK, message, maxsplit=1)
        trace = rest[0] if rest else ""
    if not (trace and summary):  # If a filter has cleared the exception, it must stay out.
        return message, {"exc_info": trace} if trace else {}
    name, text = summary
    shown = "\n".join(trace) if isinstance(trace, list) else text_of(trace)
    if text not in shown:  # It is masked there.
        text = shown.rpartition(f"{name}: ")[2].strip() if f"{name}: " in shown else ""
    return message, {"exc_type": name, "exc_message": text, "exc_info": trace}


def add_without_clash(target: dict[Any, Any], fields: dict[Any, Any], reserved: Container[str] = ()) -> None:
    """Add `fields` to `target`. One whose name is taken or reserved becomes `extra_<name>`."""
    for name, value in fields.items():
        if name in target or name in reserved:
            name = unique_name(f"{CLASH_PREFIX}{name}", {**target, **fields}, CLASH_PREFIX)
        target[name] = value
