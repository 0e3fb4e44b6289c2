"""Lets our console speak for the other console handlers that a record would reach, so that it shows once."""

import logging
import operator
import sys
from collections.abc import Sequence
from typing import Any

from rankfilter.write import held

# Where a handler that only writes to a stream keeps it, by the name of the class that defines its `emit`.
_STREAMS = {
    "StreamHandler": operator.attrgetter("stream"),
    "_TqdmLoggingHandler": operator.attrgetter("stream"),
    "RichHandler": operator.attrgetter("console.file"),
    "ABSLHandler": operator.attrgetter("python_handler.stream"),
}

for_libraries = False  # Whether that goes for the handlers of named loggers too, and not only for root's.


def say_once(
    record: logging.LogRecord,
    handlers: Sequence[logging.Handler],
    on_root: Sequence[logging.Handler],
    reaches_root: bool,
) -> Sequence[logging.Handler]:
    """`handlers`, with our console in place of the others. Their levels and filters still decide."""
    if all(map(held.outlet, handlers)):
        return handlers
    ours = [handler for handler in on_root if handler in held.handlers and is_console(handler)]
    holding = bool(ours)
    ours = ours or [handler for handler in on_root if is_console(handler) or _is_our_stream(handler)]
    replaced = [
        handler
        for handler in handlers
        if handler not in ours
        and (holding if handler in on_root else for_libraries and not held.outlet(handler))
        and is_console(handler)
    ]
    if not ours or not (replaced or reaches_root):
        return handlers
    wanted = record.levelno >= logging.ERROR or any(accepts(handler, record) for handler in replaced)
    if reaches_root and not any(handler in on_root for handler in replaced):
        # A program that lowers the level for a file of its own hasn't asked for more on the console.
        lowered = holding and logging.root.level < held.level
        own_file = lowered and any(isinstance(h, logging.FileHandler) for h in on_root)
        wanted = wanted or not own_file or record.levelno >= held.level
    rest = [handler for handler in handlers if handler not in replaced and handler not in ours]
    return rest + ours if wanted else rest


def is_console(handler: logging.Handler) -> bool:
    """Whether the handler writes to standard output or standard error, and is subject to the filter."""
    if getattr(handler, "all_ranks", False) or isinstance(handler, logging.FileHandler):
        return False
    if held.outlet(handler) == held.CONSOLE:
        return True
    # A subclass with an `emit` of its own may send the record anywhere, so it is never replaced.
    kind = next((kind for kind in type(handler).__mro__ if "emit" in vars(kind)), object)
    try:
        return "emit" not in vars(handler) and is_standard_stream(_STREAMS[kind.__name__](handler))
    except (AttributeError, KeyError):
        return False


def is_standard_stream(stream: Any) -> bool:
    """Whether `stream` is standard output or standard error, or wraps one of them."""
    try:
        return stream is not None and (stream is sys.stderr or stream is sys.stdout or stream.fileno() in (1, 2))
    except Exception:
        return False


def consoles() -> list[logging.Handler]:
    """Root's consoles; or logging's last resort, which speaks where root has no handler."""
    found = [h for h in held.root_handlers() if is_console(h) or held.outlet(h) == held.CONSOLE]
    return found or ([logging.lastResort] if logging.lastResort and not logging.root.handlers else [])


def shows(level: int) -> bool:
    """Whether root would show a record of this level on a console, if the filters let it."""
    return any(handler.level <= level for handler in consoles())


def _is_our_stream(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and bool(held.outlet(handler))


def accepts(handler: logging.Handler, record: logging.LogRecord) -> bool:
    """Whether the handler's level and filters let the record through."""
    return record.levelno >= handler.level and bool(handler.filter(record))
