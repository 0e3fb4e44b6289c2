"""Lays a few series out as charts: the median, the band of the usual ranks, and the ranks that leave it."""

import bisect
import itertools
import math
import re
import statistics
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from rankfilter.cli.page.series import NO_RANK, STEP_TIME, AllSeries, Values
from rankfilter.identity.ranks import named
from rankfilter.read.merge.spread import reach_of

_WIDTH, _HEIGHT = 300, 110  # Of a chart's inside, as in the template.
_MOST_CHARTS = 6
_MOST_NAMED_RANKS = 3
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
    axis: str  # `step`; or `line`, where the lines have no step and are counted.
    band: str  # These are paths in SVG's notation.
    median: str
    ranks: list[tuple[str, str]]  # Those that leave the band, each with its label.
    not_finite: str
    captions: list[str]
    steps: tuple[int, int]
    scale: tuple[str, str]  # The bottom and the top.


class _Axes(NamedTuple):
    """Turns steps and values into places in a chart."""

    first: int
    last: int
    bottom: float
    top: float

    def x(self, step: int) -> int:
        return round((step - self.first) / (self.last - self.first) * _WIDTH)

    def y(self, value: float) -> str:
        span = self.top / 2 - self.bottom / 2  # The difference of halves can't overflow.
        share = (self.top / 2 - value / 2) / span if span > 0 else 0.5
        return f"{_HEIGHT * share:.1f}"


def charts_of(series: AllSeries) -> tuple[list[Chart], int]:
    """The charts, and how many fields are left out."""
    fields = series.fields()
    times = [(role, name) for role, name in fields if name == STEP_TIME]
    others = sorted((key for key in fields if key not in times), key=lambda key: _interest(key[1], fields[key]))
    has_roles = len({role for role, _ in fields}) > 1
    charts = []
    for role, name in (*others[:_MOST_CHARTS], *times[:2]):
        by_step = fields[role, name]
        axis = "line" if by_step is series.by_line.fields.get((role, name)) else "step"
        charts.append(_chart(f"{role}: {name}" if has_roles else name, axis, by_step, is_time=name == STEP_TIME))
    return charts, max(0, len(others) - _MOST_CHARTS)


def _interest(name: str, by_step: dict[int, Values]) -> tuple[bool, bool, int, int]:
    """A key to sort by. First come the fields that stopped being finite, and last those that never change."""
    means = [sum(values.numbers) / len(values.numbers) for values in by_step.values()]
    places = (place for place, words in enumerate(_BY_INTEREST) if re.search(words, name.lower()))
    return all(map(math.isfinite, means)), len(set(means)) == 1, next(places, len(_BY_INTEREST)), -len(by_step)


def _one_for_each_rank(values: Values) -> Values:
    """A rank may log a field several times in a step, as for micro-batches. Their mean stands for it."""
    if len(set(values.ranks)) == len(values.ranks):
        return values
    by_rank: dict[int, list[float]] = {}
    for rank, value in zip(values.ranks, values.numbers, strict=True):
        by_rank.setdefault(rank, []).append(value)
    means = (sum(value / len(own) for value in own) for own in by_rank.values())
    return Values(array("q", by_rank), array("d", means))


def _point(step: int, values: Values, *, is_time: bool) -> _Point:
    values = _one_for_each_rank(values)
    not_finite = []
    if not math.isfinite(sum(values.numbers)):
        pairs = zip(values.ranks, values.numbers, strict=True)
        not_finite = [rank for rank, value in pairs if not math.isfinite(value)]
    ordered = sorted(filter(math.isfinite, values.numbers) if not_finite else values.numbers)
    if not ordered:
        return _Point(step, math.nan, math.nan, math.nan, {}, not_finite)
    middle = statistics.median_low(ordered)
    reach = reach_of(ordered, middle) if len(ordered) > 2 else math.inf
    reach = max(reach, _LEAST_TIME if is_time else 0.0)
    usual = ordered[bisect.bisect_left(ordered, middle - reach) : bisect.bisect(ordered, middle + reach)]
    outside = {}
    if len(usual) < len(ordered):
        pairs = zip(values.ranks, values.numbers, strict=True)
        outside = {rank: value for rank, value in pairs if math.isfinite(value) and abs(value - middle) > reach}
    return _Point(step, usual[0], middle, usual[-1], outside, not_finite)


def _chart(title: str, axis: str, by_step: dict[int, Values], *, is_time: bool) -> Chart:
    points = [_point(step, by_step[step], is_time=is_time) for step in sorted(by_step)]
    points = _without_chance_outliers(points, rank_count=len(set(by_step[min(by_step)].ranks)))
    finite = [point for point in points if math.isfinite(point.middle)]
    broken = [point for point in points if point.not_finite]
    outliers = _outliers_by_rank(finite)
    shown = dict(list(outliers.items())[:_MOST_NAMED_RANKS])

    heights = [height for point in finite for height in (point.low, point.high)]
    heights += [value for values in shown.values() for value in values.values()]
    bottom = 0.0 if is_time else min(heights, default=0.0)
    axes = _Axes(points[0].step, points[-1].step, bottom, max(heights, default=1.0))

    captions = []
    if broken:
        first = [rank for rank in broken[0].not_finite if rank != NO_RANK]
        do_others_log_it = 0 < len(first) < len(set(by_step[broken[0].step].ranks))
        where = f", first on {named(first)[:60]}" if do_others_log_it else ""
        captions.append(f"not finite from {axis} {broken[0].step}{where}")
    if len(outliers) > len(shown):
        captions.append(f"{len(outliers) - len(shown):,} more ranks leave the band")
    band, median = _band_and_median(finite, axes) if finite else ("", "")
    return Chart(
        title=title,
        axis=axis,
        band=band,
        median=median,
        ranks=[(f"rank {rank}", _dots(values, axes)) for rank, values in shown.items()],
        not_finite="".join(f"M{x} 0v{_HEIGHT}" for x in sorted({axes.x(point.step) for point in broken})),
        captions=captions,
        steps=(axes.first, axes.last),
        scale=(_label(axes.bottom), _label(axes.top)) if finite else ("", ""),
    )


def _label(value: float) -> str:
    """Beside an exponent there is room for fewer digits."""
    text = f"{value:.4g}"
    return f"{value:.3g}" if "e" in text else text


def _outliers_by_rank(points: list[_Point]) -> dict[int, dict[int, float]]:
    """By rank and step, the values outside the band. The rank with the most comes first."""
    found: dict[int, dict[int, float]] = {}
    for point in points:
        for rank, value in point.outside.items():
            found.setdefault(rank, {})[point.step] = value
    return {rank: found[rank] for rank in sorted(found, key=lambda rank: -len(found[rank]))}


def _band_and_median(points: list[_Point], axes: _Axes) -> tuple[str, str]:
    """Steps that fall into the same column of the chart are drawn as one."""
    lows, highs, middles = [], [], []
    for x, group in itertools.groupby(points, lambda point: axes.x(point.step)):
        column = list(group)
        lows.append(f"{x} {axes.y(min(point.low for point in column))}")
        highs.append(f"{x} {axes.y(max(point.high for point in column))}")
        middles.append(f"{x} {axes.y(statistics.median_low(point.middle for point in column))}")
    # The last point is repeated, so that a single one still shows.
    return f"M{' '.join([*lows, *reversed(highs)])}z", f"M{' '.join([*middles, middles[-1]])}"


def _dots(by_step: dict[int, float], axes: _Axes) -> str:
    one_for_each_column = {axes.x(step): axes.y(value) for step, value in by_step.items()}
    return "".join(f"M{x} {y}h0" for x, y in one_for_each_column.items())


def _without_chance_outliers(points: list[_Point], rank_count: int) -> list[_Point]:
    """A few ranks may happen to lie close together. So a value must also be far out by the band's usual width."""
    widths = sorted(point.high - point.low for point in points if math.isfinite(point.middle))
    factor = 3 if rank_count < 16 else 1.5  # The band of many ranks is wider, and chance matters less.
    reach = factor * widths[len(widths) * 3 // 4] if widths else 0.0
    result = []
    for point in points:
        near = [value for value in point.outside.values() if abs(value - point.middle) <= reach]
        outside = {rank: value for rank, value in point.outside.items() if abs(value - point.middle) > reach}
        result.append(point._replace(low=min([point.low, *near]), high=max([point.high, *near]), outside=outside))
    return result
