"""Remembers what to do with a logger's records, which takes much longer to work out than to do.

Nothing tells us when the program changes a logger or a handler. So a route notes how they were, and each record
checks that.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from rankfilter.identity.current import current
from rankfilter.process import marks
from rankfilter.write import kinds, routing
from rankfilter.write.handlers.base import OwnHandler
from rankfilter.write.stamps import own_origin

Step = tuple[int, Callable[[logging.LogRecord], object]]  # The least level, and what to do with a record that has it.

_MOST_ROUTES = 10_000  # A program can make up loggers without end.

_root = logging.root


class Route:
    """The steps for a record that the filter keeps and for one that it drops. None means that it needs a `Delivery`."""

    def __init__(self, logger: Any, rank_filter: routing.RootFilter) -> None:
        self.place, self.origin = current(), own_origin()
        # The backlog goes to the console, where a logger that only has a file of its own was never meant to be.
        self.backlog = None if routing.is_private(logger) else rank_filter._backlog
        self._note_how_things_are(logger)
        # Files come first, since a console may block.
        handlers = sorted(routing.pick(logger, {}), key=kinds.is_exempt, reverse=True)
        exempt = list(filter(kinds.is_exempt, handlers))
        is_plain = all(kinds.is_plain(handler) or type(handler) is logging.NullHandler for handler in handlers)
        self.kept = _steps(handlers) if is_plain else None
        self.dropped = list(map(_step, exempt)) if is_plain else None

        # Below this level, none of the program's code would see a record, and nothing would ask who its caller is.
        is_unseen = (
            is_plain
            and (logger is _root or type(logger) is logging.Logger)
            and all(rule is rank_filter for rule in logger.filters)
            and not any(getattr(handler.formatter, "_shows_attributes", True) for handler in exempt)
        )
        self.unseen_below = rank_filter._least_level(logger.name) if is_unseen else logging.NOTSET

    def _note_how_things_are(self, logger: Any) -> None:
        self._version, self._on_root, self._bare_loggers = routing.managed.version, _root.handlers[:], []
        handlers, others = [*routing.managed.handlers, *_root.handlers], [_root] if logger is _root else []
        while logger not in (_root, None):
            if logger.handlers or logger.filters or not logger.propagate:
                handlers += logger.handlers
                others.append(logger)
            else:  # Most are like this, which is quicker to check.
                self._bare_loggers.append((logger, logger.parent))
            logger = logger.parent
        # Of a handler that isn't plain, it is enough to know that it is there.
        plain = list(filter(kinds.is_plain, handlers))
        formatters = [handler.formatter for handler in plain if type(handler.formatter) is logging.Formatter]
        self._now = [vars(each) for each in [*others, *plain, *formatters]]
        self._then = [{k: v[:] if k in ("handlers", "filters") else v for k, v in now.items()} for now in self._now]

    def holds(self) -> bool:
        for logger, parent in self._bare_loggers:
            if logger.handlers or logger.filters or not logger.propagate or logger.parent is not parent:
                return False
        return _root.handlers == self._on_root and self._now == self._then and self._version == routing.managed.version


def route_of(logger: logging.Logger, rank_filter: routing.RootFilter, origin: object) -> Route:
    route: Route | None = rank_filter._routes.get(logger)
    if route is None or route.origin is not origin or not route.holds():
        if len(rank_filter._routes) > _MOST_ROUTES:
            rank_filter._routes.clear()
        route = rank_filter._routes[logger] = Route(logger, rank_filter)
    return route


def _step(handler: logging.Handler) -> Step:
    """A plain handler has no filters, and one of ours takes its own lock."""
    return handler.level, handler.emit if isinstance(handler, OwnHandler) else handler.handle


def _steps(handlers: list[logging.Handler]) -> list[Step] | None:
    """With several consoles, or a console that shows less than its level says, only a `Delivery` knows what to do."""
    consoles, ours = list(filter(kinds.is_console, handlers)), routing.consoles()
    if len(consoles) > 1 or routing.least_console_level():
        return None
    steps = [_step(handler) for handler in handlers if handler not in consoles]
    for console in consoles:
        if not ours or console in ours or kinds.is_ours(console) or not routing.takes_our_format(console):
            if marks.relayed and not isinstance(console, OwnHandler):  # Its lines must be marked for the relay.
                return None
            steps.append(_step(console))
        elif len(ours) == 1 and isinstance(ours[0], OwnHandler) and kinds.is_plain(ours[0]):
            say = partial(ours[0].emit, stream=kinds.console_stream(console))
            steps.append((max(console.level, ours[0].level), say))
        else:
            return None
    return steps
