"""Folds records as they are written. Each event waits a moment for the other ranks, and then is given out."""

import collections
import time
from collections.abc import Iterator
from dataclasses import replace

from rankfilter.read.input.files import Block, Note, Source
from rankfilter.read.input.follow import SAMPLE_BYTES, Follower, Log
from rankfilter.read.launches.growing import GrowingLaunches
from rankfilter.read.merge.fold import FAR, Event, Wanted, Window
from rankfilter.read.parse.reader import Reader
from rankfilter.read.parse.survey import Survey
from rankfilter.read.record import Record, seconds

POLL = 0.4  # Seconds between two looks at the files.
WAIT = 1.0  # Seconds for which an event waits for more ranks.

_WINDOW = 100_000  # Records. Past that, the oldest don't wait.
_TURN_BYTES = 4 << 20  # Read from all files together before the window is looked at.
_REMEMBERED = 20_000  # Events, for which a late rank is known to be late.


class LiveFold:
    def __init__(self, follower: Follower, launches: GrowingLaunches, exact: bool, wanted: Wanted, note: Note) -> None:
        self._follower, self._launches, self._note = follower, launches, note
        self._window = Window(launches, _WINDOW, exact, wanted)
        self._readers: dict[Log, _LogReader] = {}
        self._arrivals: dict[int, float] = {}  # By the id of a record that waits.
        self._shown = _Shown()

    def add(self, records: list[Record]) -> None:
        self._launches.watch(records)
        self._window.add(records, by_step=True)

    def batches(self) -> Iterator[list[Event]]:
        """One for each look, even if it is empty. It ends only if all that is followed are pipes."""
        while not self._follower.has_ended:
            began = time.monotonic()
            with self._follower.news() as news:
                for records in self._turns(news):
                    self.add(records)
                    if self._window.is_full():
                        yield self._shown.marked(self._window.take(records[-1].time))
            yield self._shown.marked(self._ripe(began))
            time.sleep(max(0.0, began + POLL - time.monotonic()))
        for reader in self._readers.values():
            self.add(reader.finish())
        yield self._shown.marked(self._window.take_all())

    def _turns(self, news: dict[Log, Source]) -> Iterator[list[Record]]:
        """The new records, some of each file at a time."""
        for log, source in news.items():
            reader = self._readers.get(log) or self._readers.setdefault(log, _LogReader(self._note))
            reader.expect(log, source)
        size = max(4096, _TURN_BYTES // max(len(news), 1))
        unread = {self._readers[log]: source.blocks(size, self._note) for log, source in news.items()}
        while unread:
            records = []
            for reader, blocks in list(unread.items()):
                if block := next(blocks, None):
                    records += reader.read(block)
                else:
                    del unread[reader]
            if records:
                yield records
        if records := [record for reader in self._readers.values() for record in reader.release()]:
            yield records
        self._readers = {log: reader for log, reader in self._readers.items() if not log.is_gone}

    def _ripe(self, now: float) -> list[Event]:
        ripe: list[Event] = []
        waiting: list[Event] = []
        arrivals = {}
        for event in self._window.take_all():
            since = min(self._arrivals.get(id(record), now) for record in event.records)
            has_all_ranks = len(event.records) == event.records[0].origin.world_size
            if now - since >= WAIT or (has_all_ranks and not waiting):
                ripe.append(event)
            else:
                waiting.append(event)
                arrivals.update(dict.fromkeys(map(id, event.records), since))
        self._window.put_back(waiting)
        self._arrivals = arrivals
        return ripe


class _LogReader:
    """Reads one log piece by piece."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self._reader: Reader | None = None
        self._sample: Source | None = None
        self._finished: list[Record] = []
        self._lines = self._lines_at_last_look = 0

    def expect(self, log: Log, news: Source) -> None:
        """What a line's prefixes mean shows only once there are some lines. So a young file is surveyed again."""
        old, size = self._sample, min(news.size, log.start + SAMPLE_BYTES)
        if old and size - log.start < 1.25 * (old.size - old.start):
            return
        self._sample = sample = replace(news, start=log.start, size=size, learnt={})
        survey = self._reader and self._reader.survey
        if not survey or survey.findings != Survey(sample).findings:
            self._finished = self.finish()
            self._reader = Reader(sample, self._note)

    def read(self, block: Block) -> list[Record]:
        assert self._reader
        finished, self._finished = self._finished, []
        block, self._lines = block._replace(first_line=self._lines + 1), self._lines + block.lines
        return finished + self._reader.read(block)

    def release(self) -> list[Record]:
        """Plain text to which nothing has been added since the last look."""
        line, self._lines_at_last_look = self._lines_at_last_look, self._lines
        return self._reader.release(line) if self._reader else []

    def finish(self) -> list[Record]:
        return self._reader.finish(self._lines) if self._reader else []


class _Shown:
    """The ranks for which the latest events were shown, each set as the bits of a number."""

    def __init__(self) -> None:
        self._events: collections.OrderedDict[int, list[tuple[float, int]]] = collections.OrderedDict()

    def marked(self, events: list[Event]) -> list[Event]:
        return [event._replace(is_late=True) if self._is_late(event) else event for event in events]

    def _is_late(self, event: Event) -> bool:
        numbers = [record.origin.rank for record in event.records]
        if None in numbers:
            return False
        ranks, when = sum(1 << (number or 0) % (1 << 17) for number in numbers), seconds(event.time)
        alike = self._events.setdefault(key := hash(event.key), [])
        self._events.move_to_end(key)
        if len(self._events) > _REMEMBERED:
            self._events.popitem(last=False)
        for place, (first, others) in enumerate(alike):
            if not ranks & others and abs(when - first) < FAR:
                alike[place] = first, ranks | others
                return True
        alike[:] = [*alike[-8:], (when, ranks)]
        return False
