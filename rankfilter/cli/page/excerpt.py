"""The part of the folded log that fits the page: its beginning, its end, and what matters most between."""

import collections
import logging
from itertools import repeat
from operator import attrgetter

import orjson

from rankfilter.cli.output import as_text, shortened
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.summary import summary
from rankfilter.read.record import level_number
from rankfilter.read.why.from_records import is_echo

_LONGEST = 6_000  # Characters of one event.

_rank = attrgetter("origin.rank")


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
    def __init__(self, culprits: set[tuple[int, int | None]]) -> None:
        """`culprits` are pairs of a launch's number and a rank."""
        self.count = self.cut = 0
        self._culprits = culprits
        # Each kind has room of its own, so that no flood of another crowds it out.
        self._all, self._warnings = _Ends(700_000, 1_500_000), _Ends(300_000, 300_000)
        self._errors, self._of_culprits = _Ends(500_000, 500_000), _Ends(100_000, 300_000)

    def add(self, event: Event) -> None:
        time, launch, records = event.time, event.launch, event.records
        first, (ranks, text) = records[0], summary(event)
        level, role = level_number(first.level), "" if first.origin.role == "default" else first.origin.role or ""
        self.cut += len(text) > _LONGEST
        names = [as_text(shortened(name, 100)) for name in (time, role, first.level, first.logger)]
        values = [self.count, launch.number, level, ranks, *names, as_text(shortened(text, _LONGEST))]
        values.append(int(level >= logging.ERROR and first.origin.rank is not None and is_echo(first)))
        entry = orjson.dumps(values).replace(b"<", b"\\u003c")  # Nothing in it can then end the script element.
        self._all.add(self.count, entry)
        if level >= logging.WARNING:
            (self._errors if level >= logging.ERROR else self._warnings).add(self.count, entry)
        if self._culprits and not self._culprits.isdisjoint(zip(repeat(launch.number), map(_rank, records))):
            self._of_culprits.add(self.count, entry)
        self.count += 1

    def entries(self) -> list[str]:
        """Each as JSON: number, launch, level's number, ranks, time, role, level, logger, text, 1 if a victim's."""
        kinds = (self._all, self._warnings, self._errors, self._of_culprits)
        kept = {number: entry for ends in kinds for number, entry in (*ends.first, *ends.last)}
        return [kept[number].decode() for number in sorted(kept)]
