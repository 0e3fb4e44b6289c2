"""The one object that owns what `configure` or `rankfilter run` did to this process, and can take it back."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from rankfilter.identity.current import C10D, set_configured_role, whoami
from rankfilter.process import lineage
from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.signs import secrets
from rankfilter.startup import error_file, queues, ray
from rankfilter.write import destinations, emitting, hooks, listeners
from rankfilter.write.destinations import managed
from rankfilter.write.handlers import ending
from rankfilter.write.handlers.rank_file import RankFileHandler, begin_all

# Puts filters and handlers on the loggers, and returns them.
Build = Callable[[], list[Any]]
LoggerStates = dict[logging.Logger, dict[str, Any]]

_NEW_LOGGER = {"level": logging.NOTSET, "propagate": True, "disabled": False, "handlers": [], "filters": []}

_current: "SetUp | None" = None


class SetUp:
    def __init__(self, build: Build, *, hide_handlers: bool) -> None:
        self._patches = Patches()
        self._before, self._is_hidden = _logger_states(), hide_handlers
        self._made = build()
        self._owner = destinations.governing_filter()
        if self._owner not in self._made:  # The config filters on its handlers, or not at all.
            self._owner = hooks.HookedFilter()
            self._made.append(self._owner)
            logging.root.filters.insert(0, self._owner)
        made = [handler for handler in logging.root.handlers if handler in self._made]
        self._handlers = [handler for handler in made if hide_handlers or _outlasts_the_programs_set_up(handler)]
        if hide_handlers:  # The program finds the root logger as it would without us.
            logging.root.handlers[:] = [handler for handler in logging.root.handlers if handler not in made]
        self._after = _logger_states()

    def start(self, *, level_is_asked: bool, mask: Sequence[re.Pattern[str]]) -> None:
        self._patches.add("the root logger's level, filters and handlers", self._close)
        managed.handlers, managed.made, managed.owner = self._handlers, self._made, self._owner
        managed.level, managed.is_hidden = logging.root.level, self._is_hidden
        managed.asked_level = managed.level if level_is_asked else math.inf
        managed.rank_files = [file for file in managed.rank_files if file in logging.root.handlers]
        secrets.add_patterns(self, list(mask))
        for made in self._made:
            if listener := getattr(made, "listener", None):
                queues.start(listener, self._patches)
        if any(handler in logging.root.handlers for handler in self._handlers):
            self._patches.wrap(logging, "basicConfig", self._basic_config)
        after_import(self._patches, C10D, self._watch_for_a_group)
        ray.adapt(self._patches)
        lineage.claim()
        error_file.start(self._patches)

    def restore_loggers(self) -> None:
        _revert(self._before, self._after)

    def _close(self) -> None:
        managed.handlers, managed.made, managed.owner, managed.is_hidden = (), (), None, False
        managed.rank_files = [file for file in managed.rank_files if file not in self._made]
        for made in [self, *self._made]:
            secrets.remove_patterns(made)
            if isinstance(made, RankFileHandler):
                made.retire()
            elif isinstance(made, logging.Handler):
                made.close()
            hooks.forget(id(made))

    def _basic_config(self, basic_config: Any, **options: Any) -> None:
        """basicConfig does nothing if the root logger has handlers, so it isn't shown those of the config."""
        root, configured = logging.root, self._after[logging.root]["handlers"]
        if options.get("force") or self._owner not in root.filters or root.handlers != configured:
            basic_config(**options)
            return
        root.handlers = []
        try:
            basic_config(**options)
        finally:
            root.handlers[:0] = configured

    def _watch_for_a_group(self, c10d: Any) -> None:
        """Under ``torch.multiprocessing.spawn`` the group is the only source of the rank, and it may be brief."""

        def update_and_begin(update: Any, *args: Any, **kwargs: Any) -> None:
            update(*args, **kwargs)
            whoami()  # It remembers the rank for when the group is gone.
            begin_all()

        self._patches.wrap(c10d, "_update_default_pg", update_and_begin)


def _outlasts_the_programs_set_up(handler: logging.Handler) -> bool:
    handlers = (handler, *listeners.behind(handler))
    is_ours = any(emitting.is_ours(one) or destinations.has_our_formatter(one) for one in handlers)
    return is_ours or destinations.is_console(handler)


def replace(
    build: Build,
    role: str | None = None,
    *,
    hide_handlers: bool = True,
    level_is_asked: bool = False,
    mask: Sequence[re.Pattern[str]] = (),
) -> None:
    """Put a new set-up in the place of the current one, which stays if `build` raises."""
    global _current
    at_start, earlier_role = _logger_states(), set_configured_role(role)
    try:
        if _current:
            _current.restore_loggers()
        secrets.add_patterns(build, list(mask))  # A rank file writes its start record while it is built.
        new = SetUp(build, hide_handlers=hide_handlers)
    except BaseException:
        _revert(at_start, _logger_states())
        set_configured_role(earlier_role)
        raise
    finally:
        secrets.remove_patterns(build)
    if _current:
        _current._patches.undo()
    _current = new
    new.start(level_is_asked=level_is_asked, mask=mask)


def undo() -> None:
    """Take the current set-up back."""
    global _current
    if _current:
        _current.restore_loggers()
        _current._patches.undo()
        _current = None
        set_configured_role(None)
        lineage.claims.undo()
    managed.rank_files = ()
    if not destinations.rank_files():
        ending.patches.undo()


def _logger_states() -> LoggerStates:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return {
        logger: {
            **vars(logger),
            "disabled": logger.disabled,
            "handlers": logger.handlers[:],
            "filters": logger.filters[:],
        }
        for logger in loggers
        if isinstance(logger, logging.Logger)
    }


def _revert(before: LoggerStates, after: LoggerStates) -> None:
    """Take back what changed between two states. What the program has changed since then stays."""
    for logger, new in after.items():
        old = before.get(logger, _NEW_LOGGER)
        for name in ("level", "propagate", "disabled"):
            if getattr(logger, name) == new.get(name) != old.get(name):
                setattr(logger, name, old.get(name))
        for name in ("handlers", "filters"):
            now = getattr(logger, name)
            removed = [item for item in old[name] if item not in new[name] and item not in now]
            now[:] = [*removed, *(item for item in now if item in old[name] or item not in new[name])]
    logging.root.setLevel(logging.root.level)  # This clears every logger's cache of levels.
