"""The one object that owns what `configure` or `rankfilter run` did to this process, and can take it back."""

import logging
from collections.abc import Callable
from typing import Any

from rankfilter.identity.current import set_configured_role, whoami
from rankfilter.process import family
from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.startup import ray, signals
from rankfilter.write import hooks, kinds, routing
from rankfilter.write.handlers import answers, stacks
from rankfilter.write.handlers.rank_file import RankFileHandler, begin_all

# Puts filters and handlers on the loggers, and returns them.
Build = Callable[[], list[Any]]
LoggerStates = dict[logging.Logger, dict[str, Any]]

_NEW_LOGGER = {"level": logging.NOTSET, "propagate": True, "disabled": False, "handlers": [], "filters": []}

_current: "SetUp | None" = None


class SetUp:
    def __init__(self, build: Build, hide_handlers: bool) -> None:
        self._patches = Patches()
        self._before = _logger_states()
        self._made = build()
        self._owner = routing.governing_filter()
        if self._owner not in self._made:  # The config filters on its handlers, or not at all.
            self._owner = hooks.HookedFilter()
            self._made.append(self._owner)
            logging.root.filters.insert(0, self._owner)
        made = [handler for handler in logging.root.handlers if handler in self._made]
        self._handlers = [h for h in made if hide_handlers or kinds.is_ours(h) or kinds.is_console(h)]
        if hide_handlers:  # The program finds the root logger as it would without us.
            logging.root.handlers[:] = [handler for handler in logging.root.handlers if handler not in made]
        self._after = _logger_states()

    def start(self, under_run: bool) -> None:
        self._patches.add("the root logger's level, filters and handlers", self._close)
        routing.manage(self._handlers, self._owner, under_run)
        if any(handler in logging.root.handlers for handler in self._handlers):
            self._patches.wrap(logging, "basicConfig", self._basic_config)
        if any(isinstance(made, RankFileHandler) and made._keeps_stacks for made in self._made):
            signals.keep_the_stack_dump(self._patches)
        after_import(self._patches, "torch.distributed.distributed_c10d", self._watch_for_a_group)
        ray.adapt(self._patches)
        family.claim()

    def restore_loggers(self) -> None:
        _revert(self._before, self._after)

    def _close(self) -> None:
        routing.manage((), None, under_run=False)
        for made in self._made:
            if isinstance(made, logging.Handler):
                made.close()
                stacks.stop(made)
                answers.stop(made)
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
            whoami()
            begin_all()

        self._patches.wrap(c10d, "_update_default_pg", update_and_begin)


def replace(build: Build, role: str | None = None, *, hide_handlers: bool = True, under_run: bool = False) -> None:
    """Put a new set-up in the place of the current one, which stays if `build` raises."""
    global _current
    at_start, earlier_role = _logger_states(), set_configured_role(role)
    try:
        if _current:
            _current.restore_loggers()
        new = SetUp(build, hide_handlers)
    except BaseException:
        _revert(at_start, _logger_states())
        set_configured_role(earlier_role)
        raise
    if _current:
        _current._patches.undo()
    _current = new
    new.start(under_run)


def undo() -> None:
    """Take the current set-up back."""
    global _current
    if _current:
        _current.restore_loggers()
        _current._patches.undo()
        _current = None
        set_configured_role(None)
        family.claims.undo()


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
