"""Folds the ranks' records into events, each once, in time order and in bounded memory.

Files are read side by side into a window. Within it, records with the same key are matched between ranks; the older
part is given out, and the rest waits for more. Ranks must be within about a window of each other to fold.
"""

import bisect
import collections
import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from rankfilter.read.bars import with_picture_of
from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.launches import Launches
from rankfilter.read.merge.consoles import Consoles, is_anyones
from rankfilter.read.merge.match import matched
from rankfilter.read.merge.untangling import untangled
from rankfilter.read.parse.reader import Reader
from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.progress import step_of
from rankfilter.read.record import Origin, Record
from rankfilter.schema import COMMS_LOGGER, EXCEPTION_FIELDS, NODE_LOGGER, OWN_LOGGER
from rankfilter.signs.numbers import masked, shapes_of

WINDOW = 50_000  # Records.
_PER_RANK = 24  # In a large job, the window holds at least so many of each rank.
_RECORD_BYTES = 300  # A window of longer records holds fewer.
_LONGEST_BLOCKS = 8  # Windows. So many records may wait while a console has ever more copies of a block.
FAR = 600.0  # Seconds between two ranks' lines, beyond any skew of their clocks, that make them two events.
_RUN = 1024  # Files without times take turns by so many lines.
_OUR_LOGGERS = frozenset((OWN_LOGGER, COMMS_LOGGER, NODE_LOGGER))
_EXCEPTION_FIELDS = frozenset(EXCEPTION_FIELDS)

_time, _origin = attrgetter("time"), attrgetter("origin")


@dataclass(eq=False)
class _Scope:
    """Only records within one of these fold. There is one object for each, as that is quick to hash."""

    launch: Launch
    role: str


_Key = tuple[str, str, str, _Scope]  # The text, level and logger that records have in common, and their scope.


class Event(NamedTuple):
    time: str  # That of its earliest record.
    place: tuple[int, str, int]  # It orders the events of one time, or of none.
    launch: Launch
    records: Sequence[Record]  # One for each rank, or for each copy of a line without one.
    key: _Key
    is_late: bool = False  # Under `--follow`, it has been shown for other ranks already.


Wanted = Callable[[Record, Launch], bool] | None


class _Waiting(NamedTuple):
    """A file, by the time that it has got to. One without times takes its turn by how far it has been read."""

    time: str
    turns: int
    number: int
    batches: Iterator[list[Record]]


def fold(
    sources: list[Source],
    launches: Launches,
    exact: bool,
    wanted: Wanted,
    note: Note,
    *,
    notes_timings: bool = False,
    for_numbers: bool = False,
    copies: bool = True,
) -> Iterator[list[Event]]:
    """Batches of events. With `exact`, only equal texts fold, by their occurrence, as `dedup_key` does.

    `notes_timings` tells the user if the profiler's batches were left out. `for_numbers` is as in `Reader`.
    Without `copies`, each line of a console that names no writer stays where it is.
    """
    most_ranks = max((len(launch.lives or launch.ranks) for launch in launches.all), default=0)
    size = max(WINDOW, _PER_RANK * most_ranks)
    share = size * _RECORD_BYTES // 8 // max(len(sources), 1)  # A block of each file fills an eighth of the window.
    block = min(1 << 18, max(2048, share))
    window = Window(launches, size, wanted, exact=exact, copies=copies)
    files = [Reader(source, note, for_numbers=for_numbers).batches(block) for source in sources]
    if copies and not exact:
        files = list(map(untangled, files))
    waiting = [_Waiting("", 0, number, batches) for number, batches in enumerate(files)]
    while waiting:
        file = waiting[0]
        if records := next(file.batches, None):
            window.add(records)
            heapq.heapreplace(waiting, _Waiting(records[-1].time, file.turns + 1, file.number, file.batches))
        else:
            heapq.heappop(waiting)
        if waiting and window.is_full():
            yield window.take(waiting[0].time)
    if window.has_timings and notes_timings:
        note("the timings of collectives are left out; `rankfilter comms` shows them")
    yield window.take(None)


class Window:
    """Records that wait for those of other ranks."""

    def __init__(self, launches: Launches, size: int, wanted: Wanted, *, exact: bool, copies: bool = True) -> None:
        self._launches, self._size, self._exact, self._wanted = launches, size, exact, wanted
        self._said: dict[_Key, list[Record]] = collections.defaultdict(list)
        self._scopes: dict[tuple[int, str], _Scope] = {}  # By the launch's number and the role.
        self.has_timings = False  # It has left out batches of the profiler's.
        self._masks: dict[bytes, str] = {}
        self._count = self._bytes = 0
        self._carried = 0  # How many of the records were put back, after the last events were taken.
        self._consoles = Consoles(exact) if copies else None
        self._anyones: dict[Origin, int] = {}  # Origins that name no process, with their launch's number of ranks.
        self._newest: Record | None = None

    def is_full(self) -> bool:
        if self._bytes > 2 * self._size * _RECORD_BYTES:
            return True
        # What was put back is matched again each time, so enough new records must have come to be worth that.
        has_enough_news = self._count - self._carried > max(self._size // 4, self._carried // 2)
        return self._count > self._size and has_enough_news

    def add(self, records: list[Record], *, by_step: bool = False) -> None:
        """With `by_step`, records of different steps never fold. A few records alone don't show which number counts."""
        self._count += len(records)
        self._newest = records[-1] if records else self._newest
        texts = [_text_of(record) if record.fields else record.message for record in records]
        self._bytes += sum(map(len, texts))
        self._bytes += sum(len(value) for record in records for _, value in record.fields if type(value) is str)
        if not self._exact:
            texts = self._masked(texts)
        said, wanted = self._said, self._wanted
        scope, origin = _Scope(Launch(), ""), None  # Those of the record before, which the next mostly shares.
        for record, text, launch in zip(records, texts, self._launches.of_each(records), strict=True):
            if record.origin is not origin or launch is not scope.launch:
                scope, origin = self._scope_of(launch, record.origin.role or "default"), record.origin
                if origin.rank is None and origin not in self._anyones and is_anyones(origin):
                    self._anyones[origin] = launch.least_size
            if wanted and not wanted(record, launch):
                continue
            if record.logger in _OUR_LOGGERS:
                self.has_timings |= record.batch is not None
                if record.batch is not None or record.field("lifecycle") == "continued":
                    continue
                if record.logger == NODE_LOGGER:  # Its numbers are names, which have no spread.
                    text = record.message
                elif record.origin.rank is None:  # A launcher's start is not the ranks'.
                    text += "\0"
            if record.bar and record.bar.is_state and not self._exact:
                text = masked(with_picture_of("", record.message).rstrip())
            if by_step:
                text = f"{text}\0{step_of(record)}"
            said[text, record.level, record.logger, scope].append(record)

    def _masked(self, texts: list[str]) -> list[str]:
        """Few shapes recur among the texts, so the pattern for numbers seldom runs."""
        shapes = shapes_of(texts)
        masks = self._masks
        return [masks.get(shape) or self._mask(shape, text) for shape, text in zip(shapes, texts, strict=True)]

    def _mask(self, shape: bytes, text: str) -> str:
        mask = masked(text)
        if b"0x" not in shape:  # 0x1f and 1x1f have one shape, but not one mask.
            self._masks[shape] = mask
        return mask

    def _scope_of(self, launch: Launch, role: str) -> _Scope:
        key = (launch.number, role)
        scope = self._scopes.get(key) or self._scopes.setdefault(key, _Scope(launch, role))
        scope.launch = launch  # While the files grow, the launches are made anew.
        return scope

    def take(self, horizon: str | None) -> list[Event]:
        """The events that are settled, given that every file has been read up to `horizon`; all if it is None."""
        events = self.take_all()
        settled = len(events)
        if horizon is not None:  # A fifth is kept back, so that a rank that is a little behind still finds its event.
            settled = max(bisect.bisect(events, horizon, key=_time) * 4 // 5, len(events) // 3 + 1)
            settled = self._before_growing_blocks(events, settled)
        self.put_back(events[settled:])
        return events[:settled]

    def _before_growing_blocks(self, events: list[Event], settled: int) -> int:
        """The lines of a console that may yet get more copies wait, as long as there is room."""
        newest = self._newest
        if not (self._consoles and newest and newest.origin in self._anyones):
            return settled
        growing = (place for place in range(settled) if _may_grow(events[place].records, newest, self._size // 5))
        first = next(growing, settled)
        texts = [record.message for event in events[first:] for record in event.records]
        has_room = len(texts) < _LONGEST_BLOCKS * self._size and sum(map(len, texts)) < 4 * self._size * _RECORD_BYTES
        return first if has_room else settled

    def take_all(self) -> list[Event]:
        """In time order."""
        self._drop_replaced_crash_notes()
        events: list[Event] = []
        copies = self._set_copies_aside()
        for key, records in self._said.items():
            *_, scope = key
            groups: Sequence[Sequence[Record]] = [records]
            if len(records) != 1:
                groups = matched(_by_writer(records), exact=self._exact, far=FAR + scope.launch.skew)
            for group in groups:
                first = group[0] if len(group) == 1 else min(group, key=_time)
                if copies:
                    group = [copy for record in group for copy in copies.get(id(record), (record,))]
                events.append(Event(first.time, (first.line // _RUN, first.file, first.line), scope.launch, group, key))
        events.sort(key=attrgetter("time", "place"))
        self._said, self._masks = collections.defaultdict(list), {}
        self._count = self._carried = self._bytes = 0
        return events

    def _set_copies_aside(self) -> dict[int, list[Record]]:
        """Leave only the first of each line's copies in the window. Returns the copies, by the id of that first."""
        if not (self._consoles and self._anyones):
            return {}
        groups = self._consoles.copies_in(self._said, self._anyones)
        later = {id(record) for group in groups for record in group[1:]}
        if later:
            for records in self._said.values():
                records[:] = [record for record in records if id(record) not in later]
        return {id(group[0]): group for group in groups}

    def _drop_replaced_crash_notes(self) -> None:
        """Such a note is shown only if the full record of the exception didn't follow it."""
        last_uncaught: dict[tuple[_Scope, Origin], str] = {}
        for (_, level, logger, scope), records in self._said.items():
            if logger == UNCAUGHT and level == "CRITICAL":
                for record in records:
                    process = (scope, record.origin)
                    last_uncaught[process] = max(record.time, last_uncaught.get(process, ""))
        for key, records in list(self._said.items()):
            _, _, logger, scope = key
            if logger == OWN_LOGGER and records[0].is_crash_note:
                records[:] = [note for note in records if note.time > last_uncaught.get((scope, note.origin), "")]
                if not records:
                    del self._said[key]

    def waiting(self) -> Iterator[Record]:
        return chain.from_iterable(self._said.values())

    def put_back(self, events: list[Event]) -> None:
        for event in events:
            self._said[event.key] += event.records
        self._count = self._carried = sum(map(len, self._said.values()))


def _may_grow(copies: Sequence[Record], newest: Record, lines: int) -> bool:
    """Whether the last copy is within so many lines of the newest, or near enough for the next one to be due."""
    first, last = copies[0], copies[-1]
    spacing = (last.line - first.line) // len(copies)
    return last.file == newest.file and last.origin.rank is None and newest.line - last.line < max(lines, 3 * spacing)


def _text_of(record: Record) -> str:
    """Records fold only if their exceptions are alike too."""
    for name, _ in record.fields:
        if name in _EXCEPTION_FIELDS:
            return f"{record.message}\0{record.field('exc_type') or ''}\0{record.field('exc_message') or ''}"
    return record.message


def _by_writer(records: list[Record]) -> list[list[Record]]:
    """Plain lines that name no writer have the same one."""
    writers: dict[object, list[Record]] = collections.defaultdict(list)
    for origin, run in groupby(records, _origin):
        writers[origin.rank if origin.rank is not None else (origin.node, origin.pid, origin.local_rank)] += run
    return list(writers.values())
