"""The one shortcut: a call that nobody at all would get returns before logging builds its record.

That is a call which the filter drops, in a process with no rank file and no backlog, whose handlers are plain consoles.
All of this is looked at for each call, so leaving this module out would change no result.
"""

import logging
from functools import partial
from types import MethodType
from typing import Any

from rankfilter.process import dynamo
from rankfilter.process.patches import Patches
from rankfilter.write.destinations import RootFilter, is_plain_console, managed
from rankfilter.write.own_code import is_loggings
from rankfilter.write.stamps import RECORD_ATTRIBUTES

# With one of these in `extra`, a call raises or counts on every rank.
_SPECIAL_FIELDS = RECORD_ATTRIBUTES | {"all_ranks"}
_LOGGING, _LOGGER = vars(logging), vars(logging.Logger)

_root = logging.root


def install(patches: Patches) -> None:
    """`_log` is private. Where it is missing or wrapped, dropping a record just takes longer."""
    if is_loggings(log := _LOGGER.get("_log")):
        patches.set(logging.Logger, "_log", _Log(log))


class _Log:
    """Stands for `Logger._log`. As a descriptor, it adds no frame to a call that takes the usual way."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    @dynamo.keep_out_of
    def __get__(self, logger: Any, owner: object = None) -> Any:
        if logger is None:
            return self._inner
        if not managed.rank_files and len(_root.filters) == 1:
            rule = _root.filters[0]
            if isinstance(rule, RootFilter) and not rule._backlog and _has_only_plain_consoles(logger):
                return partial(_log_from, rule._least_level(logger.name), self._inner, logger)
        return MethodType(self._inner, logger)


@dynamo.keep_out_of
def _log_from(least: int, log: Any, logger: logging.Logger, /, level: int, *args: Any, **options: Any) -> None:
    if level < least and len(args) == 2:  # The message and its arguments.
        if not options:
            return
        if len(options) == 1 and type(extra := options.get("extra")) is dict and _SPECIAL_FIELDS.isdisjoint(extra):
            return
    if len(args) < 6:  # Otherwise `stacklevel` is among them.
        options["stacklevel"] = options.get("stacklevel", 1) + 1
    log(logger, level, *args, **options)


def _has_only_plain_consoles(logger: Any) -> bool:
    """Whether none of the program's code would see a record of this logger."""
    is_standard = (
        (logger is _root or (type(logger) is logging.Logger and not logger.filters))
        and _LOGGING["_logRecordFactory"] is logging.LogRecord
        and getattr(logger.handle, "__globals__", None) is getattr(logger.makeRecord, "__globals__", None) is _LOGGING
        and getattr(_LOGGER["callHandlers"], "is_standard", False)
    )
    handlers = [*managed.handlers, *_root.handlers]
    while logger and logger is not _root:
        handlers += logger.handlers
        logger = logger.propagate and logger.parent
    return is_standard and all(map(is_plain_console, handlers))
