"""What the monitor writes: beats and dumps beside the rank's file, and records of a stall."""

import logging
import os
from contextlib import suppress
from functools import partial
from typing import Any

from rankfilter.frames import place_in
from rankfilter.identity.current import whoami
from rankfilter.process.notices import warn
from rankfilter.schema import MONITOR_LOGGER
from rankfilter.signs.secrets import scrub
from rankfilter.write import gate
from rankfilter.write.format.dedup import dedup_key
from rankfilter.write.format.values import valid_text
from rankfilter.write.monitor import threads
from rankfilter.write.monitor.places import Stack
from rankfilter.write.own_records import for_any_format, own_record
from rankfilter.write.stamps import copy_of, stamp_of

_PATIENCE = 2.0  # Seconds for which the monitor waits for its record to be written.


def replace_file(path: str, data: bytes, like: str) -> None:
    """A reader on another node sees the old file or the new one, whole. It is as private as the file `like`."""
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{os.getpid()}")
    try:
        mode = os.stat(like).st_mode & 0o666
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        remove(draft)


def remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def as_text(stack: Stack) -> str:
    return scrub(valid_text("\n".join(map(str, stack))))


def stall_message(seconds: float, stack: Stack, waits_in: str | None, counts: list[dict[str, Any]]) -> str:
    """`read/evidence/from_beats.py` reads it back, so that a console in any format is enough for a verdict."""
    waiting = f", waiting in {waits_in}" if waits_in else ""
    begun = "; ".join("{count} in group {group} ({backend}, ranks {ranks})".format(**row) for row in counts)
    return f"no progress for {seconds:.0f} s at {place_in(stack)}{waiting}; collectives begun: {begun or 'none'}"


def say(message: str, pause: str, aloud: bool) -> None:
    """The console and the file get a thread each, since either may be what the process is stuck on."""

    def write() -> None:  # On the monitor's own thread, a record would put that on `threading`'s list.
        record = own_record(logging.WARNING, message, MONITOR_LOGGER, pause=pause, all_ranks=True)
        dedup_key(stamp_of(record), MONITOR_LOGGER, "WARNING", message)
        shown = threads.spawn(partial(_show, copy_of(record))) if aloud else None
        gate.submit(record, to_others=False, captured=True)
        if shown:
            shown.acquire()

    threads.spawn(write).acquire(timeout=_PATIENCE)


def _show(record: logging.LogRecord) -> None:
    """A program that has no console of logging's still has stderr."""
    if not gate.submit(for_any_format(record), to_files=False, captured=True):
        warn(f"rank {whoami().rank}: {record.msg}")
