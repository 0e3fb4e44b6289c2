"""Latency and bandwidth for each op, size and group, in bounded memory. The formulas are nccl-tests'."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

# busbw is algbw times this factor of the group's size. An op without a row has no bandwidth.
FACTORS: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), lambda n: (n - 1) / n),
    **dict.fromkeys(("broadcast", "reduce", "send", "recv"), lambda n: 1.0),
}
POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list")

_EXACT_SIZES = 100  # For one op and group. Objects, and a mixture of experts, have a new size at each call.
_BUCKETS = 100  # Of the histogram, for each factor of e: so percentiles are right within 1%.


@dataclass(frozen=True)
class OpStats:
    """The calls of one op, size and group. Times are None if none could be timed; bandwidths are in GB/s."""

    op: str
    bytes: int
    rounded: bool  # The sizes vary, and `bytes` is the next power of two.
    group: str  # Its ranks, as in "0-3".
    group_size: int
    count: int
    total_ms: float | None = None
    mean_ms: float | None = None
    median_ms: float | None = None
    p99_ms: float | None = None
    algbw: float | None = None
    busbw: float | None = None


@dataclass
class _Sums:
    counts: collections.Counter[int | None] = field(default_factory=collections.Counter)  # By rank.
    histogram: collections.Counter[int] = field(default_factory=collections.Counter)
    seconds: float = 0.0
    bytes: int = 0

    def percentile(self, share: float) -> float:
        """In seconds."""
        left = math.ceil(share * self.histogram.total())
        for bucket in sorted(self.histogram):
            left -= self.histogram[bucket]
            if left <= 0:
                break
        return math.exp(bucket / _BUCKETS)


class Table:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, int, bool, str, int], _Sums] = {}  # By the first five fields of OpStats.
        self._sizes: collections.Counter[tuple[str, str]] = collections.Counter()

    def add(self, op: str, size: int, group: str, ranks: int, seconds: float | None, rank: int | None = None) -> None:
        """One rank's part in one call."""
        sums = self._sums.get(key := (op, size, False, group, ranks))
        if sums is None:
            self._sizes[op, group] += 1
            if self._sizes[op, group] > _EXACT_SIZES:
                key = (op, 1 << (size - 1).bit_length(), True, group, ranks)
            sums = self._sums.get(key) or self._sums.setdefault(key, _Sums())
        sums.counts[rank] += 1
        if seconds is not None:
            seconds = max(seconds, 1e-7)
            sums.seconds, sums.bytes = sums.seconds + seconds, sums.bytes + size
            sums.histogram[round(math.log(seconds) * _BUCKETS)] += 1

    def rows(self) -> list[OpStats]:
        """The most time first. A collective counts once, however many ranks measured it."""
        rows = [_row(*key, sums) for key, sums in self._sums.items()]
        return sorted(rows, key=lambda row: -(row.total_ms or 0))


def _row(op: str, size: int, rounded: bool, group: str, group_size: int, sums: _Sums) -> OpStats:
    count = sums.counts.total() if op in POINT_TO_POINT else max(sums.counts.values())
    row = OpStats(op, size, rounded, group, group_size, count)
    if not sums.histogram:
        return row
    mean = sums.seconds / sums.histogram.total()
    row = replace(
        row,
        total_ms=mean * count * 1e3,
        mean_ms=mean * 1e3,
        median_ms=sums.percentile(0.5) * 1e3,
        p99_ms=sums.percentile(0.99) * 1e3,
    )
    if op not in FACTORS:
        return row
    algbw = sums.bytes / sums.seconds / 1e9
    return replace(row, algbw=algbw, busbw=algbw * FACTORS[op](group_size))
