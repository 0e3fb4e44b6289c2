"""Lays one launch out as ranks against time. Ranks that matter get a band of their own."""

import collections
import datetime
import functools
import itertools
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.comms.stragglers import Straggler
from rankfilter.read.evidence.from_records import is_secondary
from rankfilter.read.launches.launch import Launch
from rankfilter.read.record import Record, level_number, seconds
from rankfilter.read.why.verdict import Verdict, numbers_of

_BINS = 140  # Along the time axis. The template draws each 5 pixels wide.
_ORDINARY_BANDS, _LABELLED_BANDS, _MOST_RANKS = 64, 24, 1 << 17
_LINE = 15  # Pixels.

_time, _rank = attrgetter("time"), attrgetter("origin.rank")


class _Mark(NamedTuple):
    """How a rank or a run of ranks stands out."""

    kind: str = ""  # As that of a band.
    note: str = ""


@dataclass
class Band:
    ranks: str
    kind: str  # "culprit", "silent", "straggler", "some" and one of those, or empty.
    note: str
    top: float
    height: float
    has_axis_label: bool
    life: tuple[int, int]  # In bins, from its first line to its last.
    spoke: list[tuple[int, int]]  # Stretches of bins, each as its start and its length.
    errors: list[tuple[int, int]]
    first_error: int | None  # Its bin, if the launch's first error is in this band.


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
        self._ranks_in_bins: list[set[int | None]] = [set() for _ in range(_BINS)]
        self._errors: dict[int, int] = {}  # By rank, a bit for each bin.
        self._first_error: tuple[str, int] | None = None  # Its time and rank. A secondary error doesn't count.

    def add(self, records: Sequence[Record]) -> None:
        """The records of one event, which mostly fall into one bin."""
        if self.role not in (None, records[0].origin.role):
            return
        first, last = min(map(_time, records)), max(map(_time, records))
        first_bin = self._bin(first)
        if first and (first == last or first_bin == self._bin(last)):
            self._ranks_in_bins[first_bin].update(map(_rank, records))
        else:
            for record in filter(_time, records):
                self._ranks_in_bins[self._bin(record.time)].add(record.origin.rank)
        if level_number(records[0].level) >= logging.ERROR:
            self._add_errors(records)

    def _add_errors(self, records: Sequence[Record]) -> None:
        for record in records:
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
        return max(0, min(_BINS - 1, int((seconds(time) - self._start) / (self._end - self._start or 1) * _BINS)))

    def ticks(self) -> list[tuple[float, str]]:
        """Places on the time axis, each as its bin and its label."""
        span = self._end - self._start
        form = _form_of_times(span)
        moments = (
            datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=self._start + span * n / 4) for n in range(5)
        )
        return [(_BINS * n / 4, moment.strftime(form)[:12]) for n, moment in enumerate(moments)]

    def bands(self, verdict: Verdict, stragglers: list[Straggler]) -> list[Band]:
        """None at all unless lines have ranks, and times that differ."""
        if not self._spoke or self._end <= self._start:
            return []
        first_time, first_rank = self._first_error or ("", None)
        marks = _marks(verdict, stragglers, first_rank)
        victims = numbers_of(verdict.victims)
        ranks = sorted({*range(min(self._launch.world_size or 0, _MOST_RANKS)), *self._spoke, *marks, *victims})
        bands: list[Band] = []
        top, last_label = 0.0, -math.inf  # In pixels from the top.
        for run, (kind, note) in _rows(ranks, marks, first_rank):
            height = max(min(_LINE + 5, 300 * len(run) / len(ranks)), _LINE if note else 0.5)
            middle = top + height / 2
            if note and middle - last_label < _LINE - 2:  # The label above would overlap this one, so it gives way.
                next(band for band in reversed(bands) if band.has_axis_label).has_axis_label = False
            has_label = height >= _LINE or middle - last_label >= 3 * _LINE
            spoke = _stretches(_union(self._spoke, run))
            bands.append(
                Band(
                    ranks=as_ranges(run),
                    kind=kind,
                    note=note,
                    top=top,
                    height=height,
                    has_axis_label=has_label,
                    life=(spoke[0][0], sum(spoke[-1])) if spoke else (0, 0),
                    spoke=spoke,
                    errors=_stretches(_union(self._errors, run)),
                    first_error=self._bin(first_time) if first_rank in run else None,
                )
            )
            top += height
            if has_label:
                last_label = middle
        return bands


def _marks(verdict: Verdict, stragglers: list[Straggler], first_error_rank: int | None) -> dict[int, _Mark]:
    """For each rank that matters. A culprit that is also silent is drawn as silent, and its note says both."""
    marks = {one.rank: _Mark("straggler", f"straggler, {one.delay_s:.3g} s") for one in stragglers}
    for kind, ranks in (("silent", verdict.silent), ("culprit", verdict.culprits)):
        for rank in ranks:
            if rank.number is None:
                continue
            earlier, node = marks.get(rank.number, _Mark()).kind, rank.state.origin.node
            note = ", ".join(filter(None, [kind, earlier, node and f"on {node[:16]}"]))
            marks[rank.number] = _Mark("silent" if earlier == "silent" else kind, note)
    if first_error_rank is not None:
        kind, note = marks.get(first_error_rank, _Mark())
        marks[first_error_rank] = _Mark(kind, f"{note}; first error" if note else "first error")
    return marks


def _form_of_times(span: float) -> str:
    if span > 86_400:
        return "%m-%d %H:%M"
    return "%H:%M:%S" if span > 8 else "%H:%M:%S.%f"


def _rows(ranks: list[int], marks: dict[int, _Mark], first_error_rank: int | None) -> list[tuple[list[int], _Mark]]:
    """Runs of ranks, each with its mark. Where too many are marked, a run only shows that it has some."""
    runs = _runs(ranks, marks)
    if sum(run[0] in marks for run in runs) <= _LABELLED_BANDS:
        return [(run, marks.get(run[0], _Mark())) for run in runs]
    kinds = collections.Counter(mark.kind for mark in marks.values() if mark.kind)
    legend = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) + ", in the marked rows"
    rows = []
    only_the_first_error = {} if first_error_rank is None else {first_error_rank: marks[first_error_rank]}
    for run in _runs(ranks, only_the_first_error):
        if first_error_rank in run:
            rows.append((run, marks[run[0]]))
        elif kind := next((marks[rank].kind for rank in run if rank in marks), ""):
            rows.append((run, _Mark(f"some {kind}", legend)))
            legend = ""  # Only the first such row has it.
        else:
            rows.append((run, _Mark()))
    return rows


def _runs(ranks: list[int], marks: dict[int, _Mark]) -> list[list[int]]:
    """Neighbours with the same mark make one run. The other ranks are shared out evenly."""
    ranks_in_a_band = math.ceil(len(ranks) / _ORDINARY_BANDS)
    keys = {rank: marks.get(rank, index // ranks_in_a_band) for index, rank in enumerate(ranks)}
    return [list(run) for _, run in itertools.groupby(ranks, keys.get)]


def _union(bits: dict[int, int], ranks: list[int]) -> int:
    result = 0
    for rank in ranks:
        result |= bits.get(rank, 0)
    return result


def _stretches(bits: int) -> list[tuple[int, int]]:
    """Each stretch of set bits, as its start and its length."""
    return [(ones.start(), len(ones[0])) for ones in re.finditer("1+", f"{bits:b}"[::-1])]
