"""Warnings become records. Unlike ``logging.captureWarnings``, this can't make one vanish."""

import logging
import warnings
from typing import Any

from rankfilter.write import one_console

LOGGER = "py.warnings"

_earlier: Any = None


def switch(on: bool) -> None:
    """Whether warnings become records."""
    global _earlier
    if on and warnings.showwarning is not _show:
        _earlier, warnings.showwarning = warnings.showwarning, _show
    elif not on and warnings.showwarning is _show:
        warnings.showwarning = _earlier


def _show(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: str | None = None) -> None:
    logger = logging.getLogger(LOGGER)
    if file is None and logger.level > logging.WARNING:
        return
    if file is None:
        # Past `disabled` and root's level, which a program sets without meaning to hide its warnings.
        text = warnings.formatwarning(message, category, filename, lineno, line).rstrip()
        logger.callHandlers(logger.makeRecord(LOGGER, logging.WARNING, filename, lineno, text, (), None))
    unseen = file is not None or not one_console.consoles()
    if unseen and getattr(_earlier, "__module__", "") != "logging":  # That one would only log it again.
        _earlier(message, category, filename, lineno, file, line)
