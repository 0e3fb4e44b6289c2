"""The relay: saves a rank's raw output in its file, and shows all of it, or of a quiet rank its errors.

It holds one piece of each stream at a time. So a console that nobody reads holds the rank up, as it would without us.
It ends when no process can write to the pipes any more.
"""

import codecs
import json
import logging
import math
import os
import re
import select
import sys
import threading
from contextlib import suppress
from typing import Any

from rankfilter.identity.current import set_identity
from rankfilter.process import lineage, marks
from rankfilter.process.descriptors import copy_window_size
from rankfilter.process.pipe import Pipe
from rankfilter.signs import secrets
from rankfilter.startup.printed.keeper import Bars, Keeper
from rankfilter.startup.printed.sorter import Entry, Sorter
from rankfilter.write.handlers.rank_file import RankFileHandler
from rankfilter.write.stamps import own_origin

_PIECE = 1 << 16  # Bytes.
_SILENCE = 500  # Milliseconds after which a line without an end is taken as it is.


class _Rank:
    """What the rank has said of itself."""

    def __init__(self, who: dict[str, Any]) -> None:
        self._settings: dict[str, Any] = {}
        self._files: list[RankFileHandler] = []
        self.introduce(who)

    def introduce(self, who: dict[str, Any]) -> None:
        set_identity(**{name: value for name, value in who["stamps"].items() if name != "pid"})
        secrets.add_patterns(self, [re.compile(*pattern) for pattern in who["mask"]])
        secrets.add_values(who["secrets"])
        self.least_level: int = who["least_level"]
        if who["file"] != self._settings:
            for file in self._files:
                file.close()
            self._settings, self._files = who["file"], [RankFileHandler(**who["file"], stacks=False)]
        self.keeper = Keeper(self._files, own_origin())


class _Stream:
    def __init__(self, logger: str, reader: int, console: int, rank: _Rank, answers: int) -> None:
        self._reader, self._console, self._rank, self._answers = reader, console, rank, answers
        self._sorter, self._bars, self._pipe = Sorter(logger, sees_each_write=False), Bars(), Pipe(console)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._is_saved_already = False  # Between the marks that say so.
        self._poll = select.poll()
        self._poll.register(reader, select.POLLIN)

    def relay(self) -> None:
        held = b""
        while True:
            copy_window_size(self._console, self._reader)
            if not self._poll.poll(_SILENCE):
                self._take(held)
                self._show(self._keep(self._sorter.flush() + self._sorter.finish(), with_the_bar=True))
                held = b""
            elif new := self._read():
                data, held = _without_unfinished_end(held + new, more_is_ready=bool(self._poll.poll(0)))
                self._take(data)
            else:
                break
        self._take(held)
        self._show(self._keep(self._sorter.finish(), with_the_bar=True))
        os.close(self._console)

    def _read(self) -> bytes:
        try:
            return os.read(self._reader, _PIECE)
        except OSError:  # That is how a pseudo-terminal ends.
            return b""

    def _take(self, data: bytes) -> None:
        shown, flushes = [], 0
        for place, part in enumerate(marks.MARK.split(data)):
            if place % 2 == 0:  # Text and marks take turns.
                if self._is_saved_already or not self._rank.least_level:
                    shown.append(part)
                if part and not self._is_saved_already:
                    shown.append(self._keep(self._sorter.take(self._decode(part))))
            elif part in (b"[", b"]"):
                self._is_saved_already = part == b"["
            else:
                shown.append(self._keep(self._sorter.finish(), with_the_bar=True))
                if part == b"flush":
                    flushes += 1
                else:
                    with suppress(KeyError, TypeError, ValueError):
                        self._rank.introduce(json.loads(part))
        self._show(b"".join(shown))
        with suppress(OSError):
            os.write(self._answers, b"." * flushes)

    def _keep(self, entries: list[Entry], *, with_the_bar: bool = False) -> bytes:
        """Save the entries. Returns what a quiet rank shows of them."""
        entries = self._bars.thinned(entries)
        if with_the_bar:
            entries += self._bars.release()
        keeper, least_level = self._rank.keeper, self._rank.least_level
        is_saved = keeper.save(entries)
        if not least_level:  # A shown rank's text goes out as it is.
            return b""
        return keeper.labelled(entries, least_level if is_saved else logging.INFO).encode()

    def _show(self, data: bytes) -> None:
        if data:
            with suppress(OSError), self._pipe.turn(math.inf) as shared:
                self._pipe.write(marks.as_logged(data, self._console), shared)  # Another relay may read this one's.


def _without_unfinished_end(data: bytes, *, more_is_ready: bool) -> tuple[bytes, bytes]:
    """Other ranks share the console, so a piece should end with a line. And no mark may be cut in two."""
    if more_is_ready and (end := data.rfind(b"\n") + 1):
        return data[:end], data[end:]
    start = data.rfind(marks.OPENING, -_PIECE)
    if start >= 0 and not marks.MARK.match(data, start):  # A mark lacks its end.
        return data[:start], data[start:]
    start = data.rfind(b"\x1b", -len(marks.OPENING))
    if start >= 0 and marks.OPENING.startswith(data[start:]):  # One may be beginning.
        return data[:start], data[start:]
    return data, b""


def main(answers: int, descriptors: dict[str, list[int]]) -> None:
    lineage.mark_as_child()
    rank = _Rank(json.loads(os.environ[marks.WHO]))
    streams = [_Stream(logger, reader, console, rank, answers) for logger, (reader, console) in descriptors.items()]
    for stream in streams:
        threading.Thread(target=_relay_or_die, args=[stream]).start()


def _relay_or_die(stream: _Stream) -> None:
    try:
        stream.relay()
    except BaseException:  # The rank then starts another relay. With only this thread gone, it would wait for ever.
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
