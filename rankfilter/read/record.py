"""The one shape that every line is read into."""

import datetime
import functools
import logging
import re
from typing import Any, NamedTuple

from rankfilter.schema import OWN_LOGGER, STDIO_LOGGERS

STEP_FIELDS = ("step", "global_step", "iteration")

_TIME = re.compile(
    r"(?P<date>\d{4}[-/]\d\d[-/]\d\d)(?:[T ](?P<clock>\d\d:\d\d(?::\d\d)?)(?:[.,](?P<fraction>\d{1,6})\d*)?)?"
    r" ?(?P<offset>Z|[+-]\d\d:?\d\d)?",
    re.ASCII,
)


class TextLaunch(NamedTuple):
    """A launch in plain text, which has no notes to tell launches apart by."""

    family: str  # A name for the files that belong together, such as a stdout and its stderr.
    number: int


class Origin(NamedTuple):
    """Who wrote a line, as far as the line tells."""

    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    role: str | None = None
    node: str | None = None  # For text without a rank: the pod, task or process that its prefix names.
    pid: int | None = None
    run_id: str | None = None
    text: TextLaunch | None = None  # None for our own JSON.


class Record(NamedTuple):
    time: str  # As the `timestamp` field, so that text order is time order. Empty if unknown.
    level: str
    logger: str
    message: str
    origin: Origin
    seq: int
    fields: tuple[tuple[str, Any], ...]
    file: str
    line: int  # From 1. For a traceback in plain text, that of its exception.

    def field(self, name: str) -> Any:
        """The value of a field, or None."""
        return next((value for key, value in self.fields if key == name), None)

    def as_start_note(self) -> "Record | None":
        """Itself if it is one. The note at the top of a later part of a file stands for the start that it names."""
        kind = self.field("lifecycle") if self.logger == OWN_LOGGER else None
        if kind == "continued" and (started := parse_time(str(self.field("started")))):
            fields = tuple((name, "start" if name == "lifecycle" else value) for name, value in self.fields)
            return self._replace(time=started, fields=fields)
        return self if kind == "start" else None

    @property
    def was_printed(self) -> bool:
        """Whether it is a line of plain output, and not a record that was logged."""
        return self.origin.text is not None or self.logger in STDIO_LOGGERS


def parse_time(text: str, zone: datetime.tzinfo | None = None) -> str | None:
    """An ISO-like time as a `timestamp`. Without an offset it is in `zone`, or else in this machine's."""
    if not (match := _TIME.fullmatch(text.strip())):
        return None
    second = _second(*match.group("date", "clock", "offset"), zone)
    return second and f"{second}.{(match['fraction'] or '').ljust(6, '0')}Z"


@functools.lru_cache(maxsize=4096)
def _second(date: str, clock: str | None, offset: str | None, zone: datetime.tzinfo | None) -> str | None:
    if offset:
        minutes = 0 if offset == "Z" else min(int(offset[1:3]) * 60 + int(offset[-2:]), 24 * 60 - 1)
        zone = datetime.timezone(datetime.timedelta(minutes=-minutes if offset.startswith("-") else minutes))
    try:
        moment = datetime.datetime.fromisoformat(f"{date.replace('/', '-')}T{clock or '00:00'}")
        return moment.replace(tzinfo=zone).astimezone(datetime.timezone.utc).isoformat()[:19]
    except (ValueError, OverflowError, OSError):
        return None


def seconds(time: str) -> float:
    """A `timestamp` as seconds since 1970; 0 if it is unknown."""
    try:
        return datetime.datetime.fromisoformat(time[:-1] + "+00:00").timestamp()
    except ValueError:
        return 0.0


def timestamp(seconds: float) -> str:
    """The reverse of `seconds`."""
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


@functools.lru_cache(maxsize=256)
def level_number(name: str) -> int:
    """A level that logging doesn't know, or none at all, counts as INFO."""
    number = logging.getLevelName(name)
    return number if isinstance(number, int) else {"TRACE": 5}.get(name, logging.INFO)
