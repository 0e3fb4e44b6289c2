"""The one shape that every line is read into."""

import datetime
import functools
import logging
import re
from typing import Any, NamedTuple

from rankfilter.schema import COMMS_LOGGER, OWN_LOGGER

STEP_FIELDS = ("step", "global_step", "iteration")
DRAWN_OVER = "(drawn over)"  # The logger of a bar's state on a console that other text has taken the place of.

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
    pod: str | None = None  # As kubectl's prefix has it: pod/NAME/CONTAINER.

    @property
    def pod_name(self) -> str | None:
        return self.pod and self.pod.split("/")[1]

    @property
    def is_a_worker(self) -> bool:
        """Whether the line is labelled with a process, as Ray and vLLM label those of their workers."""
        return self.node is not None and ("pid=" in self.node or self.node.startswith("raylet"))


class Counted(NamedTuple):
    """How far a progress bar had counted when a record was written."""

    step: int | None  # None if the bar counts other work, or has not begun.
    epoch: int | None = None
    before: int = 0  # The steps that it had counted before it last began again.
    is_a_guess: bool = False  # The bar has no name, and no loss has gone with it yet.
    is_state: bool = False  # The record is a state of the bar, and not a line that was printed meanwhile.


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
    bar: Counted | None = None

    def field(self, name: str) -> Any:
        """The value of a field, or None."""
        return next((value for key, value in self.fields if key == name), None)

    @property
    def log(self) -> tuple[str, str | None]:
        """Its file and pod. Line numbers give the order only within these, as kubectl prints pod after pod."""
        return self.file, self.origin.pod

    def as_start_note(self) -> "Record | None":
        """Itself if it is a start note, or else None. The note at the top of a rotated file is turned into one."""
        kind = self.field("lifecycle") if self.logger == OWN_LOGGER else None
        if kind == "continued" and (started := parse_time(str(self.field("started")))):
            fields = tuple((name, "start" if name == "lifecycle" else value) for name, value in self.fields)
            return self._replace(time=started, fields=fields)
        return self if kind == "start" else None

    @property
    def batch(self) -> Any:
        """The field `comms`, if the record is one of the profiler's batches."""
        return self.field("comms") if self.logger == COMMS_LOGGER else None

    @property
    def is_crash_note(self) -> bool:
        """Whether it stands in for an uncaught exception's record, in case the program's own hook never returns."""
        return self.logger == OWN_LOGGER and self.field("lifecycle") == "crash"


def parse_time(text: str, zone: datetime.tzinfo | None = None) -> str | None:
    """An ISO-like time as a `timestamp`. Without an offset it is in `zone`, or else in this machine's."""
    if not (match := _TIME.fullmatch(text.strip())):
        return None
    second = _second_in_utc(*match.group("date", "clock", "offset"), zone)
    return second and f"{second}.{(match['fraction'] or '').ljust(6, '0')}Z"


@functools.lru_cache(maxsize=4096)
def _second_in_utc(date: str, clock: str | None, offset: str | None, zone: datetime.tzinfo | None) -> str | None:
    if offset:
        zone = _zone_of(offset)
    try:
        moment = datetime.datetime.fromisoformat(f"{date.replace('/', '-')}T{clock or '00:00'}")
        return moment.replace(tzinfo=zone).astimezone(datetime.timezone.utc).isoformat()[:19]
    except (ValueError, OverflowError, OSError):
        return None


def _zone_of(offset: str) -> datetime.timezone:
    if offset == "Z":
        return datetime.timezone.utc
    minutes = min(int(offset[1:3]) * 60 + int(offset[-2:]), 24 * 60 - 1)  # No zone is a whole day from UTC.
    return datetime.timezone(datetime.timedelta(minutes=-minutes if offset.startswith("-") else minutes))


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
    if isinstance(number, int):
        return number
    return 5 if name == "TRACE" else logging.INFO  # TRACE is loguru's.
