"""Which handlers a logger's records go to, and which of them are consoles or exempt from the filter."""

import io
import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankfilter.process.streams import has_another_write, is_standard_stream
from rankfilter.write import files, listeners, own_code
from rankfilter.write.handlers.base import OwnHandler, open_files
from rankfilter.write.own_code import OWN_CLASSES

Handlers = Sequence[logging.Handler]

_TRACE_LOGGER = "torch.__trace"  # TORCH_TRACE sends its data through it as DEBUG records.
_TEST_HANDLERS = ("_CapturingHandler", "LogCaptureHandler")  # What `assertLogs` and pytest's `caplog` listen with.
# The `emit` of these classes does nothing but write a line.
_LINE_WRITERS = ("StreamHandler", "OwnHandler", "_TqdmLoggingHandler", "RichHandler", "PlainRayHandler")

_root = logging.root


class RootFilter(logging.Filter):
    """A filter that governs the whole process while it is the newest in ``root.filters``."""

    _backlog: Any = None

    def _least_level(self, logger: str) -> int:
        """A level below which it is sure to drop this process's records of that logger."""
        return logging.NOTSET

    def _remember(self, record: logging.LogRecord) -> None:
        """Is given each record that it dropped, once the program's masks are on it."""


@dataclass
class Managed:
    """What rankfilter has added to the root logger.

    ``basicConfig`` does nothing if root has a handler, and with ``force=True`` it removes them all, as ``dictConfig``
    and Hydra do. Root's filters survive all that, so these handlers count as root's while `owner` is among them.
    """

    handlers: Handlers = ()  # Those of `configure` or `run`.
    made: Sequence[object] = ()  # All that those have made, also what doesn't outlast the program's own set-up.
    owner: logging.Filter | None = None
    level: int = 0  # Root's level when they were set up.
    asked_level: float = math.inf  # The same, if the user chose it.
    is_hidden: bool = False  # The program knows nothing of them.
    rank_files: Handlers = ()  # The last ones that anyone has added to root.
    is_capturing: bool = False
    libraries: bool = False  # Consoles of loggers that don't propagate take our format too.

    def is_in_effect(self) -> bool:
        return self.owner is not None and self.owner in _root.filters


managed = Managed()


class CapturedConsole(logging.StreamHandler):  # type: ignore[type-arg]
    """Stands for a console of another logging library. Its line may mask, and it always takes our format."""


def governing_filter() -> RootFilter | None:
    """The newest of our filters on the root logger."""
    for candidate in reversed(_root.filters):
        if isinstance(candidate, RootFilter):
            return candidate
    return None


def root_handlers() -> Handlers:
    """Root's handlers and the managed ones, less those that the program has set up again for itself."""
    on_root = _root.handlers
    ours = managed.handlers if managed.owner in _root.filters else ()
    for file in managed.rank_files:
        if file not in on_root and file not in ours:
            ours = [*ours, file]
    if not (ours and on_root):
        return ours or on_root
    for handler in on_root:
        if handler in ours:
            ours = [other for other in ours if other is not handler]
        elif isinstance(handler, OwnHandler):
            ours = [other for other in ours if _place_of(other) != _place_of(handler)]
    return [*on_root, *ours]


def _place_of(handler: logging.Handler) -> object:
    """Two of our handlers write to one place if both are consoles, or both have one file name."""
    if not isinstance(handler, OwnHandler):
        return handler
    return "console" if is_standard_stream(own_code.stream_of(handler)) else getattr(handler, "_template", handler)


def handlers_of(logger: logging.Logger) -> Handlers | None:
    """The handlers for a record of `logger`, in logging's order. None if it is neither filtered nor copied."""
    below, top = [], logger
    while top is not _root:
        if top.handlers:
            below += top.handlers
        if not top.propagate or top.parent is None:
            break
        top = top.parent
    on_root, reaches_root = root_handlers(), top is _root
    theirs = below + _root.handlers if reaches_root else below
    if not theirs:
        has_console = reaches_root and not all(map(takes_all_ranks, on_root))
        below = [] if has_console or not logging.lastResort else [logging.lastResort]
    elif type(theirs[-1]) not in OWN_CLASSES and _is_left_alone(theirs, reaches_root):
        return None
    if not reaches_root:
        if top.name == _TRACE_LOGGER:
            return None
        return [*below, *(handler for handler in all_ranks_among(on_root) if handler not in below)]
    if not below:
        return on_root
    return [*below, *(handler for handler in on_root if not (handler in below and takes_all_ranks(handler)))]


def split(handlers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that are ours and run no code but ours, the rank's files first; and the others, in their order."""
    ours: list[Any] = []
    others = []
    for handler in handlers:
        is_ours = type(handler) in OWN_CLASSES and type(handler.formatter) in OWN_CLASSES
        if not (is_ours and handler.follow_masks) or handler.filters:
            others.append(handler)
        elif handler.all_ranks:
            ours.insert(0, handler)
        else:
            ours.append(handler)
    return ours, others


def is_plain_console(handler: Any) -> bool:
    """Whether it would do nothing with a record but write its line to the process's own stdout or stderr."""
    try:
        is_standard = type(handler) is logging.StreamHandler and (
            handler.emit.__globals__ is handler.handle.__globals__ is handler.filter.__globals__ is vars(logging)
        )
        if not (is_standard or type(handler) in OWN_CLASSES) or handler.filters or getattr(handler, "all_ranks", False):
            return False
        stream = handler.stream
        return (stream is sys.__stderr__ or stream is sys.__stdout__) and not has_another_write(stream)
    except (AttributeError, TypeError):  # One of these is no function, or there is no stream.
        return False


def _is_left_alone(handlers: list[logging.Handler], reaches_root: bool) -> bool:
    """A logger with only NullHandlers that doesn't propagate carries data. One with only private files is private."""
    real = []
    for handler in handlers:
        if (stream := getattr(handler, "stream", None)) is sys.stderr or stream is sys.stdout:
            return False
        if behind := listeners.behind(handler):
            real += behind
        elif not isinstance(handler, logging.NullHandler):
            real.append(handler)
    return files.are_private(real, reaches_root) if real else not reaches_root


def reaches_only_files(logger: logging.Logger) -> bool:
    top = logger
    while top.propagate and top.parent:
        top = top.parent
    if top is _root:
        return False
    theirs = without_rank_files(handlers_of(logger) or ())
    return all(isinstance(handler, logging.FileHandler) for handler in theirs)


def takes_all_ranks(handler: logging.Handler) -> bool:
    """Whether it is marked so. On the root logger it then gets every record of the process."""
    return bool(getattr(handler, "all_ranks", False))


def all_ranks_among(handlers: Handlers) -> list[logging.Handler]:
    """Those that are marked so. Rank files stand in the place of their queue, since they don't wait for a listener."""
    found: list[logging.Handler] = []
    for handler in handlers:
        found += filter(takes_all_ranks, rank_files_behind(handler) or [handler])
    return found


def is_rank_file(handler: logging.Handler) -> bool:
    return isinstance(handler, OwnHandler) and not isinstance(handler, logging.StreamHandler)


def without_rank_files(handlers: Handlers) -> list[logging.Handler]:
    return [handler for handler in handlers if not is_rank_file(handler)]


def rank_files_behind(handler: logging.Handler) -> list[logging.Handler]:
    return list(filter(is_rank_file, listeners.behind(handler))) if listeners.is_queue(handler) else []


def rank_files() -> list[logging.Handler]:
    """Root's handlers that take every rank's records; without one, any rank file."""
    return all_ranks_among(root_handlers()) or list(open_files)


def without_the_programs(handlers: Handlers) -> Handlers:
    """Less those that the program has added to root beside the set-up of `configure` or `run`."""
    if not managed.is_in_effect():
        return handlers
    added = [h for h in _root.handlers if not (h in managed.made or isinstance(h, OwnHandler) or all_ranks_among([h]))]
    return [handler for handler in handlers if handler not in added]


def is_exempt(handler: logging.Handler) -> bool:
    """Whether the filter leaves it alone: it is marked so, it is a test's, or it writes a file of this rank's own."""
    if takes_all_ranks(handler) or type(handler).__name__ in _TEST_HANDLERS:
        return True
    if isinstance(handler, logging.StreamHandler):
        return files.is_ranks_own(handler)
    return bool(others := listeners.behind(handler)) and all(map(is_exempt, others))


def console_stream(handler: logging.Handler) -> Any:
    """Standard output or standard error, if the handler's `emit` does nothing but write its line there; else None."""
    writer = getattr(handler.emit, "__qualname__", "").partition(".")[0]
    if writer not in _LINE_WRITERS or (type(handler) not in OWN_CLASSES and own_code.in_emit(handler)):
        return None
    stream = sys.stderr if writer == "PlainRayHandler" else own_code.stream_of(handler)
    is_a_buffer = isinstance(stream, io.StringIO)  # As under `redirect_stdout`: the program will read it.
    return stream if is_standard_stream(stream) and not is_a_buffer else None


def is_console(handler: logging.Handler) -> bool:
    """Whether it is known to lead to the console, under the filter. A queue to another process counts as one."""
    if listeners.is_queue(handler) and not listeners.listener_of(handler):
        return not takes_all_ranks(handler)
    is_one_itself = is_standard_stream(own_code.stream_of(handler)) and not takes_all_ranks(handler)
    return is_one_itself or any(map(is_console, listeners.behind(handler)))


def has_console(level: int) -> bool:
    """Whether the root logger would show a record of this level, if the filters let it."""
    return any(is_console(handler) and handler.level <= level for handler in handlers_of(_root) or ())


def main_consoles() -> list[logging.Handler]:
    """The consoles on root that the user gave to rankfilter. The program's other ones take their format."""
    on_root = [found for handler in root_handlers() for found in _behind_a_queue(handler) or [handler]]
    given = [h for h in on_root if isinstance(h, OwnHandler) or h in managed.handlers or has_our_formatter(h)]
    consoles = list(filter(_can_be_main, given))
    if consoles or not managed.is_capturing:
        return consoles
    return list(filter(_can_be_main, on_root))[:1]


def _can_be_main(handler: logging.Handler) -> bool:
    return not takes_all_ranks(handler) and console_stream(handler) is not None


def is_among(console: logging.Handler, handlers: Handlers) -> bool:
    return console in handlers or any(console in _behind_a_queue(handler) for handler in handlers)


def _behind_a_queue(handler: logging.Handler) -> list[logging.Handler]:
    return listeners.behind(handler) if handler in managed.handlers and listeners.is_queue(handler) else []


def has_our_formatter(handler: logging.Handler) -> bool:
    return own_code.library_of(handler.formatter) == "rankfilter"


def stands_beside(handler: logging.Handler, console: logging.Handler) -> bool:
    """Whether one config names both for the root logger, so that the user wants the line from each."""
    if handler in managed.made:
        return handler in managed.handlers and console in managed.handlers
    return bool(handler.name) and handler in _root.handlers and console in _root.handlers


def prints(handler: logging.Handler, stream: Any) -> bool:
    """Whether it writes the bare message to stdout. Such a line may be data, and keeps its form."""
    is_bare = getattr(handler.formatter, "_fmt", "%(message)s") in ("%(message)s", "{message}", "${message}")
    is_stdout = stream is sys.stdout or stream is sys.__stdout__
    is_plain = isinstance(handler, logging.StreamHandler) and not isinstance(handler, CapturedConsole)
    return is_bare and is_stdout and is_plain and not has_our_formatter(handler)


def least_level_of(console: logging.Handler) -> int:
    """A program that lowers root's level for a file of its own hasn't asked for more on our console."""
    is_lowered = _root.level < managed.level and console in managed.handlers
    return managed.level if is_lowered and any(isinstance(h, logging.FileHandler) for h in _root.handlers) else 0


def was_asked_for(level: int) -> bool:
    """Whether it was the user, and not our default, who wanted records of this level."""
    return not managed.is_in_effect() or level >= managed.asked_level
