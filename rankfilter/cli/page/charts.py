"""Lays a few series out as charts: the median, the band of the usual ranks, and the ranks that leave it."""

import bisect
import itertools
import math
import re
import statistics
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from rankfilter.cli.page.series import STEP_TIME, Series, Values
from rankfilter.identity.ranks import named
from rankfilter.read.merge.numbers import reach_of

WIDTH, HEIGHT = 300, 110  # Of a chart's inside.

_CHARTS, _NAMED_RANKS = 6, 3
_BY_INTEREST = ("loss", "norm", "reward|acc|ppl|perplexity", "time|throughput|tokens|mem")
_LEAST_TIME = 0.01  # Seconds by which a rank must be slower to stand out.


class _Point(NamedTuple):
    """All ranks' values at one step. Without any that is finite, the three numbers are NaN."""

    step: int
    low: float
    middle: float
    high: float
    outside: dict[int, float]  # By rank.
    not_finite: list[int]


@dataclass
class Chart:
    title: str
    band: str  # These are paths in SVG's notation.
    median: str
    ranks: list[tuple[str, str]]  # Those that leave the band, each with its label.
    not_finite: str
    captions: list[str]
    steps: tuple[int, int]
    scale: tuple[str, str]  # The bottom and the top.


def charts_of(series: Series) -> tuple[list[Chart], int]:
    """The charts, and how many fields are left out."""
    several = {key: by_step for key, by_step in series.fields.items() if len(by_step) > 1}
    times = [key for key in several if key[1] == STEP_TIME]
    fields = sorted((key for key in several if key not in times), key=lambda key: _interest(key[1], several[key]))
    has_roles = len({role for role, _ in several}) > 1
    charts = [
        _chart(f"{key[0]}: {key[1]}" if has_roles else key[1], several[key], is_time=key in times)
        for key in (*fields[:_CHARTS], *times[:2])
    ]
    return charts, max(0, len(fields) - _CHARTS)


def _interest(name: str, by_step: dict[int, Values]) -> tuple[bool, bool, int, int]:
    """First come those that stopped being finite, and last those that never change."""
    sums = [sum(values.numbers) / len(values.numbers) for values in by_step.values()]
    usual = next((place for place, words in enumerate(_BY_INTEREST) if re.search(words, name.lower())), 9)
    return all(map(math.isfinite, sums)), len(set(sums)) == 1, usual, -len(by_step)


def _one_for_each_rank(values: Values) -> Values:
    """A rank may log a field several times in a step, as for micro-batches. Their mean stands for it."""
    if len(set(values.ranks)) == len(values.ranks):
        return values
    by_rank: dict[int, list[float]] = {}
    for rank, value in zip(values.ranks, values.numbers, strict=True):
        by_rank.setdefault(rank, []).append(value)
    means = (sum(value / len(own) for value in own) for own in by_rank.values())
    return Values(array("q", by_rank), array("d", means))


def _point(step: int, values: Values, is_time: bool) -> _Point:
    values = _one_for_each_rank(values)
    pairs = zip(values.ranks, values.numbers, strict=True)
    not_finite = [] if math.isfinite(sum(values.numbers)) else [r for r, value in pairs if not math.isfinite(value)]
    ordered = sorted(filter(math.isfinite, values.numbers) if not_finite else values.numbers)
    if not ordered:
        return _Point(step, math.nan, math.nan, math.nan, {}, not_finite)
    middle = statistics.median_low(ordered)
    reach = max(reach_of(ordered, middle), _LEAST_TIME if is_time else 0.0) if len(ordered) > 2 else math.inf
    usual = ordered[bisect.bisect_left(ordered, middle - reach) : bisect.bisect(ordered, middle + reach)]
    outside = {}
    if len(usual) < len(ordered):
        pairs = zip(values.ranks, values.numbers, strict=True)
        outside = {rank: value for rank, value in pairs if math.isfinite(value) and abs(value - middle) > reach}
    return _Point(step, usual[0], middle, usual[-1], outside, not_finite)


def _chart(title: str, by_step: dict[int, Values], is_time: bool) -> Chart:
    ranks = len(set(by_step[min(by_step)].ranks))
    points = _without_chance_outliers([_point(step, by_step[step], is_time) for step in sorted(by_step)], ranks)
    finite = [point for point in points if math.isfinite(point.middle)]
    odd: dict[int, list[tuple[int, float]]] = {}
    for point in finite:
        for rank, value in point.outside.items():
            odd.setdefault(rank, []).append((point.step, value))
    shown = sorted(odd, key=lambda rank: -len(odd[rank]))[:_NAMED_RANKS]
    heights = [*(own for p in finite for own in (p.low, p.high)), *(value for r in shown for _, value in odd[r])]
    bottom, top = 0.0 if is_time else min(heights, default=0.0), max(heights, default=1.0)
    first, last = points[0].step, points[-1].step

    def x(step: int) -> int:
        return round((step - first) / (last - first) * WIDTH)

    def y(value: float) -> str:
        return f"{HEIGHT * ((top / 2 - value / 2) / (top / 2 - bottom / 2) if top / 2 > bottom / 2 else 0.5):.1f}"

    columns = [(place, list(own)) for place, own in itertools.groupby(finite, lambda point: x(point.step))]
    lows = [f"{place} {y(min(point.low for point in own))}" for place, own in columns]
    highs = [f"{place} {y(max(point.high for point in own))}" for place, own in reversed(columns)]
    middles = [f"{place} {y(statistics.median_low(point.middle for point in own))}" for place, own in columns]
    dots = {rank: {x(step): y(value) for step, value in odd[rank]} for rank in shown}
    bad = [point for point in points if point.not_finite]
    captions = [f"not finite from step {bad[0].step}, first on {named(bad[0].not_finite)[:60]}"] if bad else []
    captions += [f"{len(odd) - len(shown):,} more ranks leave the band"] if len(odd) > len(shown) else []
    return Chart(
        title=title,
        band=f"M{' '.join([*lows, *highs])}z" if columns else "",
        median=f"M{' '.join([*middles, middles[-1]])}" if columns else "",
        ranks=[
            (f"rank {rank}", "".join(f"M{place} {height}h0" for place, height in own.items()))
            for rank, own in dots.items()
        ],
        not_finite="".join(f"M{place} 0v{HEIGHT}" for place in sorted({x(point.step) for point in bad})),
        captions=captions,
        steps=(first, last),
        scale=(f"{bottom:.4g}", f"{top:.4g}") if finite else ("", ""),
    )


def _without_chance_outliers(points: list[_Point], ranks: int) -> list[_Point]:
    """A few ranks may happen to lie close together. So a value must also be far out by the band's usual width."""
    widths = sorted(point.high - point.low for point in points if math.isfinite(point.middle))
    factor = 3 if ranks < 16 else 1.5  # The band of many ranks is wider, and chance matters less.
    reach = factor * widths[len(widths) * 3 // 4] if widths else 0.0
    result = []
    for point in points:
        near = [value for value in point.outside.values() if abs(value - point.middle) <= reach]
        outside = {rank: value for rank, value in point.outside.items() if abs(value - point.middle) > reach}
        result.append(point._replace(low=min([point.low, *near]), high=max([point.high, *near]), outside=outside))
    return result
