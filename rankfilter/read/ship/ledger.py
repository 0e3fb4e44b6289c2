"""Remembers which lines the server has accepted, in a file that outlasts a kill.

Events are sent in time order and not in the order of any file. So for each log it notes the last line that was read,
the lines up to there that are still owed, and a place before all of those from which to read again.
Plain text is read again from its start, since a line's time and launch depend on the lines before it.
"""

import collections
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import orjson

from rankfilter.identity.ranks import as_ranges, members_of
from rankfilter.read.input.files import Block
from rankfilter.read.input.follow import Follower, Log
from rankfilter.read.merge.live import log_of
from rankfilter.read.parse.skim import is_all_json
from rankfilter.read.record import Record

FORMAT = 1

_LAST_BYTES = 32


class _Place(NamedTuple):
    """Between two lines of a log."""

    lines: int  # Before it.
    offset: int
    last_bytes: bytes


@dataclass(eq=False)
class _ResumedLog(Log):
    """Only a file that still has the last bytes that were read holds it, and not a new one that begins alike."""

    furthest: Log = field(default_factory=Log)

    def is_in(self, file: BinaryIO, may_be_unfinished: bool) -> bool:
        return super().is_in(file, may_be_unfinished) and self.furthest.is_in(file, may_be_unfinished)


@dataclass
class _Account:
    """What is known of one log."""

    places: collections.deque[_Place]  # From which it could be read again, the earliest first.
    furthest: tuple[int, bytes] = (0, b"")  # The offset up to which any run has read, and the bytes before it.
    last_line: int = 0  # Of the records that this run has read.
    has_text: bool = False
    half_line: tuple[int, int] = (0, 0)  # The number and the end of a last line that was sent without its newline.
    last_line_before: int = 0  # These two are from the run before.
    owed_from_before: frozenset[int] = field(default_factory=frozenset)

    def take_note_of(self, block: Block, lines: int) -> None:
        """`lines` is the number of the block's last line."""
        number, end = self.half_line
        if number and block.end > end + 1:  # More has been written, so the line is sent again, whole.
            self.owed_from_before |= {number}
            self.half_line = (0, 0)
        if not block.data.endswith(b"\n"):
            is_whole_json = block.data.endswith(b"}")
            self.half_line = (0, 0) if is_whole_json else (lines, block.end)
            return
        last_bytes = block.data[-_LAST_BYTES:]
        self.furthest = max(self.furthest, (block.end, last_bytes))
        self.has_text = self.has_text or not is_all_json(block.data)
        if not self.has_text:
            self.places.append(_Place(lines, block.end, last_bytes))


class Ledger:
    """Without a `path` it remembers nothing. Raises ValueError if that file is there but can't be read."""

    def __init__(self, path: str | None, follower: Follower) -> None:
        self._path, self._follower = path, follower
        self._accounts: dict[Log, _Account] = {}
        self.newest: dict[str, int] = {}  # By stream, the time of the latest entry that the server has taken.
        if path and os.path.exists(path):
            try:
                with open(path, "rb") as file:
                    state = orjson.loads(file.read())
                self.newest = {stream: int(time) for stream, time in state.get("newest", {}).items()}
                for entry in state["logs"]:
                    self._resume(entry, os.path.dirname(path))
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                reason = getattr(error, "strerror", None) or "it is damaged; remove it to send everything again"
                raise ValueError(f"{path}: cannot read what has been sent: {reason}") from None

    def _resume(self, entry: dict[str, Any], folder: str) -> None:
        place = _Place(int(entry["lines"]), int(entry["offset"]), entry["last_bytes"].encode("latin-1"))
        offset, last_bytes = entry.get("furthest", (0, ""))
        log = _ResumedLog(
            start=int(entry["start"]),
            position=place.offset,
            first_bytes=entry["first_bytes"].encode("latin-1"),
            last_bytes=place.last_bytes,
            name=os.path.abspath(os.path.join(folder, entry["name"])),
            lines=place.lines,
            furthest=Log(position=int(offset), last_bytes=last_bytes.encode("latin-1")),
        )
        self._follower.resume(log)
        # This may be a great many lines, so it must not stay in the cache of `members_of`.
        owed = members_of.__wrapped__(entry["owed"]) if entry["owed"] else frozenset()
        self._accounts[log] = _Account(
            collections.deque([place]),
            furthest=(log.furthest.position, log.furthest.last_bytes),
            last_line=place.lines,
            half_line=tuple(entry.get("half_line", (0, 0))),
            last_line_before=int(entry["last_line"]),
            owed_from_before=owed,
        )

    def unsent(self, log: Log, block: Block | None, records: list[Record]) -> list[Record]:
        """Take note of what has been read, and leave out the records that an earlier run has sent."""
        if log not in self._accounts:
            self._accounts[log] = _Account(collections.deque([_Place(0, log.start, b"")]))
        account = self._accounts[log]
        if block:
            account.take_note_of(block, log.lines)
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
                file.write(orjson.dumps({"format": FORMAT, "logs": entries, "newest": self.newest}))
            os.replace(file.name, self._path)
        except OSError as error:
            raise ValueError(f"{self._path}: cannot write the state file: {error.strerror}; see --state") from None

    def _entry(self, log: Log, account: _Account, owed: list[int]) -> dict[str, Any]:
        owed += [line for line in account.owed_from_before if line > account.last_line]
        done = min(account.last_line, min(owed) - 1) if owed else account.last_line  # Nothing is owed up to this line.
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
            "furthest": (account.furthest[0], account.furthest[1].decode("latin-1")),
            "last_line": max(account.last_line, account.last_line_before),
            "half_line": account.half_line,
            "owed": as_ranges(owed),
        }
