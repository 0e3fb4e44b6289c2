"""Times as people type them: `10m`, `17:02`, or in full."""

import datetime
import re
import time
from typing import NamedTuple

from rankfilter.read.record import parse_time, seconds, timestamp

_DAY = 86_400
_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_UNITS |= {"d": _DAY, "day": _DAY, "w": 7 * _DAY, "week": 7 * _DAY}
_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True))
_PLURAL = r"(?<=[a-z]{2})s"  # As in `10 mins`. It needs a word before it, since `10ms` are no minutes.
_AMOUNT = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) ?({_UNIT})(?:{_PLURAL})? ?")
_AGO = re.compile(rf"(?:{_AMOUNT.pattern})+(?:ago)?")
_CLOCK = re.compile(r"\d\d?:\d\d.*")


class When(NamedTuple):
    time: str  # As a `timestamp`. For a time without its day, on some day.
    needs_a_day: bool = False

    def timestamp(self, end: str, *, may_be_future: bool) -> str:
        """A time without its day is the last such time up to six hours after `end`, the logs' last time."""
        if not self.needs_a_day:
            return self.time
        now = time.time()
        latest = (seconds(end) or now) + _DAY / 4
        if not may_be_future:
            latest = min(latest, max(now, seconds(end)))
        return timestamp(latest - (latest - seconds(self.time)) % _DAY)


def parse_when(flag: str, text: str | None) -> When | None:
    """A time is in UTC, as `merge` shows them, unless it has an offset."""
    if text is None:
        return None
    words = text.strip().lower()
    if words == "now" or _AGO.fullmatch(words):
        ago = sum(float(amount) * _UNITS[unit] for amount, unit in _AMOUNT.findall(words))
        return When(timestamp(max(0.0, time.time() - ago)))
    needs_a_day = bool(_CLOCK.fullmatch(words))
    padding = "0" if words.find(":") == 1 else ""  # As in 9:30.
    full = f"2000-01-01T{padding}{text.strip()}" if needs_a_day else text
    if found := parse_time(full, datetime.timezone.utc):
        return When(found, needs_a_day)
    raise ValueError(
        f"{flag}: cannot read {text!r}; use a time like 10m, 1h30m, 17:02 or 2026-01-05T09:30:00, "
        "with or without an offset"
    )
