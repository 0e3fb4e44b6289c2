"""Lays one launch out as ranks against time. Ranks that matter get a band of their own."""

import collections
import datetime
import functools
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.comms.stragglers import Straggler
from rankfilter.read.launches.process import Launch
from rankfilter.read.record import Record, level_number, seconds
from rankfilter.read.why.from_records import is_secondary
from rankfilter.read.why.verdict import Verdict, numbers_of

BINS = 140
_ORDINARY_BANDS, _LABELLED_BANDS, _MOST_RANKS = 64, 24, 1 << 17
_LINE = 15  # Pixels.

_time, _rank = attrgetter("time"), attrgetter("origin.rank")


@dataclass
class Band:
    ranks: str
    kind: str  # "culprit", "silent", "straggler", "some" and one of those, or empty.
    note: str
    top: float
    height: float
    has_axis_label: bool
    life: tuple[int, int]  # In bins, from its first line to its last.
    spoke: list[tuple[int, int]]
    errors: list[tuple[int, int]]
    first_error: int | None


class Picture:
    def __init__(self, launch: Launch, verdict: Verdict) -> None:
        """Where each role counts its own ranks, it shows the culprits' role, or else the first."""
        roles = {rank.state.origin.role for rank in verdict.culprits}
        self.role = None
        if launch.roles:
            launch = next((own for own in launch.roles if own.role in roles), launch.roles[0])
            self.role = launch.role
        processes = [process for found in launch.ranks.values() for process in found]
        self._launch = launch
        self._start = min((seconds(process.first) for process in processes if process.first), default=0.0)
        self._end = max((seconds(process.last) for process in processes), default=0.0)
        self._ranks_in_bins: list[set[int | None]] = [set() for _ in range(BINS)]
        self._errors: dict[int, int] = {}  # By rank, a bit for each bin.
        self._first_error: tuple[str, int] | None = None  # Its time and rank. A secondary error doesn't count.

    def add(self, records: Sequence[Record]) -> None:
        """The records of one event, which mostly fall into one bin."""
        if self.role not in (None, records[0].origin.role):
            return
        first, last = min(map(_time, records)), max(map(_time, records))
        place = self._bin(first)
        if first and (first == last or place == self._bin(last)):
            self._ranks_in_bins[place].update(map(_rank, records))
        else:
            for record in filter(_time, records):
                self._ranks_in_bins[self._bin(record.time)].add(record.origin.rank)
        for record in records if level_number(records[0].level) >= logging.ERROR else ():
            if record.time and (rank := record.origin.rank) is not None:
                self._errors[rank] = self._errors.get(rank, 0) | 1 << self._bin(record.time)
                if (not self._first_error or record.time < self._first_error[0]) and not is_secondary(record):
                    self._first_error = record.time, rank

    @functools.cached_property
    def _spoke(self) -> dict[int, int]:
        """By rank, a bit for each bin in which it logged."""
        bits: dict[int, int] = collections.defaultdict(int)
        for place, ranks in enumerate(self._ranks_in_bins):
            for rank in ranks:
                if rank is not None:
                    bits[rank] |= 1 << place
        return dict(bits)

    def _bin(self, time: str) -> int:
        return max(0, min(BINS - 1, int((seconds(time) - self._start) / (self._end - self._start or 1) * BINS)))

    def ticks(self) -> list[tuple[float, str]]:
        """Places on the time axis, each as its bin and its label."""
        span = self._end - self._start
        form = "%m-%d %H:%M" if span > 86_400 else "%H:%M:%S" if span > 8 else "%H:%M:%S.%f"
        moments = (
            datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=self._start + span * n / 4) for n in range(5)
        )
        return [(BINS * n / 4, moment.strftime(form)[:12]) for n, moment in enumerate(moments)]

    def bands(self, verdict: Verdict, stragglers: list[Straggler]) -> list[Band]:
        """None at all unless lines have ranks, and times that differ."""
        if not self._spoke or self._end <= self._start:
            return []
        first_time, first = self._first_error or ("", None)
        marks = _marks(verdict, stragglers, first)
        victims = numbers_of(verdict.victims)
        ranks = sorted({*range(min(self._launch.world_size or 0, _MOST_RANKS)), *self._spoke, *marks, *victims})
        bands: list[Band] = []
        top, labelled = 0.0, -99.0
        for run, kind, note in _rows(ranks, marks, first):
            height = max(min(_LINE + 5, 300 * len(run) / len(ranks)), _LINE if note else 0.5)
            middle = top + height / 2
            if note and middle - labelled < _LINE - 2:
                next(band for band in reversed(bands) if band.has_axis_label).has_axis_label = False
            has_label = height >= _LINE or middle - labelled >= 3 * _LINE
            spoke, errors = _union(self._spoke, run), _union(self._errors, run)
            life = (max(0, (spoke & -spoke).bit_length() - 1), spoke.bit_length())
            at = self._bin(first_time) if first in run else None
            bands.append(
                Band(as_ranges(run), kind, note, top, height, has_label, life, _runs(spoke), _runs(errors), at)
            )
            top, labelled = top + height, middle if has_label else labelled
        return bands


def _marks(verdict: Verdict, stragglers: list[Straggler], first_error: int | None) -> dict[int, tuple[str, str]]:
    """For each rank that matters, its kind and its note."""
    marks = {one.rank: ("straggler", f"straggler, {one.delay_s:.3g} s") for one in stragglers}
    for kind, ranks in (("silent", verdict.silent), ("culprit", verdict.culprits)):
        for rank, node in ((own.number, own.state.origin.node) for own in ranks if own.number is not None):
            was = marks.get(rank, ("", ""))[0]
            words = [kind, was, node and f"on {node[:16]}"]
            marks[rank] = "silent" if was == "silent" else kind, ", ".join(filter(None, words))
    if first_error is not None:
        kind, note = marks.get(first_error, ("", ""))
        marks[first_error] = kind, f"{note}; first error" if note else "first error"
    return marks


def _rows(ranks: list[int], marks: dict[int, tuple[str, str]], first: int | None) -> list[tuple[list[int], str, str]]:
    """Runs of ranks, each with its kind and note. Where too many are marked, a run only shows that it has some."""
    share = -(-len(ranks) // _ORDINARY_BANDS)

    def runs(own: dict[int, tuple[str, str]]) -> list[list[int]]:
        groups = itertools.groupby(enumerate(ranks), lambda pair: own.get(pair[1]) or pair[0] // share)
        return [[rank for _, rank in run] for _, run in groups]

    apart = runs(marks)
    if sum(run[0] in marks for run in apart) <= _LABELLED_BANDS:
        return [(run, *marks.get(run[0], ("", ""))) for run in apart]
    kinds = collections.Counter(kind for kind, _ in marks.values() if kind)
    legend = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) + ", in the marked rows"
    rows = []
    for run in runs({} if first is None else {first: marks[first]}):
        kind = next((marks[rank][0] for rank in run if rank in marks), "")
        if first in run:
            rows.append((run, *marks[run[0]]))
        else:
            rows.append((run, kind and f"some {kind}", legend if kind else ""))
            legend = "" if kind else legend
    return rows


def _union(bits: dict[int, int], ranks: list[int]) -> int:
    result = 0
    for rank in ranks:
        result |= bits.get(rank, 0)
    return result


def _runs(bits: int) -> list[tuple[int, int]]:
    """Each run of set bits, as its start and its length."""
    return [(run.start(), len(run[0])) for run in re.finditer("1+", f"{bits:b}"[::-1])]
