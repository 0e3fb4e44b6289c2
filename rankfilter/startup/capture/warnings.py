"""Warnings become records. Unlike ``logging.captureWarnings``, this can't make one vanish."""

import logging
import warnings
from typing import Any

from rankfilter.process import listening
from rankfilter.process.dynamo import keep_out_of
from rankfilter.process.patches import Patches
from rankfilter.write import destinations, gate

LOGGER = "py.warnings"


def start(patches: Patches) -> None:
    patches.wrap(warnings, "showwarning", _show)


@keep_out_of
def _show(
    earlier: Any, message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: str | None = None
) -> None:
    logger = logging.getLogger(LOGGER)
    if file is None:
        if logger.level > logging.WARNING:
            return
        # Past `disabled` and root's level, which a program sets without meaning to hide its warnings.
        text = warnings.formatwarning(message, category, filename, lineno, line).rstrip()
        gate.submit(logger.makeRecord(LOGGER, logging.WARNING, filename, lineno, text, (), None), captured=True)
    is_unseen = file is not None or not destinations.has_console(logging.CRITICAL)
    if is_unseen and getattr(earlier, "__module__", "") != "logging":  # That one would only log it again.
        with listening.listen(None):  # So that it isn't saved as a print too.
            earlier(message, category, filename, lineno, file, line)
