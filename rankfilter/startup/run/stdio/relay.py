"""The relay: stores a rank's output in its file, and shows all of it, or of a quiet rank its errors.

It ends when no process can write to the spools any more.
"""

import json
import logging
import math
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from rankfilter.identity.current import set_identity
from rankfilter.process import family, marks
from rankfilter.process.pipe import READER_PATIENCE, Pipe
from rankfilter.startup.run.stdio.sorter import Entry, Sorter
from rankfilter.startup.run.stdio.spool import Alarm, Spool, pump
from rankfilter.write.handlers.base import own_record
from rankfilter.write.handlers.rank_file import RankFileHandler
from rankfilter.write.stamps import next_seq, stamp_of

_SHORT_PAUSE, _LONG_PAUSE = 0.001, 0.05  # Seconds, unless a write ends them.
_MOST_UNSHOWN = 64 << 20  # Bytes that may wait for a console that nobody reads.
_FLOOD = 1 << 20  # With so many bytes unread, ordinary lines are stored in bulk, which is much quicker.
_LINES_AT_ONCE = 20


class _Piece(NamedTuple):
    data: bytes
    offset: int  # In the spool, of its end.
    is_awaited: bool  # The rank waits to hear that it has been shown.


class _Console:
    """Writes on a thread of its own, so that a console that nobody reads keeps nothing from being stored."""

    def __init__(self, fd: int, spool: Spool, answers: int) -> None:
        self._fd, self._spool, self._answers = fd, spool, answers
        self._pieces: queue.SimpleQueue[_Piece | None] = queue.SimpleQueue()
        self._given = self._shown = self._dropped = 0  # Bytes.
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def show(self, piece: _Piece) -> None:
        if self._given - self._shown > _MOST_UNSHOWN:
            self._dropped += len(piece.data)
            self._spool.passed_on(piece.offset)
            return
        if self._dropped:
            note = f"\nrankfilter: nobody read the console, so {self._dropped:,} bytes are only in the rank's file\n"
            piece, self._dropped = piece._replace(data=note.encode() + piece.data), 0
        self._given += len(piece.data) + 1
        self._pieces.put(piece)

    def close(self) -> None:
        self._pieces.put(None)

    def wait(self) -> None:
        """For as long as someone reads."""
        shown = None
        while self._thread.is_alive() and shown != self._shown:
            shown = self._shown
            self._thread.join(READER_PATIENCE)

    def _write_all(self) -> None:
        pipe = Pipe(self._fd)
        while piece := self._pieces.get():
            if piece.data:
                with suppress(OSError), pipe.turn(math.inf) as shared:
                    pipe.write(marks.as_logged(piece.data, self._fd), shared)  # Another relay may read this one's.
            self._shown += len(piece.data) + 1
            self._spool.passed_on(piece.offset)
            if piece.is_awaited:
                with suppress(OSError):
                    os.write(self._answers, b".")
        os.close(self._fd)


class _Store:
    """The rank's file."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self._handler: RankFileHandler | None = None
        self.is_quiet, self.label = False, ""

    def introduce(self, who: dict[str, Any]) -> None:
        set_identity(**{name: value for name, value in who["stamps"].items() if name != "pid"})
        self.is_quiet, rank = who["is_quiet"], who["stamps"]["rank"]
        self.label = "" if rank is None else f"[rank{rank}]:"  # With a space, torch marks an uncaught exception.
        if who["file"] != self._settings:
            if self._handler:
                self._handler.close()
            self._settings, self._handler = who["file"], RankFileHandler(**who["file"], stacks=False)

    def keep(self, entry: Entry, logger: str) -> None:
        traceback = entry.traceback
        text = traceback.headline() if traceback else "" if entry.is_bulk else "\n".join(entry.lines)
        record = own_record(entry.level, text, logger)
        record.created, record.msecs = entry.time, entry.time % 1 * 1000
        if traceback:
            fields = dict(traceback.fields())
            record.exc_text = fields["exc_info"]
            if traceback.kind:
                stamp_of(record)["exception"] = fields["exc_type"], fields["exc_message"]
        if self._handler and entry.is_bulk:
            with suppress(OSError):
                _write_in_bulk(self._handler, record, entry.lines)
        elif self._handler:
            self._handler.handle(record)


def _write_in_bulk(handler: RankFileHandler, record: logging.LogRecord, texts: list[str]) -> None:
    """The same record with each of the texts. Only the first is formatted."""
    first = orjson.loads(handler.format(record))
    own = ({"message": text, "seq": (seq := next_seq()), "dedup_key": f"{first['dedup_key']}-{seq}"} for text in texts)
    lines = [orjson.dumps(first | values, option=orjson.OPT_APPEND_NEWLINE) for values in own]
    for start in range(0, len(lines), _LINES_AT_ONCE):
        handler._write(record, b"".join(lines[start : start + _LINES_AT_ONCE]).decode())


class _Stream:
    def __init__(self, logger: str, spool: Spool, console: _Console, store: _Store) -> None:
        self.spool, self.console = spool, console
        self._logger, self._store, self._sorter = logger, store, Sorter()
        self._held = b""  # What may be the beginning of a mark or of a line, at the end of the last piece.
        self._open_marks = 0  # While there are any, what comes is logged already.

    def relay(self, is_last: bool = False) -> bool:
        """Deal with the next piece. Returns whether there was one."""
        new, written, now = self.spool.read(), self.spool.last_written, time.time()
        data, self._held = self._held + new, b""
        if new and not is_last:
            data, self._held = _without_unfinished_end(data, is_cut=self.spool.unread > 0)
        shown, is_awaited = [], False
        for place, part in enumerate(marks.MARK.split(data)):
            if place % 2 == 0 and part:
                shown += [part] if self._open_marks or not self._store.is_quiet else []
                if not self._open_marks:
                    self._sorter.take(part, written, in_bulk=self.spool.unread > _FLOOD)
            elif part in (b"[", b"]"):
                shown += self._keep(now, is_last=False)  # A logged line must not overtake the errors printed before it.
                self._open_marks = max(0, self._open_marks + (1 if part == b"[" else -1))
            elif part in (b"<", b">"):
                self._sorter.mark_error(is_open=part == b"<", now=written)
            elif part:
                shown += self._keep(now, is_last=True)
                is_awaited |= part == b"flush"
                with suppress(KeyError, TypeError, ValueError):
                    self._store.introduce(json.loads(part))
        shown += self._keep(now, is_last)
        if data or shown:
            self.console.show(_Piece(b"".join(shown), self.spool.offset - len(self._held), is_awaited))
        return bool(new)

    def _keep(self, now: float, is_last: bool) -> list[bytes]:
        """Store the entries that are whole. Returns what a quiet rank shows of them."""
        entries = self._sorter.entries(now, is_last)
        for entry in entries:
            self._store.keep(entry, self._logger)
        shown = [entry for entry in entries if entry.level >= logging.ERROR and self._store.is_quiet]
        return [f"{self._store.label}{line}\n".encode(errors="replace") for entry in shown for line in entry.lines]


def _without_unfinished_end(data: bytes, is_cut: bool) -> tuple[bytes, bytes]:
    """Other ranks share the console, so a piece should end with a line. And no mark may be cut in two."""
    if is_cut and (end := data.rfind(b"\n") + 1):
        return data[:end], data[end:]
    start = data.rfind(marks.OPENING)
    if start < 0 or marks.MARK.match(data, start):
        start = data.rfind(b"\x1b", -len(marks.OPENING))
        start = start if start >= 0 and marks.OPENING.startswith(data[start:]) else len(data)
    return data[:start], data[start:]


def main(answers: int, descriptors: dict[str, list[int]]) -> None:
    family.mark_as_child()
    alarm, store, streams = Alarm(), _Store(), []
    for logger, (console, reader, *terminal) in descriptors.items():
        if terminal:
            threading.Thread(target=pump, args=[*terminal, console], daemon=True).start()
        spool = Spool(reader, alarm)
        streams.append(_Stream(logger, spool, _Console(console, spool, answers), store))
    still_open, pause = streams[:], _SHORT_PAUSE
    while still_open:
        ended = [stream for stream in still_open if not stream.spool.has_writers]
        busy = [stream for stream in still_open if stream.relay()]
        for stream in (stream for stream in ended if stream not in busy):
            stream.relay(is_last=True)
            stream.console.close()
            still_open.remove(stream)
        if busy or ended:
            pause = _SHORT_PAUSE
        else:
            alarm.wait(pause)
            pause = min(_LONG_PAUSE, 2 * pause)
    for stream in streams:
        stream.console.wait()


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
