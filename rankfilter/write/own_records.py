"""Records that rankfilter makes itself. The commands read their words, so no record factory may change those."""

import logging
from contextlib import suppress
from threading import get_ident
from typing import Any

from rankfilter.schema import OWN_LOGGER

_in_the_factory: set[int] = set()  # Threads. What a factory prints may become a record too.


def own_record(level: int, message: str, logger: str = OWN_LOGGER, /, **fields: Any) -> logging.LogRecord:
    """A record of rankfilter's own. It passes through no logger."""
    record = logging.LogRecord(logger, level, __file__, 0, message, (), None)
    vars(record).update(fields)
    return record


def for_any_format(record: logging.LogRecord) -> logging.LogRecord:
    """Add the attributes that the program's record factory sets, since a format of the program's may name them."""
    factory, thread = logging.getLogRecordFactory(), get_ident()
    if factory is logging.LogRecord or thread in _in_the_factory:
        return record
    _in_the_factory.add(thread)
    try:
        with suppress(Exception):  # It may need a context that our threads lack.
            made = factory(record.name, record.levelno, record.pathname, record.lineno, record.msg, record.args, None)
            for name, value in vars(made).items():
                vars(record).setdefault(name, value)
    finally:
        _in_the_factory.discard(thread)
    return record


def log_info(name: str, message: str, *args: object, **fields: Any) -> None:
    """As `Logger.info` with `extra`, which would raise if the program's record factory sets one of the fields."""
    if (logger := logging.getLogger(name)).isEnabledFor(logging.INFO):
        logger.handle(for_any_format(own_record(logging.INFO, message, name, args=args, **fields)))
