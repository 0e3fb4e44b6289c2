"""Handlers that `configure` set up, held beside ``root.handlers`` so that the program can't undo them.

``basicConfig`` does nothing if root has a handler, and with ``force=True`` it removes them all, as
``dictConfig`` and Hydra do. Root's filters survive all that, so these handlers count while theirs is there.
"""

import logging
from collections.abc import Sequence

CONSOLE = "console"

handlers: Sequence[logging.Handler] = ()
has_console = has_exempt = False
level = 0  # Root's level when they were set up.
_owner: logging.Filter | None = None


def hold(owner: logging.Filter | None, new: Sequence[logging.Handler]) -> None:
    """Treat `new` as root's handlers for as long as `owner` is in ``root.filters``."""
    global _owner, handlers, has_console, has_exempt, level
    _owner, handlers, level = owner, tuple(new), logging.root.level
    has_console = not all(getattr(handler, "all_ranks", False) for handler in new)
    has_exempt = any(getattr(handler, "all_ranks", False) for handler in new)


def root_handlers() -> Sequence[logging.Handler]:
    """Root's handlers and the held ones, less those that the program has set up again for itself."""
    own = logging.root.handlers
    if not handlers or _owner not in logging.root.filters:
        return own
    if not own:
        return handlers
    taken = {outlet(handler) for handler in own if handler not in handlers} - {None}
    return [*own, *(handler for handler in handlers if handler not in own and outlet(handler) not in taken)]


def outlet(handler: logging.Handler) -> str | None:
    """Where one of rankfilter's handlers writes: CONSOLE, that and another stream's id, or a file name's template."""
    return getattr(handler, "_outlet", None)
