"""The numbers in a text: masking them, and saying how they differ between ranks."""

import bisect
import collections
import itertools
import math
import re
import statistics
from collections.abc import Callable, Sequence
from operator import itemgetter

from rankfilter.identity.ranks import named

NUMBER = re.compile(
    r"0x[0-9a-fA-F]+|(?:(?<![\w.])-)?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|\b(?:nan|NaN|inf|Infinity)\b)", re.ASCII
)
ZEROS = bytes.maketrans(b"123456789", b"000000000")
_FEW = 3

_Value = str | float


def masked(text: str) -> str:
    """The same for texts that differ only in numbers."""
    return NUMBER.sub("\0", text)


def shapes_of(texts: Sequence[str]) -> list[bytes]:
    """The texts with a zero for each digit. Many texts have few shapes, so a slow pattern needs to see only those."""
    return list(map(bytes.translate, map(str.encode, texts), itertools.repeat(ZEROS)))


def cut_out(texts: Sequence[str], spans_in: Callable[[str], list[tuple[int, int]]]) -> list[Sequence[str]]:
    """For each span, that part of every text. `spans_in` is called once for each shape."""
    shapes = shapes_of(texts)
    one_of_each = dict(zip(shapes, texts, strict=True))
    slices = {shape: [slice(*span) for span in spans_in(text)] for shape, text in one_of_each.items()}
    slices_of_each_text = list(map(slices.__getitem__, shapes))
    return [
        list(map(str.__getitem__, texts, map(itemgetter(place), slices_of_each_text)))
        for place in range(min(map(len, slices.values())))
    ]


def spread(ranks: Sequence[int | None], values: Sequence[_Value]) -> str:
    """One value per rank, in a few words: the range, and which ranks stand out."""
    counts = collections.Counter(values)
    if len(counts) == 1:
        return str(values[0])
    if all(map(str.__eq__, map(str, ranks), map(str, values))):
        return "<rank>"
    numbers = _finite(list(counts))
    [(common, most)] = counts.most_common(1)
    usual = [common] if len(counts) <= _FEW and most > len(values) / 2 else _usual(numbers, values, len(counts))
    odd = list(itertools.filterfalse(set(usual).__contains__, counts)) if len(usual) < len(counts) else []
    brief = _brief([*usual[:1], *usual[1:][-1:], *odd[:_FEW]], numbers)
    parts = ["..".join(dict.fromkeys([brief[usual[0]], brief[usual[-1]]]))] if usual else []
    for value in odd[:_FEW]:
        holders = [rank for rank, own in zip(ranks, values, strict=True) if own == value]
        parts.append(f"{brief[value]} on {_ranks(holders)}")
    return f"<{'; '.join(parts)}{f'; {len(odd) - _FEW} more values' if len(odd) > _FEW else ''}>"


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
