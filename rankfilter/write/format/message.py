"""A record's message and exception as text, also when its arguments don't fit it."""

import logging
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from rankfilter.write.format.values import is_opaque_tensor, text_of

PLAIN_TYPES = frozenset({str, int, float, bool, type(None), bytes, complex})

_CONVERSION = r"%(\([^)]*\))?[-#0 +]*\d*(?:\.\d*)?[hlL]?[a-zA-Z%]"


class StandIn:
    """Takes an argument's place, under any conversion: `%s`, `%r`, `%d` or `%.3f`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def message_of(record: logging.LogRecord) -> str:
    """``record.getMessage()``, except that it never raises and never computes a distributed tensor."""
    try:
        msg, args = record.msg, record.args
        if type(msg) is str and type(args) is tuple:
            for arg in args:
                if type(arg) not in PLAIN_TYPES:
                    break
            else:
                return record.getMessage()
        values: Iterable[Any] = ()
        if isinstance(args, dict):
            values = args.values()
        elif isinstance(args, tuple):
            values = args
        if not any(map(is_opaque_tensor, (msg, *values))):
            return record.getMessage()
    except Exception:
        pass
    return render(record.msg, record.args)


def structlog_event(record: logging.LogRecord) -> dict[str, Any]:
    """The dict that structlog has wrapped for its ProcessorFormatter; empty for any other record."""
    return record.msg if isinstance(record.msg, dict) and "_logger" in vars(record) else {}


def exc_info_of(record: logging.LogRecord) -> Any:
    """The type, value and traceback of the exception that the record carries now; or None."""
    info: Any = record.exc_info
    if not info and (info := structlog_event(record).get("exc_info")):
        info = (type(info), info, info.__traceback__) if isinstance(info, BaseException) else info
        info = info if isinstance(info, tuple) else sys.exc_info()
    return info if isinstance(info, tuple) and len(info) == 3 and isinstance(info[1], BaseException) else None


def exc_text_of(record: logging.LogRecord) -> Any:
    """The traceback as a filter, a formatter or a processor has made it, and perhaps masked it; or None."""
    return record.exc_text or structlog_event(record).get("exception")


def summary_of(error: BaseException) -> tuple[str, str]:
    return type(error).__name__, text_of(error)


def traceback_of(info: Any, format_exception: Callable[[Any], Any]) -> Any:
    """The traceback's text. It takes long to make, so a signal handler may well raise meanwhile, and then we retry."""
    for _ in range(3):
        try:
            return format_exception(info)
        except Exception as error:
            failure = text_of(error, repr)
    return f"<no traceback: {failure}>\n{': '.join(summary_of(info[1]))}"


def render(msg: object, args: Any) -> str:
    """``msg % args``, one conversion at a time. What doesn't fit is appended, so that nothing is lost."""
    template = text_of(msg)
    if not args:
        return template
    unused = list(args) if isinstance(args, tuple) else [args]

    def convert(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%"
        if match[1] and isinstance(args, dict):
            if match[1][1:-1] not in args:
                return match[0]
            return _convert(match[0].replace(match[1], ""), args[match[1][1:-1]])
        return _convert(match[0], unused.pop(0)) if unused else match[0]

    text = re.sub(_CONVERSION, convert, template)
    if isinstance(args, dict) and "%(" in template and "%(" not in text:
        return text
    return f"{text} [unused arguments: {', '.join(text_of(arg, repr) for arg in unused)}]" if unused else text


def _convert(conversion: str, value: object) -> str:
    try:
        if not is_opaque_tensor(value):
            return conversion % (value,)
    except Exception:
        pass
    return text_of(value)
