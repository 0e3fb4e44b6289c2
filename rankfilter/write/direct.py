"""Records that are data rather than talk: they reach the rank's files whatever the levels, and are never cut."""

import logging

from rankfilter.write import held, rank_file
from rankfilter.write.stamps import stamp_of


def to_files(record: logging.LogRecord) -> None:
    """Give `record` to root's handlers that take every rank's records; without one, to any rank file."""
    stamp_of(record)["whole"] = True
    handlers = [handler for handler in held.root_handlers() if getattr(handler, "all_ranks", False)]
    for handler in handlers or rank_file.open_handlers():
        handler.handle(record)
