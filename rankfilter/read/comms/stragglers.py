"""Who made the others wait. No two ranks' clocks are compared.

A collective that needs every rank's input ends on all of them together. So from one such end to the next the same time
passes on each, and the rank that spent the least of it inside collectives is the one that the others waited for.
Counting all its calls in between clears a rank that was only late because it had waited elsewhere.
"""

import collections
import heapq
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

_MEETINGS = {
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "all_gather_object",
    "barrier",
    "monitored_barrier",
}
_NOISE = 0.002  # Seconds of lateness that say nothing.
_ONE_OFFS = 2  # A rank's longest delays, such as its start-up, which don't make it a straggler.
_MAX_WAITING = 500_000  # Ranks' parts of calls that are kept until the rest are read.

Group = tuple[str, frozenset[int]]


@dataclass(frozen=True)
class Straggler:
    rank: int
    delay_s: float  # In all.
    calls: int  # To which it came late.
    share: float  # Of the time from the group's first call to its last.


class _Part(NamedTuple):
    blocked: float  # The rank's time in all calls, up to the end of this one.
    follows: bool  # It was under way together with the call before it.
    start: float  # Negative before the rank's first call.


@dataclass
class _Lateness:
    seconds: float = 0.0
    calls: int = 0
    longest: list[float] = field(default_factory=lambda: [0.0] * _ONE_OFFS)

    @property
    def without_one_offs(self) -> float:
        return self.seconds - sum(self.longest)


class _Meetings:
    """One group's calls, once all its ranks' parts are there."""

    def __init__(self, ranks: frozenset[int]) -> None:
        self.ranks = ranks
        self.late = {rank: _Lateness() for rank in ranks}
        self.span, self.compared = 0.0, 0
        self._number = 0
        self._counted: dict[int, _Part] = dict.fromkeys(ranks, _Part(0.0, follows=False, start=-1.0))
        self._latest: dict[int, _Part] = {}

    def add(self, number: int, parts: dict[int, _Part]) -> None:
        """Of calls that were under way together, as DDP's buckets are, only the last one held anybody up."""
        if number > self._number:
            if not any(part.follows for part in parts.values()):
                self.count()
            self._number, self._latest = number, parts

    def count(self) -> None:
        before, now = self._counted, self._latest
        spent = {rank: part.blocked - before[rank].blocked for rank, part in now.items() if rank in before}
        if len(spent) > 1:
            self.compared += 1
            usual = statistics.median_high(spent.values())
            for rank, seconds in spent.items():
                if usual - seconds > _NOISE:
                    late = self.late[rank]
                    late.seconds, late.calls = late.seconds + usual - seconds, late.calls + 1
                    heapq.heappushpop(late.longest, usual - seconds)
            rank = next(iter(spent))
            if before[rank].start >= 0:
                self.span += now[rank].start - before[rank].start
        self._counted, self._latest = now or before, {}

    def stragglers(self) -> list[Straggler]:
        """Those that cost a hundredth of the time and thrice what is usual, and too often or too much for chance."""
        if self.span <= 0:
            return []
        usual_delay = statistics.median_low(late.without_one_offs for late in self.late.values())
        usual_calls = statistics.median_low(late.calls for late in self.late.values())
        found = []
        for rank, late in self.late.items():
            is_costly = late.without_one_offs > max(3 * usual_delay, self.span / 100)
            # By chance, two counts differ by about the square root of their sum.
            is_often = late.calls - usual_calls > 3 * (late.calls + usual_calls) ** 0.5
            is_much = late.without_one_offs > max(self.span / 10, 5 * _NOISE * late.calls)
            if is_costly and (is_often or is_much):
                found.append(Straggler(rank, late.seconds, late.calls, min(1.0, late.seconds / self.span)))
        return found


class Waits:
    """Takes each rank's calls in its own order, and the ranks in any."""

    def __init__(self, ranks: set[int]) -> None:
        self._ranks = ranks
        self._blocked: dict[int, tuple[float, float]] = {}  # By rank: its time in calls, and the last end of one.
        self._before: dict[int, tuple[Group, tuple[float, float]]] = {}  # Its latest call's group, and that before it.
        self._groups: dict[Group, _Meetings] = {}
        self._waiting: collections.OrderedDict[tuple[Group, int], dict[int, _Part]] = collections.OrderedDict()
        self._size = 0  # How many parts are waiting.

    @property
    def has_compared(self) -> bool:
        return any(meetings.compared > _ONE_OFFS for meetings in self._groups.values())

    def add(self, rank: int, op: str, group: Group, number: int, start: float, end: float, *, follows: bool) -> None:
        """The rank waited from `start` to `end`. Time in several calls at once counts once."""
        if not (follows and rank in self._before and self._before[rank][0] == group):
            self._before[rank] = group, self._blocked.get(rank, (0.0, start))
        blocked, until = self._before[rank][1]
        blocked += max(0.0, end - max(start, until))
        self._blocked[rank] = blocked, max(until, end) if end > start else until
        if op not in _MEETINGS or end == start or rank not in group[1]:
            return
        meetings = self._groups.get(group) or self._groups.setdefault(group, _Meetings(group[1] & self._ranks | {rank}))
        parts = self._waiting.setdefault((group, number), {})
        if rank not in parts:
            self._size += 1
        parts[rank] = _Part(blocked, follows, start)
        if len(parts) == len(meetings.ranks):
            self._pass_on((group, number))
        if self._size > _MAX_WAITING:
            self._pass_on(next(iter(self._waiting)))

    def _pass_on(self, call: tuple[Group, int]) -> None:
        parts = self._waiting.pop(call)
        self._size -= len(parts)
        self._groups[call[0]].add(call[1], parts)

    def stragglers(self) -> list[Straggler]:
        """The worst first. One delay shows in each of a rank's groups, so only its worst group counts."""
        for call in list(self._waiting):
            self._pass_on(call)
        for meetings in self._groups.values():
            meetings.count()
        found = [straggler for meetings in self._groups.values() for straggler in meetings.stragglers()]
        worst = {straggler.rank: straggler for straggler in sorted(found, key=lambda one: one.delay_s)}
        return sorted(worst.values(), key=lambda one: -one.delay_s)
