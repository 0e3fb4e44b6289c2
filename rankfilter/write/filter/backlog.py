"""The last few records that a quiet rank dropped, kept for its next error."""

import logging
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

from rankfilter.process import lifetime
from rankfilter.schema import CLASH_PREFIX, MESSAGE_WITHHELD
from rankfilter.signs.secrets import look_at_the_environment, scrub
from rankfilter.write.format.clock import timestamp
from rankfilter.write.format.message import PLAIN_TYPES, StandIn, message_of, render, structlog_event
from rankfilter.write.format.values import unique_name
from rankfilter.write.own_code import is_known
from rankfilter.write.stamps import is_own, stamp_of

Entry = tuple[float, int, str, Any, Any]  # Time, level, logger, message and arguments.

_backlogs: "weakref.WeakSet[Backlog]" = weakref.WeakSet()


class Entries(list[dict[str, str]]):
    """The value of a record's `backlog` field, as opposed to a user's field of that name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # The receiver of a pickled record may not have rankfilter.

    def as_lines(self) -> list[str]:
        return [f"{line['timestamp']} {line['level']} {line['logger']}: {line['message']}" for line in self]


class Backlog:
    """Holds plain values only: a record keeps its tensors alive, and rendering them may wait on a GPU."""

    def __init__(self, size: int) -> None:
        self.entries: deque[Entry] = deque(maxlen=size)
        self._last_record = (0, 0.0)
        _backlogs.add(self)

    def add(self, record: logging.LogRecord) -> None:
        """Remember a record once, though a filter that is on two handlers sees it twice."""
        stamp = stamp_of(record)  # A listener hears other processes too.
        if is_own(stamp["origin"]) and (mark := (stamp["seq"], record.created)) != self._last_record:
            self._last_record = mark
            msg, args = record.msg, record.args
            if type(msg) is str and not msg and type(getattr(record, "withheld", None)) is list:
                msg = MESSAGE_WITHHELD
            if type(msg) is not str:
                msg = structlog_event(record).get("event", msg)
            if not is_known(record.getMessage):  # It may mask.
                msg, args = message_of(record), ()
            self.entries.append(_entry(record.created, record.levelno, record.name, msg, args))

    def attach_to(self, record: logging.LogRecord) -> None:
        """Move what is remembered into the record's `backlog` field."""
        entries = Entries()
        look_at_the_environment()
        with suppress(IndexError):  # Another thread's error may be taking them too.
            for _ in range(len(self.entries)):
                created, level, name, msg, args = self.entries.popleft()
                head = {"timestamp": timestamp(created), "level": logging.getLevelName(level), "logger": name}
                entries.append({**head, "message": scrub(render(msg, args))})
        if entries:
            fields = record.__dict__
            if "backlog" in fields and not isinstance(fields["backlog"], Entries):
                fields[unique_name("backlog", fields, CLASH_PREFIX)] = fields["backlog"]
            fields["backlog"] = entries


def _entry(created: float, level: int, logger: str, msg: Any, args: Any) -> Entry:
    """A logging call, with the name of its type in place of each object. None of their code runs."""
    if type(msg) is str and type(args) is tuple:
        for arg in args:
            if type(arg) not in PLAIN_TYPES:
                break
        else:
            return created, level, logger, msg, args
    if type(args) is not tuple:
        args = () if args is None else (args,)
    if type(msg) is not str:
        return created, level, logger, _plain(msg), ()
    if len(args) == 1 and type(args[0]) is dict and "%(" in msg:
        return created, level, logger, msg, {k: _plain(v) for k, v in list(args[0].items()) if type(k) is str}
    return created, level, logger, msg, tuple(map(_plain, args))


def _plain(value: object) -> object:
    return value if type(value) in PLAIN_TYPES else StandIn(f"<{type(value).__name__}>")


def _after_fork() -> None:
    """What the parent dropped belongs with the parent's next error."""
    for backlog in _backlogs:
        backlog.entries.clear()


lifetime.after_fork_in_child.append(_after_fork)
