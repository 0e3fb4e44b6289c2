"""The numbers in a text: masking them, and saying how they differ between ranks."""

import bisect
import collections
import itertools
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any

from rankfilter.identity.ranks import named

NUMBER = re.compile(
    r"0x[0-9a-fA-F]+|(?:(?<![\w.])-)?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|\b(?:nan|NaN|inf|Infinity)\b)", re.ASCII
)
ZEROS = bytes.maketrans(b"123456789", b"000000000")
_FEW = 3


def masked(text: str) -> str:
    """The same for texts that differ only in numbers."""
    return NUMBER.sub("\0", text)


def spread(values: list[tuple[int | None, Any]]) -> str:
    """One value per rank, in a few words: the range, and which ranks stand out."""
    ranks, texts = [rank for rank, _ in values], [str(value) for _, value in values]
    counts = collections.Counter(texts)
    if len(counts) == 1:
        return texts[0]
    if all(map(str.__eq__, map(str, ranks), texts)):
        return "<rank>"
    numbers = _finite(list(counts))
    [(common, most)] = counts.most_common(1)
    usual = [common] if len(counts) <= _FEW and most > len(values) / 2 else _usual(numbers, counts)
    odd = list(itertools.filterfalse(set(usual).__contains__, counts))
    brief = _brief([*usual[:1], *usual[1:][-1:], *odd[:_FEW]], numbers)
    parts = ["..".join(dict.fromkeys([brief[usual[0]], brief[usual[-1]]]))] if usual else []
    for text in odd[:_FEW]:
        parts.append(f"{brief[text]} on {_ranks(list(itertools.compress(ranks, map(text.__eq__, texts))))}")
    return f"<{'; '.join(parts)}{f'; {len(odd) - _FEW} more values' if len(odd) > _FEW else ''}>"


def _brief(texts: list[str], numbers: dict[str, float]) -> dict[str, str]:
    """Long fractions in five digits, if that still tells them all apart."""
    brief = {
        text: f"{numbers[text]:.5g}" if text in numbers and "." in text and len(text) > 10 else text for text in texts
    }
    return brief if len(set(brief.values())) == len(brief) else {text: text for text in texts}


def _ranks(ranks: list[int | None]) -> str:
    return named([rank for rank in ranks if rank is not None]) or "an unknown rank"


def _usual(numbers: dict[str, float], counts: "collections.Counter[str]") -> list[str]:
    """Those near the median, in rising order."""
    ordered = sorted(numbers, key=numbers.__getitem__)
    sample = sorted(map(numbers.__getitem__, filter(numbers.__contains__, counts.elements())))
    if len(sample) < 3:
        return ordered if len(counts) > len(numbers) else []
    middle = statistics.median(sample)
    reach = reach_of(sample, middle)
    low = bisect.bisect_left(ordered, middle - reach, key=numbers.__getitem__)
    return ordered[low : bisect.bisect(ordered, middle + reach, key=numbers.__getitem__)]


def reach_of(sample: Sequence[float], middle: float) -> float:
    """How far from the median a value is still usual.

    That is nine median absolute deviations (about six standard deviations), or a tenth of the median if that is more.
    """
    return max(9 * statistics.median(map(abs, map(middle.__sub__, sample))), abs(middle) / 10)


def _finite(texts: list[str]) -> dict[str, float]:
    numbers = {}
    for text in texts:
        try:
            if math.isfinite(number := float(text)):
                numbers[text] = number
        except ValueError:
            pass
    return numbers
