"""Folds records as they are written. Each event waits a moment for the other ranks, and then is given out."""

import collections
import heapq
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from rankfilter.read.input.files import Block, Note, Source
from rankfilter.read.input.follow import SAMPLE_BYTES, Follower, Log
from rankfilter.read.launches.launches import Launches
from rankfilter.read.merge.fold import FAR, Event, Wanted, Window
from rankfilter.read.parse.reader import Reader
from rankfilter.read.parse.seek import first_time_in
from rankfilter.read.parse.survey import Survey
from rankfilter.read.record import DRAWN_OVER, Record, seconds

POLL = 0.4  # Seconds between two looks at the files.
WAIT = 1.0  # Seconds for which an event waits for more ranks.

_WINDOW = 100_000  # Records. Past that, the oldest don't wait.
_TURN_BYTES = 4 << 20  # Read from all files together before the window is looked at.
_TRACEBACK_LOOKS = 6  # For so many looks, a traceback in plain text waits for its next line.
_REMEMBERED = 20_000  # Events, for which a late rank is known to be late.
_MOST_RANKS = 1 << 17  # A set of ranks has no more bits, whatever number a log gives as a rank.

# Is given a log, the block of it that was read if any, and the records that came of that. Returns those to fold.
Sieve = Callable[[Log, Block | None, list[Record]], list[Record]]


class LiveFold:
    def __init__(
        self,
        follower: Follower,
        launches: Launches,
        exact: bool,
        wanted: Wanted,
        note: Note,
        sieve: Sieve = lambda log, block, records: records,
    ) -> None:
        self._follower, self._launches, self._note, self._sieve = follower, launches, note, sieve
        self._window = Window(launches, _WINDOW, wanted, exact=exact)
        self._readers: dict[Log, _LogReader] = {}
        self._arrivals: dict[int, float] = {}  # By the id of a record that waits.
        self._shown = _Shown()

    def add(self, records: list[Record]) -> None:
        """The launches must have been told of them."""
        self._window.add(records, by_step=True)

    def waiting(self) -> Iterator[Record]:
        """The records that have been read, and not given out."""
        return self._window.waiting()

    def batches(self, *, once: bool = False) -> Iterator[list[Event]]:
        """At least one for each look, even if it is empty. It ends after one look, or when the pipes have ended."""
        while not self._follower.has_ended:
            began = time.monotonic()
            with self._follower.news(last_time=once) as news:
                for records, horizon in self._turns(news):
                    self.add(records)
                    if self._window.is_full():
                        yield self._shown.marked(self._window.take(horizon))
            if once:
                break
            self._add_held_back(_LogReader.release)
            self._readers = {log: reader for log, reader in self._readers.items() if not log.is_gone}
            yield self._shown.marked(self._ripe(began))
            time.sleep(max(0.0, began + POLL - time.monotonic()))
        yield self.rest()

    def rest(self) -> list[Event]:
        """All that still waits."""
        self._add_held_back(_LogReader.finish)
        return self._shown.marked(self._window.take_all())

    def _add_held_back(self, take_from: "Callable[[_LogReader], list[Record]]") -> None:
        records = []
        for log, reader in self._readers.items():
            records += self._sieve(log, None, take_from(reader))
        self.add(records)

    def _turns(self, news: dict[Log, Source]) -> Iterator[tuple[list[Record], str]]:
        """The new records in portions, each with the time up to which all files have been read."""
        size = min(1 << 18, max(4096, _TURN_BYTES // max(len(news), 1)))
        has_much = sum(source.size - source.start for source in news.values()) > _TURN_BYTES
        unread = []
        for number, (log, source) in enumerate(news.items()):
            if log not in self._readers:
                self._readers[log] = _LogReader(log, self._launches, self._note)
            self._readers[log].expect(source)
            unread.append((first_time_in(source) if has_much else "", 0, number, log, source.blocks(size, self._note)))
        heapq.heapify(unread)
        portion: list[Record] = []
        while unread:
            reached, turns, number, log, blocks = heapq.heappop(unread)
            if block := next(blocks, None):
                records = self._readers[log].read(block)
                portion += self._sieve(log, block, records)
                heapq.heappush(unread, (records[-1].time if records else reached, turns + 1, number, log, blocks))
            if len(portion) > _WINDOW // 8 or not unread:
                yield portion, unread[0][0] if unread else reached
                portion = []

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


class _Name(str):
    """A file's name that also says which log it is. A rotation gives one name to one log after another."""

    log: Log


def log_of(record: Record) -> Log:
    """For a record that a `LiveFold` has read."""
    assert isinstance(record.file, _Name)
    return record.file.log


class _LogReader:
    """Reads one log piece by piece, and tells the launches of its records."""

    def __init__(self, log: Log, launches: Launches, note: Note) -> None:
        self._log, self._launches, self._note = log, launches, note
        self._reader: Reader | None = None
        self._sample: Source | None = None
        self._finished: list[Record] = []
        self._lines_at_looks = collections.deque([0], maxlen=_TRACEBACK_LOOKS)

    def expect(self, news: Source) -> None:
        """What a line's prefixes mean shows only once there are some lines. So a young file is surveyed again."""
        log, old = self._log, self._sample
        size = min(news.size, log.start + SAMPLE_BYTES)
        survey = self._reader and self._reader.survey
        if old:
            self._sample = replace(old, modified=news.modified)
            has_grown = size - log.start >= 1.25 * (old.size - old.start)
            if not has_grown and (survey or old.path == news.path):
                return
        name = _Name(news.name)
        name.log = log
        self._sample = sample = replace(news, name=name, start=log.start, size=size, learnt={})
        if not survey or survey.findings != Survey(sample).findings:
            self._finished = self.finish()
            earlier = self._reader or self._launches.readers.pop(news.name, None)
            self._reader = Reader(sample, self._note, after=earlier)

    def read(self, block: Block) -> list[Record]:
        assert self._reader
        finished, self._finished = self._finished, []
        block = block._replace(first_line=self._log.lines + 1)
        self._log.lines += block.lines if block.data.endswith(b"\n") else block.lines + 1
        return finished + self._tell_launches(self._reader.read(block))

    def release(self) -> list[Record]:
        """Plain text to which nothing has been added since the last look."""
        line, earlier_line = self._lines_at_looks[-1], self._lines_at_looks[0]
        self._lines_at_looks.append(self._log.lines)
        return self._tell_launches(self._reader.release(line, earlier_line)) if self._reader else []

    def finish(self) -> list[Record]:
        return self._tell_launches(self._reader.finish(self._log.lines)) if self._reader else []

    def _tell_launches(self, records: list[Record]) -> list[Record]:
        assert self._sample
        self._launches.add(records, self._sample)
        return [record for record in records if record.logger != DRAWN_OVER]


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
        ranks = sum(1 << ((number or 0) % _MOST_RANKS) for number in numbers)
        key, when = hash(event.key), seconds(event.time)
        alike = self._events.setdefault(key, [])
        self._events.move_to_end(key)
        if len(self._events) > _REMEMBERED:
            self._events.popitem(last=False)
        for place, (first, others) in enumerate(alike):
            if not ranks & others and abs(when - first) < FAR:
                alike[place] = first, ranks | others
                return True
        alike[:] = [*alike[-8:], (when, ranks)]
        return False
