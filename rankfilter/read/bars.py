"""What one state of a progress bar says, as tqdm or rich draws it."""

import re
from typing import NamedTuple

# Without one of these, a text holds no bar. They are quicker to look for than the patterns.
MARKS = ("%|", "it/s", "s/it", "━")

_COUNTS = r"(?P<count>[\d.]{1,18}[kMGT]?)/(?P<total>[\d.]{1,18}[kMGT]?|\?|--)"
_CLOCK = r"(?P<clock>\d{1,6}(?::\d\d){1,2})"
_STATES = [
    re.compile(pattern)
    for pattern in (
        rf"%\|[^|]*\| *{_COUNTS}(?: \[{_CLOCK})?",
        rf"\| +\| *{_COUNTS} \[{_CLOCK}",  # Lightning's, where it doesn't know the length.
        rf"(?<![\w.])(?:\d{{1,3}}% )?(?P<count>\d{{1,18}})(?:it|/(?P<total>\d{{1,18}})) \[{_CLOCK}[,<]",  # No picture.
        rf"[━╸╺] +(?:\d{{1,3}}% +)?(?:{_COUNTS}|\d{{1,3}}%)(?: +{_CLOCK})?",
    )
]
_PICTURE = re.compile(r"(?:(?<!\d) *\d{1,3}%\|[^|\n]*\||[━╸╺][━╸╺ ]*) *")
_UNIT = re.compile(r"[\d?] ?(?:s/(\w+)|([A-Za-z]+)/s)\b")
_LOOKED_AT = 500  # Characters.


class Bar(NamedTuple):
    name: str  # All that stands before it.
    done: int  # 0 if that is no whole number, as in `1.5M/3.0G`.
    total: int | None
    unit: str
    minutes: str  # For how long it has run, as its own clock says.


def may_hold_a_bar(text: str) -> bool:
    return any(map(text.__contains__, MARKS))


def bar_in(text: str) -> Bar | None:
    """The bar in the first line of a text without colours."""
    line = text[:_LOOKED_AT].partition("\n")[0]
    if not may_hold_a_bar(line):
        return None
    for pattern in _STATES:
        if match := pattern.search(line):
            name = line[: match.start()]
            name = name.rstrip("0123456789") if match[0].startswith("%") else name
            unit = _UNIT.search(line, match.end())
            return Bar(
                name.strip(" :━╸╺"),
                _count(match["count"]) or 0,
                _count(match["total"]),
                (unit[1] or unit[2]) if unit else "it",
                (match["clock"] or "").rpartition(":")[0],
            )
    return None


def _count(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def with_picture_of(other: str, text: str) -> str:
    """The text with the percentage and the picture of another state, so that the two differ only in numbers."""
    picture = _PICTURE.search(other, 0, _LOOKED_AT)
    return _PICTURE.sub(lambda _: picture[0] if picture else "", text, count=1)
