"""Stamps a record with who logged it, while that is still known: before it crosses a thread or a queue."""

import itertools
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypedDict, TypeVar, cast

from rankfilter.identity.current import DEFAULT_ROLE, Place, current
from rankfilter.identity.ranks import SCOPES, Position
from rankfilter.process import lifetime
from rankfilter.process.lineage import is_child
from rankfilter.schema import CLASH_PREFIX, PROCESS_STAMPS, STAMPS
from rankfilter.write.format.message import exc_info_of, summary_of

# A stamp holds built-in types only, so that a record still unpickles where rankfilter isn't installed.
STAMP = "_rankfilter"

RECORD_ATTRIBUTES = frozenset(
    {*vars(logging.LogRecord("", 0, "", 0, "", None, None)), "message", "asctime", "taskName"}
)


class Origin(TypedDict):
    """One process under one identity. Shared by all its records and never changed."""

    stamps: dict[str, Any]  # The values of PROCESS_STAMPS.
    line: dict[str, Any]  # The same among all the STAMPS, in their order. To copy this is quicker than to build it.
    positions: dict[str, Position]
    child: bool
    token: str  # Random, and different in every process.


class Stamp(TypedDict, total=False):
    origin: Origin
    seq: int
    exception: tuple[str, str]  # Type and text, which a QueueHandler would drop.
    data: str  # Its field of data, which is fit for JSON already. The line must not be cut.
    key: str  # The dedup key, once a formatter has worked it out.
    file: str  # The path of a rank file that has it.


class _InFlight(threading.local):
    """The `Trip` that this thread is making. While the program's handlers have a record, its stamp is there."""

    trip: Any = None

    def trip_of(self, record: logging.LogRecord) -> Any:
        """Copies of a record share its time, as an object."""
        trip = self.trip
        return trip if trip is not None and trip.record.created is record.created else None


T = TypeVar("T")

in_flight = _InFlight()
_fields: ContextVar[dict[str, object] | None] = ContextVar("rankfilter.context", default=None)
_pid = os.getpid()
_token = os.urandom(6).hex()
_NOT_KNOWN: Any = (None, None)
_known: tuple[Place, Origin] = _NOT_KNOWN
next_seq = itertools.count(1).__next__


@contextmanager
def context(**fields: object) -> Iterator[None]:
    """Add `fields` to the records that this thread or task logs inside the block.

    Blocks nest, and the innermost value wins; a record's own ``extra`` wins over them all.
    """
    if "all_ranks" in fields:
        raise ValueError("context: all_ranks is not a field; pass extra={'all_ranks': True} on each record")
    named = {CLASH_PREFIX + name if name in RECORD_ATTRIBUTES else name: v for name, v in fields.items()}
    outer = _fields.get()
    _fields.set({**(outer or {}), **named})
    try:
        yield
    finally:
        _fields.set(outer)  # reset() would raise if a generator is closed from another task.


def own_origin() -> Origin:
    """This process as it is now: the same object until its identity changes."""
    global _known
    place, known = current(), _known
    if known[0] is not place:
        values = {**vars(place.identity), "pid": _pid}
        stamps = {name: values[name] for name in PROCESS_STAMPS}
        known = _known = (place, _origin(stamps, place.positions, is_child(place.identity), _token))
    return known[1]


def is_own(origin: Origin) -> bool:
    """Whether `origin` is this process, and not one whose records arrive by a queue or a socket."""
    return origin["token"] == _token


def stamp_of(record: logging.LogRecord) -> Stamp:
    """The record's stamp. The first call makes it, and adds the fields of `context`."""
    stamp: Stamp = record.__dict__.get(STAMP)  # type: ignore[assignment]
    if type(stamp) is dict and "origin" in stamp:  # An HTTPHandler turns it into text, and `extra` may have the name.
        return stamp
    attributes = record.__dict__
    if in_flight.trip is not None and (trip := in_flight.trip_of(record)):
        return cast(Stamp, trip.stamp)
    pid = attributes["process"]
    if pid == _pid or pid is None:
        place, origin = _known
        if place is not current():
            origin = own_origin()
        if fields := _fields.get():
            for name, value in fields.items():
                attributes.setdefault(name, value)
    else:
        origin = _stranger(pid)
    attributes[STAMP] = stamp = {"origin": origin, "seq": next_seq()}
    if attributes["exc_info"] and (info := exc_info_of(record)):
        stamp["exception"] = summary_of(info[1])
    return stamp


def uncounted_stamp_of(record: logging.LogRecord) -> Stamp:
    """A stamp for a trial run of a formatter. It has a dedup key already, so the record is no occurrence."""
    return {**stamp_of(record), "key": ""}


def flat_values(stamp: Stamp) -> dict[str, Any]:
    """Who logged, as attributes for another library's handler. A record has the pid already."""
    return {name: value for name, value in stamp["origin"]["stamps"].items() if value is not None and name != "pid"}


def copy_of(original: T, changes: dict[str, Any] | None = None) -> T:
    """A shallow copy of a record or a logger, with some attributes changed."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original))
    vars(copy).update(changes or ())
    return copy


def _stranger(pid: int) -> Origin:
    """Another process that didn't stamp its record. All that is known of it is its pid."""
    stamps = {**dict.fromkeys(PROCESS_STAMPS), "role": DEFAULT_ROLE, "pid": pid}
    positions: dict[str, Position] = dict.fromkeys(SCOPES, (None, None, False))
    return _origin(stamps, positions, child=False, token=f"{_token}{pid}")


def _origin(stamps: dict[str, Any], positions: dict[str, Position], child: bool, token: str) -> Origin:
    return Origin(stamps=stamps, line=dict.fromkeys(STAMPS) | stamps, positions=positions, child=child, token=token)


def _after_fork() -> None:
    global _known, _pid, _token
    _known, _pid, _token = _NOT_KNOWN, os.getpid(), os.urandom(6).hex()


lifetime.after_fork_in_child.append(_after_fork)
