"""Lays one launch out as ranks against time. Ranks that matter get a band of their own, however many there are."""

import itertools
import logging
import re
from dataclasses import dataclass

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.fold import Event
from rankfilter.read.launches import Launch
from rankfilter.read.records import level_number, seconds
from rankfilter.read.stragglers import Straggler
from rankfilter.read.verdict import Verdict

BINS = 140
_ORDINARY_BANDS, _LABELLED_BANDS, _MOST_RANKS = 64, 24, 1 << 17
_LINE = 15  # Pixels.


@dataclass
class Band:
    ranks: str
    kind: str  # "culprit", "silent", "straggler", or empty.
    note: str
    top: float
    height: float
    has_axis_label: bool
    life: tuple[int, int]  # In bins, from its first line to its last.
    spoke: list[tuple[int, int]]
    errors: list[tuple[int, int]]
    first_error: int | None


class Picture:
    def __init__(self, launch: Launch) -> None:
        processes = [process for found in launch.ranks.values() for process in found]
        self._launch = launch
        self._start = min((seconds(process.first) for process in processes if process.first), default=0.0)
        self._end = max((seconds(process.last) for process in processes), default=0.0)
        self._spoke: dict[int, int] = {}  # By rank, a bit for each bin.
        self._errors: dict[int, int] = {}
        self._first_errors: dict[int, str] = {}

    def add(self, event: Event) -> None:
        is_error = level_number(event[3][0][1]) >= logging.ERROR
        for row in event[3]:
            if row[0] and (rank := row[4].rank) is not None:
                bit = 1 << self._bin(row[0])
                self._spoke[rank] = self._spoke.get(rank, 0) | bit
                if is_error:
                    self._errors[rank] = self._errors.get(rank, 0) | bit
                    self._first_errors.setdefault(rank, row[0])

    def _bin(self, time: str) -> int:
        return max(0, min(BINS - 1, int((seconds(time) - self._start) / (self._end - self._start or 1) * BINS)))

    def ticks(self) -> list[tuple[float, float]]:
        """Places on the time axis: each as its bin, and its seconds since 1970."""
        return [(BINS * part / 4, self._start + (self._end - self._start) * part / 4) for part in range(5)]

    def bands(self, verdict: Verdict, stragglers: list[Straggler]) -> list[Band]:
        """None at all if no line has both a rank and a time."""
        if not self._spoke:
            return []
        marks = {one.rank: ("straggler", f"straggler, {one.delay_s:.3g} s") for one in stragglers}
        for kind, fates in (("silent", verdict.silent), ("culprit", verdict.culprits)):
            for fate in (fate for fate in fates if fate.rank is not None):
                was = marks.get(fate.rank or 0, ("", ""))[0]
                words = [kind, *([was] if was else []), *([f"on {fate.node[:24]}"] if fate.node else [])]
                marks[fate.rank or 0] = "silent" if was == "silent" else kind, ", ".join(words)
        first = min(self._first_errors, key=self._first_errors.__getitem__, default=None)
        if first is not None:
            kind, note = marks.get(first, ("", ""))
            marks[first] = kind, f"{note}; first error" if note else "first error"

        ranks = sorted({*range(min(self._launch.world_size or 0, _MOST_RANKS)), *self._spoke, *marks})
        share = -(-len(ranks) // _ORDINARY_BANDS)
        runs = [list(run) for _, run in itertools.groupby(ranks, lambda rank: marks.get(rank) or rank // share)]
        crowded = sum(run[0] in marks for run in runs) > _LABELLED_BANDS
        bands: list[Band] = []
        top, labelled = 0.0, -99.0
        for run in runs:
            kind, note = marks.get(run[0], ("", ""))
            height = min(_LINE + 5, 300 * len(run) / len(ranks))
            height = max(height, _LINE if note and (not crowded or first in run) else 1 if note else 0.5)
            spoke, errors = (_union(bits, run) for bits in (self._spoke, self._errors))
            is_labelled = height >= _LINE or top + height / 2 - labelled >= 3 * _LINE
            if height >= _LINE and bands and top + height / 2 - labelled < _LINE - 2:
                next(band for band in reversed(bands) if band.has_axis_label).has_axis_label = False
            labelled = top + height / 2 if is_labelled else labelled
            life = (max(0, (spoke & -spoke).bit_length() - 1), spoke.bit_length())
            at = self._bin(self._first_errors[first]) if first is not None and first in run else None
            note = note if height >= _LINE else ""
            bands.append(
                Band(as_ranges(run), kind, note, top, height, is_labelled, life, _runs(spoke), _runs(errors), at)
            )
            top += height
        return bands


def _union(bits: dict[int, int], ranks: list[int]) -> int:
    result = 0
    for rank in ranks:
        result |= bits.get(rank, 0)
    return result


def _runs(bits: int) -> list[tuple[int, int]]:
    """Each run of set bits, as its start and its length."""
    return [(run.start(), len(run[0])) for run in re.finditer("1+", f"{bits:b}"[::-1])]
