"""Says which restart of the job a record belongs to, as the files grow.

Steps are done again after a restart, so only events between two restarts are compared. A restart may be of all ranks or
of one: a process that lives through another's goes on into the next period.
"""

import bisect
import collections
from collections.abc import Iterable

from rankfilter.read.align import by_time
from rankfilter.read.records import Origin, seconds

_TOGETHER = 600.0  # Seconds within which starts may be part of one restart.


class Restarts:
    def __init__(self) -> None:
        self._notes: set[tuple[float, object]] = set()
        self._times: list[float] = []  # Of each restart. Period 0 is before the first.
        self._starts: dict[object, list[tuple[float, int]]] = {}  # By role and rank: the time and period of each start.

    @property
    def latest(self) -> int:
        return len(self._times)

    def add(self, starts: Iterable[tuple[str, Origin]]) -> None:
        """Take the start notes that are new, before any record that follows them."""
        if not (new := {(seconds(time), (origin.role, origin.rank)) for time, origin in starts}):
            return
        self._notes |= new
        self._times, self._starts = [], {}
        close: dict[object, list[float]] = collections.defaultdict(list)
        notes = sorted(self._notes, key=lambda note: note[0])
        for (time, who), (following, _) in zip(notes, [*notes[1:], (float("inf"), None)], strict=True):
            close[who].append(time)
            if following - time > _TOGETHER:
                self._match(close)
                close.clear()

    def _match(self, starts: dict[object, list[float]]) -> None:
        """The rank that started most often gives the restarts, and the others' starts are matched to those."""
        reference = max(starts.values(), key=len)
        slots: list[list[tuple[float, object]]] = [[] for _ in reference]
        for who, times in starts.items():
            for position, time in zip(by_time(times, reference), times, strict=True):
                slots[position].append((time, who))
        for slot in slots:
            if again := [time for time, who in slot if who in self._starts]:
                self._times.append(max([min(again), *self._times[-1:]]))
            for time, who in slot:
                self._starts.setdefault(who, []).append((time, self.latest))

    def period(self, timestamp: str, origin: Origin) -> int:
        """By the time, within what the rank's own starts allow. Those are on its own clock, so skew does no harm."""
        time, starts = seconds(timestamp), self._starts.get((origin.role, origin.rank), [])
        period = bisect.bisect(self._times, time)
        if origin.rank is None or not (position := bisect.bisect(starts, time, key=lambda start: start[0])):
            return period
        period = max(period, starts[position - 1][1])
        return min(period, starts[position][1] - 1) if position < len(starts) else period
