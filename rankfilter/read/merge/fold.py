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
from typing import NamedTuple, Protocol

from rankfilter.read.comms.calls import batch_of
from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches.launches import Launches
from rankfilter.read.launches.process import Launch
from rankfilter.read.merge.match import matched
from rankfilter.read.merge.numbers import masked, shapes_of
from rankfilter.read.parse.reader import Reader
from rankfilter.read.record import Origin, Record
from rankfilter.read.why.progress import step_of
from rankfilter.schema import COMMS_LOGGER, OWN_LOGGER

WINDOW = 50_000  # Records.
_PER_RANK = 24  # In a large job, the window holds at least so many of each rank.
_RECORD_BYTES = 300  # A window of longer records holds fewer.
FAR = 600.0  # Seconds between two ranks' lines, beyond any skew of their clocks, that make them two events.
_RUN = 1024  # Files without times take turns by so many lines.
_OUR_LOGGERS = frozenset((OWN_LOGGER, COMMS_LOGGER))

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
    records: Sequence[Record]  # One for each rank.
    key: _Key
    is_late: bool = False  # Under `--follow`, it has been shown for other ranks already.


Wanted = Callable[[Record, Launch], bool] | None


class KnowsLaunches(Protocol):
    def of(self, record: Record) -> tuple[Launch, bool]: ...


class _Waiting(NamedTuple):
    """A file, by the time that it has got to. One without times takes its turn by how far it has been read."""

    time: str
    turns: int
    number: int
    batches: Iterator[list[Record]]


def fold(sources: list[Source], launches: Launches, exact: bool, wanted: Wanted, note: Note) -> Iterator[list[Event]]:
    """Batches of events. With `exact`, only equal texts fold, by their occurrence, as `dedup_key` does."""
    size = max(WINDOW, _PER_RANK * max((len(launch.owners()) for launch in launches.all), default=0))
    block = min(1 << 18, max(2048, size * _RECORD_BYTES // 8 // max(len(sources), 1)))
    window = Window(launches, size, exact, wanted)
    waiting = [_Waiting("", 0, number, Reader(source, note).batches(block)) for number, source in enumerate(sources)]
    while waiting:
        file = waiting[0]
        if records := next(file.batches, None):
            window.add(records)
            heapq.heapreplace(waiting, _Waiting(records[-1].time, file.turns + 1, file.number, file.batches))
        else:
            heapq.heappop(waiting)
        if waiting and window.is_full():
            yield window.take(waiting[0].time)
    yield window.take(None)


class Window:
    """Records that wait for those of other ranks."""

    def __init__(self, launches: KnowsLaunches, size: int, exact: bool, wanted: Wanted) -> None:
        self._launches, self._size, self._exact, self._wanted = launches, size, exact, wanted
        self._said: dict[_Key, list[Record]] = collections.defaultdict(list)
        self._scopes: dict[Origin, _Scope] = {}
        self._by_role: dict[tuple[Launch, str], _Scope] = {}
        self._masks: dict[bytes, str] = {}
        self._count = self._carried = self._bytes = 0

    def is_full(self) -> bool:
        is_large = self._bytes > 2 * self._size * _RECORD_BYTES
        return is_large or self._count > max(self._size, self._carried + self._size // 4)

    def add(self, records: list[Record], by_step: bool = False) -> None:
        """With `by_step`, records of different steps never fold. A few records alone don't show which number counts."""
        self._count += len(records)
        texts = [_text_of(record) if record.fields else record.message for record in records]
        self._bytes += sum(map(len, texts))
        self._bytes += sum(len(value) for record in records for _, value in record.fields if type(value) is str)
        said, wanted, origin = self._said, self._wanted, None
        for record, text in zip(records, texts if self._exact else self._masked(texts), strict=True):
            if record.origin is not origin:
                scope = self._scopes.get(record.origin) or self._scope_of(record)
                origin = record.origin if record.origin in self._scopes else None
            if wanted and not wanted(record, scope.launch):
                continue
            if record.logger in _OUR_LOGGERS:
                if batch_of(record) is not None or record.field("lifecycle") == "continued":
                    continue
                if record.origin.rank is None:  # A launcher's start is not the ranks'.
                    text += "\0"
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

    def _scope_of(self, record: Record) -> _Scope:
        launch, always = self._launches.of(record)
        role = record.origin.role or "default"
        scope = self._by_role.setdefault((launch, role), _Scope(launch, role))
        if always:
            self._scopes[record.origin] = scope
        return scope

    def take(self, horizon: str | None) -> list[Event]:
        """The events that are settled, given that every file has been read up to `horizon`; all if it is None."""
        events = self.take_all()
        settled = len(events)
        if horizon is not None:  # A fifth is kept back, so that a rank that is a little behind still finds its event.
            settled = max(bisect.bisect(events, horizon, key=_time) * 4 // 5, len(events) // 3 + 1)
        self.put_back(events[settled:])
        return events[:settled]

    def take_all(self) -> list[Event]:
        """In time order."""
        events: list[Event] = []
        for key, records in self._said.items():
            *_, scope = key
            groups = (
                [records] if len(records) == 1 else matched(_by_writer(records), self._exact, FAR + scope.launch.skew)
            )
            for group in groups:
                first = group[0] if len(group) == 1 else min(group, key=_time)
                events.append(Event(first.time, (first.line // _RUN, first.file, first.line), scope.launch, group, key))
        events.sort(key=attrgetter("time", "place"))
        self._said, self._masks = collections.defaultdict(list), {}
        self._count = self._carried = self._bytes = 0
        return events

    def waiting(self) -> Iterator[Record]:
        return chain.from_iterable(self._said.values())

    def put_back(self, events: list[Event]) -> None:
        for event in events:
            self._said[event.key] += event.records
        self._count = self._carried = sum(map(len, self._said.values()))


def _text_of(record: Record) -> str:
    """Records fold only if their exceptions are alike too."""
    name, _ = record.fields[-1]
    if name not in ("exc_info", "exc_message", "stack_info"):
        return record.message
    return f"{record.message}\0{record.field('exc_type') or ''}\0{record.field('exc_message') or ''}"


def _by_writer(records: list[Record]) -> list[list[Record]]:
    """Plain lines that name no writer have the same one, and so never fold."""
    writers: dict[object, list[Record]] = collections.defaultdict(list)
    for origin, run in groupby(records, _origin):
        writers[origin.rank if origin.rank is not None else (origin.node, origin.pid, origin.local_rank)] += run
    return list(writers.values())
