"""The part of the folded log that fits the page: its beginning, its end, and what matters most between."""

import collections
import logging
from itertools import repeat
from operator import attrgetter

import orjson

from rankfilter.cli.output import as_text, shortened
from rankfilter.read.evidence.from_records import is_secondary
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.summary import summary
from rankfilter.read.record import level_number
from rankfilter.signs.secrets import scrub_a_consoles_line

_LONGEST = 6_000  # Characters of one event.
_LAST_EVENTS = 15_000

_rank = attrgetter("origin.rank")


class _Ends:
    """Keeps the first and the last entries, so many bytes of each."""

    def __init__(self, *, first: int, last: int) -> None:
        self.first_room, self._last_room = first, last
        self.first: list[tuple[int, bytes]] = []
        self.last: collections.deque[tuple[int, bytes]] = collections.deque()

    def add(self, number: int, entry: bytes) -> None:
        if self.first_room > 0:
            self.first_room -= len(entry)
            self.first.append((number, entry))
            return
        self._last_room -= len(entry)
        self.last.append((number, entry))
        while self._last_room < 0:
            self._last_room += len(self.last.popleft()[1])


class Excerpt:
    def __init__(self, culprits: set[tuple[int, int | None]], launch: int) -> None:
        """`culprits` are pairs of a launch's number and a rank. The log opens at the beginning of `launch`."""
        self._launch = launch
        self.count = 0
        self._culprits = culprits
        self._shortened: set[int] = set()
        # Each kind has room of its own, so that no flood of another crowds it out.
        self._all = _Ends(first=700_000, last=1_500_000)
        self._warnings = _Ends(first=300_000, last=300_000)
        self._errors = _Ends(first=500_000, last=500_000)
        self._of_culprits = _Ends(first=100_000, last=300_000)
        self._of_the_launch = _Ends(first=200_000, last=0)
        self._waiting: list[tuple[int, Event]] = []

    def add(self, events: list[Event]) -> None:
        """A batch waits for the next one, which may push its events out before we spend time on their texts."""
        earlier, self._waiting = self._waiting, list(enumerate(events, self.count))
        self.count += len(events)
        for number, event in earlier:
            self._add(number, event, is_near_the_end=self.count - number <= _LAST_EVENTS)

    def entries(self) -> tuple[list[str], int]:
        """The entries, and how many of them are shortened.

        Each is JSON: number, launch, level's number, ranks, time, role, level, logger, text, 1 if a victim's.
        """
        self.add([])  # The last batch is still waiting.
        kinds = (self._all, self._warnings, self._errors, self._of_culprits, self._of_the_launch)
        kept = {number: entry for ends in kinds for number, entry in (*ends.first, *ends.last)}
        return [kept[number].decode() for number in sorted(kept)], len(self._shortened.intersection(kept))

    def _add(self, number: int, event: Event, is_near_the_end: bool) -> None:
        kinds = []
        if is_near_the_end or self._all.first_room > 0:
            kinds.append(self._all)
        if event.launch.number == self._launch and self._of_the_launch.first_room > 0:
            kinds.append(self._of_the_launch)
        if (level := level_number(event.records[0].level)) >= logging.WARNING:
            kinds.append(self._errors if level >= logging.ERROR else self._warnings)
        writers = zip(repeat(event.launch.number), map(_rank, event.records))
        if self._culprits and not self._culprits.isdisjoint(writers):
            kinds.append(self._of_culprits)
        if kinds:
            entry = self._entry(number, event, level)
            for ends in kinds:
                ends.add(number, entry)

    def _entry(self, number: int, event: Event, level: int) -> bytes:
        first, (ranks, text) = event.records[0], summary(event)
        role = "" if first.origin.role == "default" else first.origin.role or ""
        if len(text) > _LONGEST:
            self._shortened.add(number)
        names = [as_text(shortened(name, 100)) for name in (event.time, role, first.level, first.logger)]
        is_a_victims = level >= logging.ERROR and first.origin.rank is not None and is_secondary(first)
        text = as_text(shortened(scrub_a_consoles_line(text), _LONGEST))
        values = [number, event.launch.number, level, ranks, *names, text]
        # Nothing in it may end the script element.
        return orjson.dumps([*values, int(is_a_victims)]).replace(b"<", b"\\u003c")
