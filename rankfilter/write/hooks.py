"""The hooks on `logging` through which a filter on the root logger governs the whole process.

By itself, the standard library shows root's filters only the records logged on root.

* ``Logger.callHandlers`` hands the record to the gate. ``Logger.__init__`` finds subclasses that have their own.
* ``RootLogger.filter`` leaves our filters out, so that root's own records take that same way.
* ``RootLogger.addHandler`` notes the rank files, which go on when a framework clears root's handlers.
* ``QueueListener.handle`` hands a record back to the gate, and its ``__init__`` and ``start`` tell us of a listener.
* ``Logger._log`` returns before the record is built when nobody at all would get it. That is in shortcut.py.

``addFilter`` tells nobody, so the hooks go in when a filter is made. They pass every call through unless
one is in ``root.filters``, and come out again when the last one is garbage.

Logging finds a record's caller by counting frames, and so do some handlers. Two hooks are therefore descriptors. They
choose a function when the method is looked up, and are off the stack again when it is called.
"""

import logging
import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from rankfilter.process import dynamo
from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.write import destinations, gate, listeners, own_code, shortcut
from rankfilter.write.destinations import RootFilter, governing_filter, managed
from rankfilter.write.stamps import copy_of

_filters: set[int] = set()  # The ids of those that exist.
_patches = Patches()
_root = logging.root


class HookedFilter(RootFilter):
    """The hooks are in for as long as one of these exists. As it is, it keeps every record."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # Not __init__: a copied filter needs hooks too.
        self = super().__new__(cls)
        _filters.add(id(self))
        weakref.finalize(self, forget, id(self)).atexit = False
        _install()
        return self


def _install() -> None:
    if not _patches:
        _patches.set(logging.RootLogger, "filter", _hook_root_filter(vars(logging.RootLogger).get("filter")))
        _patches.set(logging.RootLogger, "addHandler", _add_handler)
        _patches.wrap(logging.Logger, "__init__", _note_new_logger)
        after_import(_patches, "logging.handlers", _hook_listeners)
        _note_rank_files()
        shortcut.install(_patches)
    classes = [logging.Logger]
    for kind in classes:
        _hook_class(kind)
        classes += kind.__subclasses__()
    dynamo.apply()


def forget(filter_id: int) -> None:
    """That filter is garbage, or its set-up is undone."""
    _filters.discard(filter_id)
    if not _filters:
        _patches.undo()
        managed.rank_files = ()
        if _filters:  # Another thread has made a filter meanwhile.
            _install()


def _note_new_logger(init: Any, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    init(logger, *args, **kwargs)
    _hook_class(type(logger))
    dynamo.apply()  # torch makes loggers when it is imported, which is before it can compile anything.


def _hook_class(kind: type[logging.Logger]) -> None:
    """Hook `callHandlers` where the class gets it from, and anew if another library has since wrapped our hook."""
    owner = next(base for base in kind.__mro__ if "callHandlers" in vars(base))
    if not isinstance(inner := vars(owner)["callHandlers"], _CallHandlers):
        _patches.set(owner, "callHandlers", _CallHandlers(inner))


class _CallHandlers:
    """Has the method that was there run on a stand-in for the logger, whose handlers lead to the gate."""

    __name__ = "rankfilter_call_handlers"

    def __init__(self, inner: Any) -> None:
        self._inner, self.is_standard = inner, own_code.is_loggings(inner)

    @dynamo.keep_out_of
    def __get__(self, logger: logging.Logger | None, owner: object = None) -> Any:
        if logger is None:  # Someone wraps it in turn, as Sentry does.
            return self
        rank_filter = governing_filter()
        if rank_filter is None or (handlers := destinations.handlers_of(logger)) is None:
            return MethodType(self._inner, logger)
        ours, others = destinations.split(handlers)
        if self.is_standard and (not others or all(map(gate.is_harmless, others))):
            return partial(gate.send_plainly, logger, handlers, ours, others, rank_filter)
        way = _Way(partial(gate.send, logger, handlers, ours, others, rank_filter))
        if self.is_standard:
            return MethodType(self._inner, way)
        return MethodType(self._inner, copy_of(logger, {"handlers": [_WholeWay(way)], "propagate": False}))

    def __call__(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        self.__get__(logger)(record)


class _Way:
    """As a logger, its handlers are itself and then the gate's steps. As a handler, it gives the record to the gate."""

    level, propagate = -math.inf, False

    def __init__(self, send: Callable[[logging.LogRecord], gate.Steps]) -> None:
        self._send = send
        self._steps: list[gate.Steps] = []

    @property
    @dynamo.keep_out_of
    def handlers(self) -> Iterator[Any]:
        yield self
        # If a step raises, nothing else refers to the steps. So they are closed at once, which writes our files.
        yield from self._steps.pop()

    @dynamo.keep_out_of
    def handle(self, record: logging.LogRecord) -> None:
        self._steps.append(self._send(record))


class _WholeWay(logging.NullHandler):
    """For someone else's `callHandlers`. As a NullHandler, it makes a hook further in leave the logger alone."""

    level, filters, formatter = logging.NOTSET, [], None

    def __init__(self, way: _Way) -> None:
        self._way = way

    @dynamo.keep_out_of
    def handle(self, record: logging.LogRecord) -> bool:
        for step in self._way.handlers:
            step.handle(record)
        return True


def _hook_root_filter(inner: Any) -> Any:
    @dynamo.keep_out_of
    def rankfilter_filter(self: logging.Logger, record: logging.LogRecord) -> Any:
        if self is _root and governing_filter():
            self = copy_of(self, {"filters": [rule for rule in self.filters if not isinstance(rule, RootFilter)]})
        return (inner or logging.Logger.filter)(self, record)

    return rankfilter_filter


def _add_handler(root: logging.Logger, hdlr: logging.Handler) -> None:
    logging.Logger.addHandler(root, hdlr)
    _note_rank_files()


def _note_rank_files() -> None:
    if on_root := list(filter(destinations.is_rank_file, _root.handlers)):
        managed.rank_files = on_root


def _hook_listeners(module: Any) -> None:
    def note(method: Any, listener: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(listener, *args, **kwargs)
        listeners.known.add(listener)
        return result

    def handle(handle: Any, listener: Any, record: logging.LogRecord) -> None:
        if (steps := gate.from_queue(listener, record)) is None:
            handle(listener, record)
            return
        for step in steps:
            step.handle(record)

    _patches.wrap(module.QueueListener, "__init__", note)
    _patches.wrap(module.QueueListener, "start", note)
    _patches.wrap(module.QueueListener, "handle", handle)
    listeners.find_running()
