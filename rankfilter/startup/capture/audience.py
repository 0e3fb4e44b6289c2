"""Who gets this process's prints: its files, and its console from some level up."""

import logging
from dataclasses import dataclass
from typing import Any

from rankfilter.identity import programs
from rankfilter.identity.current import current
from rankfilter.process import lifetime
from rankfilter.schema import STDIO_LOGGER
from rankfilter.startup.printed.keeper import Keeper
from rankfilter.write import destinations
from rankfilter.write.destinations import managed
from rankfilter.write.filter.rank_filter import RankFilter
from rankfilter.write.handlers.rank_file import RankFileHandler
from rankfilter.write.stamps import own_origin


@dataclass(frozen=True)
class Audience:
    keeper: Keeper
    least_level: int  # That the console shows. It is 0 on a shown rank, and where no file would keep the rest.
    is_launcher: bool  # What that prints is its own report or its workers' output, and is left alone.


_root = logging.root
_known: tuple[object, Any] = (None, None)  # What the last audience was worked out from, and that audience.


def audience() -> Audience:
    """It is worked out again when the identity, or the root logger's handlers or filters, have changed."""
    global _known
    grounds, found = _known
    if grounds != (current(), _root.handlers, _root.filters, managed.handlers, managed.rank_files):
        grounds = current(), _root.handlers[:], _root.filters[:], managed.handlers, managed.rank_files
        found = _look()
        _known = grounds, found
    return found  # type: ignore[no-any-return]


def rank_filters() -> list[RankFilter]:
    """Those that stand before the console."""
    consoles = filter(destinations.is_console, destinations.root_handlers())
    filters = [destinations.governing_filter(), *(rule for handler in consoles for rule in handler.filters)]
    return [rule for rule in filters if isinstance(rule, RankFilter)]


def _look() -> Audience:
    handlers = [] if programs.is_launcher() else destinations.all_ranks_among(destinations.root_handlers())
    files = [file for file in handlers if isinstance(file, RankFileHandler) and file.level <= logging.INFO]
    least_level = max((rule._least_level(STDIO_LOGGER) for rule in rank_filters()), default=0)
    is_quiet = bool(files) and least_level > logging.INFO
    return Audience(Keeper(files, own_origin()), least_level if is_quiet else 0, programs.is_launcher())


def _after_fork() -> None:
    global _known
    _known = (None, None)


lifetime.after_fork_in_child.append(_after_fork)
