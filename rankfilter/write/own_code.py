"""Whether a part of a handler is the program's own code, which may mask a record.

It is a question of identity: where the class or the function was defined. It is asked anew for each record.
"""

import functools
import io
import logging
import sys
from types import FunctionType
from typing import Any

from rankfilter.process.streams import is_standard_stream

# The handlers, filters, formatters and streams of these libraries hide nothing. A new one is a new word.
_KNOWN = frozenset(
    """
    logging io _io bz2 codecs encodings gzip lzma socket tempfile unittest rankfilter
    absl colorama coloredlogs colorlog fsspec humanfriendly ipykernel mmengine opentelemetry _pytest ray rich sentry_sdk
    torch tqdm uvicorn wandb werkzeug
    """.split()  # noqa: SIM905
)
PLAIN_LIBRARIES = ("logging", "rankfilter")  # We know all that their `handle` and `emit` do.
_DEFAULT_FORMATTER = logging.Formatter()
# rankfilter's handlers and formatters add themselves here. A subclass may mask, and so isn't among them.
OWN_CLASSES: set[type] = set()


@functools.cache
def _library(module: str) -> str:
    return str(module).partition(".")[0]


def library_of(thing: Any) -> str:
    """Where a function, a method or an object's class comes from. `functools.wraps` doesn't disguise a function."""
    try:
        if variables := getattr(thing, "__globals__", None):
            return _library(variables["__name__"])
    except Exception:
        pass
    return _library(type(getattr(thing, "__self__", thing)).__module__)


def is_loggings(function: object) -> bool:
    """Whether it is the standard library's own function, and no wrapper."""
    return type(function) is FunctionType and function.__globals__ is vars(logging)


def is_known(thing: Any) -> bool:
    return library_of(thing) in _KNOWN


def is_known_class(thing: object) -> bool:
    return _library(type(thing).__module__) in _KNOWN


class Code:
    """Which parts of a handler are the program's own."""

    __slots__ = ("in_emit", "in_filters", "in_format", "in_handle", "is_standard", "stream", "writes_its_own_line")

    def __init__(self, handler: logging.Handler) -> None:
        emit, handle = library_of(handler.emit), library_of(handler.handle)
        self.in_handle = handle not in PLAIN_LIBRARIES  # It may do more than to ask the filters and call `emit`.
        self.is_standard = emit == "logging" and not self.in_handle
        self.in_emit = _is_own_emit(handler, emit, handle)
        self.in_filters = library_of(handler.filter) not in _KNOWN or any(map(in_filter, handler.filters))
        self.in_format = in_format(handler)
        self.stream = stream_of(handler)
        has_a_stream = self.stream is not None or isinstance(handler, logging.StreamHandler)
        may_open_its_own = self.stream is None and not is_known(getattr(handler, "_open", logging.Handler.close))
        is_wrapped = may_open_its_own or in_stream(self.stream)
        # Then only running it, and listening to the stream, can tell its line.
        self.writes_its_own_line = has_a_stream and (self.in_emit or is_wrapped)

    def __bool__(self) -> bool:
        return self.in_filters or self.in_format or self.in_emit or self.writes_its_own_line


def in_filter(rule: Any) -> bool:
    return not is_known(getattr(rule, "filter", rule))


def in_emit(handler: logging.Handler) -> bool:
    return _is_own_emit(handler, library_of(handler.emit), library_of(handler.handle))


def _is_own_emit(handler: logging.Handler, emit: str, handle: str) -> bool:
    """A subclass of a library's handler may change how that writes, as one of RichHandler does in `render`."""
    return emit not in _KNOWN or handle not in _KNOWN or not (emit in PLAIN_LIBRARIES or is_known_class(handler))


def in_format(handler: logging.Handler) -> bool:
    """Whether its line may be other than the record's message and traceback in some layout."""
    formatter = handler.formatter or _DEFAULT_FORMATTER
    if not (is_known_class(formatter) and is_known_class(getattr(formatter, "_style", formatter))):
        return True
    parts = () if type(formatter) in OWN_CLASSES else (formatter.formatMessage, formatter.formatException)
    return not _KNOWN.issuperset(map(library_of, (handler.format, formatter.format, *parts)))


def in_stream(stream: Any) -> bool:
    if type(stream) is io.TextIOWrapper and not is_known_class(getattr(stream.buffer, "raw", stream.buffer)):
        return True
    return stream is not None and not (is_known_class(stream) and library_of(getattr(stream, "write", None)) in _KNOWN)


def stream_of(handler: Any) -> Any:
    """Where a StreamHandler or rich's handler writes. None for any other."""
    if isinstance(handler, logging.StreamHandler):
        return getattr(handler, "stream", None)
    is_richs = isinstance(handler, getattr(sys.modules.get("rich.logging"), "RichHandler", ()))
    return handler.console.file if is_richs else None


def audible_streams(stream: Any = None) -> list[Any]:
    """Where to listen: the console's streams and a handler's `stream`, behind any wrapper of the program's."""
    found = []
    for candidate in (stream, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if not in_stream(candidate):
            found.append(candidate)
        elif is_known_class(candidate):  # Its `write` is replaced, or it wraps the program's own bytes.
            buffer = getattr(candidate, "buffer", None)
            if is_known_class(getattr(buffer, "raw", buffer)):
                found.append(buffer)
        else:
            wrapped = getattr(candidate, "__dict__", {}).values()
            found += [inner for inner in wrapped if not in_stream(inner) and is_standard_stream(inner)]
    return [candidate for candidate in found if candidate is not None]
