"""Says how a value differs between ranks."""

import bisect
import collections
import itertools
import math
import statistics
from collections.abc import Sequence

from rankfilter.identity.ranks import named

_FEW = 3  # So many values that stand out are named.
_LISTED = 8  # Where no rank is known, up to so many different values are all listed.

_Value = str | float


def spread(ranks: Sequence[int | None], values: Sequence[_Value]) -> str:
    """One value per rank, in a few words: the range, and which ranks stand out."""
    counts = collections.Counter(values)
    if len(counts) == 1:
        return str(values[0])
    if all(map(str.__eq__, map(str, ranks), map(str, values))):
        return "<rank>"
    numbers = _finite(list(counts))
    if ranks.count(None) == len(ranks):
        return _without_ranks(counts, numbers, values)
    [(common, most)] = counts.most_common(1)
    has_a_majority = len(counts) <= _FEW and most > len(values) / 2
    usual = [common] if has_a_majority else _usual(numbers, values, len(counts))
    odd = list(itertools.filterfalse(set(usual).__contains__, counts)) if len(usual) < len(counts) else []
    ends = [usual[0], usual[-1]] if len(usual) > 1 else usual
    brief = _brief([*ends, *odd[:_FEW]], numbers)
    parts = ["..".join(dict.fromkeys(brief[value] for value in ends))] if ends else []
    for value in odd[:_FEW]:
        holders = [rank for rank, own in zip(ranks, values, strict=True) if own == value]
        parts.append(f"{brief[value]} on {_ranks(holders)}")
    if len(odd) > _FEW:
        parts.append(f"{len(odd) - _FEW} more values")
    return f"<{'; '.join(parts)}>"


def _without_ranks(counts: collections.Counter[_Value], numbers: dict[_Value, float], values: Sequence[_Value]) -> str:
    """A few values are all listed. Of many, the range is given, and those that stand out."""
    are_even = len(set(counts.values())) == 1
    if len(counts) <= _LISTED and not (are_even and _count_up(list(counts))):
        listed = (str(own) if are_even or counts[own] == 1 else f"{own} ×{counts[own]}" for own in counts)
        return f"<{', '.join(listed)}>"
    usual = _usual(numbers, values, len(counts))
    odd = list(itertools.filterfalse(set(usual).__contains__, counts))
    parts = [f"{usual[0]}..{usual[-1]}"] if len(usual) > 1 else list(map(str, usual))
    parts += [str(value) for value in odd[:_FEW]]
    if len(odd) > _FEW:
        parts.append(f"{len(odd) - _FEW} more values")
    return f"<{'; '.join(parts)}>"


def _count_up(values: list[_Value]) -> bool:
    """Whether their range says it all, as for 0, 1, 2 and 3."""
    whole = [int(text) for text in map(str, values) if text.isdecimal() and len(text) < 19]
    return len(whole) == len(values) > 2 and max(whole) - min(whole) == len(whole) - 1


def _brief(values: list[_Value], numbers: dict[_Value, float]) -> dict[_Value, str]:
    """Long fractions in five digits, if that still tells them all apart."""
    full = {value: str(value) for value in values}
    brief = {
        value: f"{numbers[value]:.5g}" if value in numbers and "." in text and len(text) > 10 else text
        for value, text in full.items()
    }
    return brief if len(set(brief.values())) == len(brief) else full


def _ranks(ranks: list[int | None]) -> str:
    return named([rank for rank in ranks if rank is not None]) or "an unknown rank"


def _usual(numbers: dict[_Value, float], values: Sequence[_Value], distinct: int) -> list[_Value]:
    """Those near the median, in rising order."""
    ordered = sorted(numbers, key=numbers.__getitem__)
    with_repeats = ordered if distinct == len(values) else filter(numbers.__contains__, values)
    sample = sorted(map(numbers.__getitem__, with_repeats))
    if len(sample) < 3:
        return ordered if distinct > len(numbers) else []
    middle = statistics.median(sample)
    reach = reach_of(sample, middle)
    low = bisect.bisect_left(ordered, middle - reach, key=numbers.__getitem__)
    return ordered[low : bisect.bisect(ordered, middle + reach, key=numbers.__getitem__)]


def reach_of(sample: Sequence[float], middle: float) -> float:
    """How far from the median a value is still usual.

    That is nine median absolute deviations (about six standard deviations), or a tenth of the median if that is more.
    """
    return max(9 * statistics.median(map(abs, map(middle.__sub__, sample))), abs(middle) / 10)


def _finite(values: list[_Value]) -> dict[_Value, float]:
    numbers = {}
    for value in values:
        try:
            if math.isfinite(number := float(value)):
                numbers[value] = number
        except ValueError:
            pass
    return numbers
