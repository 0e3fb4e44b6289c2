"""Remembers which lines the server has accepted, in a file that outlasts a kill.

Events are sent in time order and not in the order of any file. So for each log it notes the last line that was read,
the lines up to there that are still owed, and a place before all of those from which to read again.
"""

import collections
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from rankfilter.identity.ranks import as_ranges, members_of
from rankfilter.read.input.files import Block
from rankfilter.read.input.follow import Follower, Log
from rankfilter.read.merge.live import log_of
from rankfilter.read.parse.skim import is_all_json
from rankfilter.read.record import Record

FORMAT = 1

_TRACEBACK_LINES = 1_000  # In plain text, a record may begin so long before the line that it is known by.
_LAST_BYTES = 32


class _Place(NamedTuple):
    """Between two lines of a log."""

    lines: int  # Before it.
    offset: int
    last_bytes: bytes


@dataclass
class _Account:
    places: collections.deque[_Place]
    last_line: int = 0  # Of the records that this run has read.
    has_text: bool = False
    half_line: tuple[int, int] = (0, 0)  # The number and the end of a last line that was sent without its newline.
    last_line_before: int = 0  # These two are from the run before.
    owed_from_before: frozenset[int] = field(default_factory=frozenset)


class Ledger:
    """Without a `path` it remembers nothing. Raises ValueError if that file is there but can't be read."""

    def __init__(self, path: str | None, follower: Follower) -> None:
        self._path, self._follower = path, follower
        self._accounts: dict[Log, _Account] = {}
        if path and os.path.exists(path):
            try:
                with open(path, "rb") as file:
                    for entry in orjson.loads(file.read())["logs"]:
                        self._resume(entry, os.path.dirname(path))
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                reason = getattr(error, "strerror", None) or "it is damaged; remove it to send everything again"
                raise ValueError(f"{path}: cannot read what has been sent: {reason}") from None

    def _resume(self, entry: dict[str, Any], folder: str) -> None:
        place = _Place(int(entry["lines"]), int(entry["offset"]), entry["last_bytes"].encode("latin-1"))
        log = Log(int(entry["start"]), place.offset, entry["first_bytes"].encode("latin-1"), place.last_bytes)
        log.name, log.lines = os.path.abspath(os.path.join(folder, entry["name"])), place.lines
        self._follower.resume(log)
        owed = members_of.__wrapped__(entry["owed"]) if entry["owed"] else frozenset()
        half_line = tuple(entry.get("half_line", (0, 0)))
        self._accounts[log] = _Account(
            collections.deque([place]), place.lines, False, half_line, int(entry["last_line"]), owed
        )

    def unsent(self, log: Log, block: Block | None, records: list[Record]) -> list[Record]:
        """Take note of what has been read, and leave out the records that an earlier run has sent."""
        if log not in self._accounts:
            self._accounts[log] = _Account(collections.deque([_Place(0, log.start, b"")]))
        account = self._accounts[log]
        number, end = account.half_line
        if block and number and block.end > end + 1:  # More has been written, so the line is sent again, whole.
            account.owed_from_before, account.half_line = account.owed_from_before | {number}, (0, 0)
        if block and not block.data.endswith(b"\n"):
            account.half_line = (log.lines, block.end) if not block.data.endswith(b"}") else (0, 0)
        elif block:
            account.has_text = account.has_text or not is_all_json(block.data)
            account.places.append(_Place(log.lines, block.end, block.data[-_LAST_BYTES:]))
        if not records:
            return records
        account.last_line = max(account.last_line, records[-1].line)
        if records[0].line > account.last_line_before:
            return records
        return [own for own in records if own.line > account.last_line_before or own.line in account.owed_from_before]

    def save(self, owed: Iterable[Record]) -> None:
        """`owed` are all records that have been read and not accepted. Raises ValueError if it can't be written."""
        lines: dict[Log, list[int]] = collections.defaultdict(list)
        for record in owed:
            lines[log_of(record)].append(record.line)
        self._accounts = {log: account for log, account in self._accounts.items() if not log.is_gone}
        entries = [self._entry(log, account, lines[log]) for log, account in self._accounts.items()]
        if not self._path:
            return
        try:
            with open(f"{self._path}.new", "wb") as file:
                file.write(orjson.dumps({"format": FORMAT, "logs": entries}))
            os.replace(file.name, self._path)
        except OSError as error:
            raise ValueError(f"{self._path}: cannot write the state file: {error.strerror}; see --state") from None

    def _entry(self, log: Log, account: _Account, owed: list[int]) -> dict[str, Any]:
        owed += [line for line in account.owed_from_before if line > account.last_line]
        done = min(account.last_line, min(owed, default=1 << 62) - 1) - _TRACEBACK_LINES * account.has_text
        while len(account.places) > 1 and account.places[1].lines <= done:
            account.places.popleft()
        place = account.places[0]
        return {
            "name": os.path.relpath(log.name or ".", os.path.dirname(self._path or "./")),
            "start": log.start,
            "first_bytes": log.first_bytes.decode("latin-1"),
            "lines": place.lines,
            "offset": place.offset,
            "last_bytes": place.last_bytes.decode("latin-1"),
            "last_line": max(account.last_line, account.last_line_before),
            "half_line": account.half_line,
            "owed": as_ranges(owed),
        }
