"""How the gate calls a handler's `emit`, once its filters have been asked."""

import logging
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from rankfilter.process import marks
from rankfilter.process.streams import is_standard_stream
from rankfilter.write import destinations, listeners, own_code
from rankfilter.write.filter.backlog import Entries
from rankfilter.write.handlers.base import OwnHandler
from rankfilter.write.stamps import STAMP, Stamp, copy_of, flat_values, is_own


def is_ours(handler: logging.Handler) -> bool:
    """Whether it is one of our handlers. A console with an `emit` of its own counts as the program's."""
    if not isinstance(handler, OwnHandler):
        return False
    return not (isinstance(handler, logging.StreamHandler) and own_code.in_emit(handler))


def emit(handler: Any, record: logging.LogRecord, line: str | None) -> None:
    """Run our `emit` or the standard library's. With `line`, that is what it writes."""
    if isinstance(handler, OwnHandler):  # It takes its lock only for the write.
        if line is None or own_code.in_emit(handler):
            handler.emit(record)
        else:
            OwnHandler.emit(handler, record, line)
        return
    with handler.lock or nullcontext(), marked(handler, may_emit=True), same_line(handler, record, line):
        handler.emit(record)


def format_for_the_next(handler: logging.Handler, record: logging.LogRecord) -> None:
    """Its `emit` may be left out, but the next handler expects the `message` and `exc_text` that it leaves."""
    formats = isinstance(handler, logging.StreamHandler) or listeners.is_queue(handler)
    if formats and not (is_ours(handler) or destinations.has_our_formatter(handler)):
        with suppress(Exception):
            handler.format(record)


def same_line(handler: Any, record: logging.LogRecord, line: str | None) -> AbstractContextManager[None]:
    """Inside the block, the handler's `format` gives `line` for that record. The caller holds the handler's lock."""
    return nullcontext() if line is None else _same_line(vars(handler), handler.format, record.created, line)


@contextmanager
def _same_line(attributes: dict[str, Any], format: Any, created: float, line: str) -> Iterator[None]:
    had_its_own = "format" in attributes
    # As a partial it is nobody's known function, so another thread still finds that the handler has code of its own.
    attributes["format"] = partial(lambda record: line if record.created is created else format(record))
    try:
        yield
    finally:
        if had_its_own:
            attributes["format"] = format
        else:
            del attributes["format"]


def marked(handler: logging.Handler, may_emit: bool) -> AbstractContextManager[None]:
    """Under `run --stdio`, a console's line isn't stored again. Our own handler marks its lines itself."""
    writes = marks.relayed and may_emit and is_standard_stream(own_code.stream_of(handler))
    return marks.logging_to_the_console() if writes else nullcontext()


class Step:
    """Calls a handler's own `emit` or `handle`, with none but logging's frames between that and the logging call.

    Handlers count those frames to find their caller, as loguru's InterceptHandler does. So each function here is
    logging's or a builtin: `partial(next, map(f, [x]))` takes one argument, ignores it and calls `f(x)`.
    """

    level = -math.inf
    handle: Any = logging.Handler.handle
    filter = bool

    def __init__(self, handler: logging.Handler, record: logging.LogRecord, has_its_own_handle: bool) -> None:
        if has_its_own_handle:
            self.handle = partial(next, map(handler.handle, [record]))
        self.emit = partial(next, map(handler.emit, [record]))
        self.lock, self.acquire, self.release = handler.lock or nullcontext(), handler.acquire, handler.release


def copy_for(
    handler: logging.Handler, record: logging.LogRecord, stamp: Stamp, hidden: dict[str, Any], others: Iterable[Any]
) -> logging.LogRecord:
    """A stream gets the record itself, a handler that passes it on gets its stamp, and an exporter gets flat values."""
    if isinstance(handler, logging.StreamHandler):
        return record
    names = ("QueueHandler", "BufferingHandler", "SocketHandler")
    carriers = tuple(getattr(sys.modules.get("logging.handlers"), name, ()) for name in names)
    if isinstance(handler, carriers) or listeners.behind(handler) or destinations.has_our_formatter(handler):
        if is_own(stamp["origin"]):
            for file in filter(destinations.is_rank_file, others):
                stamp["file"] = file.path_for(stamp["origin"])  # So that a receiver doesn't write it there again.
        return copy_of(record, {STAMP: stamp, **hidden})
    values = {**flat_values(stamp), **vars(record), **hidden}
    if isinstance(backlog := values.get("backlog"), Entries):
        values["backlog"] = "\n".join(backlog.as_lines())
    return copy_of(record, values)
