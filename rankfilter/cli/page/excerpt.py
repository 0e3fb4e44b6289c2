"""The part of the folded log that fits the page: its beginning, its end, and the warnings and errors between."""

import collections
import logging

import orjson

from rankfilter.cli.output import as_text
from rankfilter.read.fold import Event
from rankfilter.read.records import level_number
from rankfilter.read.summary import summary

_LONGEST = 6_000  # Characters of one event.


class _Ends:
    """Keeps the first and the last entries, so many bytes of each."""

    def __init__(self, first: int, last: int) -> None:
        self._first_room, self._last_room = first, last
        self.first: list[tuple[int, bytes]] = []
        self.last: collections.deque[tuple[int, bytes]] = collections.deque()

    def add(self, number: int, entry: bytes) -> None:
        if self._first_room > 0:
            self._first_room -= len(entry)
            self.first.append((number, entry))
            return
        self._last_room -= len(entry)
        self.last.append((number, entry))
        while self._last_room < 0:
            self._last_room += len(self.last.popleft()[1])


class Excerpt:
    def __init__(self) -> None:
        self.count = self.cut = 0
        # By the least level. Errors have room of their own, so that no flood of warnings crowds them out.
        self._kept = {0: _Ends(1_000_000, 2_500_000), logging.WARNING: _Ends(500_000, 500_000)}
        self._kept[logging.ERROR] = _Ends(1_000_000, 1_000_000)

    def add(self, event: Event) -> None:
        time, _, launch, rows, _ = event
        level, logger, origin = rows[0][1], rows[0][2], rows[0][4]
        ranks, text = summary(event)
        number, role = level_number(level), "" if origin.role in (None, "default") else origin.role
        self.cut += len(text) > _LONGEST
        names = [as_text(name[:100]) for name in (time, role or "", level, logger)]
        values = [self.count, launch.number, number, ranks[:_LONGEST], *names, as_text(shortened(text, _LONGEST))]
        entry = orjson.dumps(values).replace(b"<", b"\\u003c")  # Nothing in it can then end the script element.
        for least, ends in self._kept.items():
            if number >= least or not least:
                ends.add(self.count, entry)
        self.count += 1

    def entries(self) -> list[str]:
        """Each as JSON: its number, launch, level's number, ranks, time, role, level, logger and text."""
        kept = {number: entry for ends in self._kept.values() for number, entry in (*ends.first, *ends.last)}
        return [kept[number].decode() for number in sorted(kept)]


def shortened(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room // 2]} [... {len(text) - room:,} characters left out ...] {text[-room // 2 :]}"
