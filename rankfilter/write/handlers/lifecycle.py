"""The notes in a rank's file on when it started and how it ended. A rank that was killed leaves no end."""

import logging
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rankfilter.identity import programs, ray
from rankfilter.process import lifetime
from rankfilter.process.guesses import rewrites_text
from rankfilter.schema import FORMAT, STACKS_SUFFIX
from rankfilter.write import routing
from rankfilter.write.format.clock import timestamp
from rankfilter.write.format.fields import HIDDEN, fields_of
from rankfilter.write.handlers import stacks
from rankfilter.write.handlers.base import OwnHandler, own_record
from rankfilter.write.handlers.log_file import LogFile
from rankfilter.write.masks import Masks
from rankfilter.write.stamps import STAMP, Origin, Stamp, next_seq, stamp_of


@dataclass
class _Begun:
    handler: OwnHandler
    origin: Origin
    status: os.stat_result | None


_START_FIELDS = ("format", "stacks_at", "stacks_file")

_begun: dict[str, _Begun] = {}  # By path.
_forked_at, _has_ended = 0.0, False
failure: BaseException | None = None  # The exception that ends a child of multiprocessing.
exit_code: list[object] = []  # The argument of the `sys.exit` that ends the process, once that is certain.
_filed: tuple[int, str | None] = (0, None)  # The last exception that has a record, by its id, and its text there.


class Start:
    """The moment at which a handler was made. Its note is written later, but stands before all records."""

    def __init__(self) -> None:
        self._pid, self._created, self._seq = os.getpid(), time.time(), next_seq()
        self._notes: dict[str, logging.LogRecord] = {}  # By path.

    def record(self, origin: Origin, path: str, stacks_path: str, is_a_part: bool) -> logging.LogRecord:
        """Each later part of a rotated file gets a note that says the same, in case the first part is deleted."""
        if is_a_part and path in _begun and (first := self._notes.get(path)):
            fields = {name: getattr(first, name) for name in _START_FIELDS if hasattr(first, name)}
            fields |= {**_of_ray(), "started": timestamp(first.created), STAMP: Stamp(origin=origin, seq=next_seq())}
            return own_record(logging.INFO, "rank goes on in a new file", lifecycle="continued", **fields)
        stacks_at = os.path.getsize(stacks_path) if os.path.isfile(stacks_path) else 0
        record = own_record(logging.INFO, "rank started", lifecycle="start", format=FORMAT, stacks_at=stacks_at)
        self._notes[path] = record
        vars(record).update(_of_ray())
        if stacks_path != os.path.splitext(path)[0] + STACKS_SUFFIX:
            record.stacks_file = os.path.basename(stacks_path)
        record.created = self._created if self._pid == os.getpid() else _forked_at
        record.msecs = record.created % 1 * 1000
        setattr(record, STAMP, Stamp(origin=origin, seq=self._seq))
        return record


def _of_ray() -> dict[str, Any]:
    if not (job := ray.job()):
        return {}
    return {"ray_job": job} if programs.is_ray_worker() else {"ray_job": job, "ray_driver": True}


def has_start(file: LogFile) -> bool:
    """Whether this process has noted its start there, and the file has not been made anew or emptied since."""
    then, now = _begun[file.path].status if file.path in _begun else None, file.status()
    return bool(then and now and os.path.samestat(then, now) and now.st_size >= then.st_size)


def began(file: LogFile, handler: OwnHandler, origin: Origin) -> None:
    """Have `handler` note the end in that file too."""
    _begun[file.path] = _Begun(handler, origin, file.status())
    lifetime.watch_childs_exit()


def note_filed(record: Any) -> None:
    """The end note needn't repeat this record's traceback, and must mask what that does."""
    global _filed
    if threading.current_thread() is threading.main_thread():
        _filed = id(record.exc_info[1]), record.exc_text


def fatal_error() -> BaseException | None:
    """At exit, the exception that ended the process."""
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    # pytest and the prompt also leave exceptions there, which ended nothing.
    unwound_all = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return failure or (error if unwound_all else None)


def _end() -> None:
    global _has_ended
    if not _begun or _has_ended:
        return
    _has_ended = True
    error = fatal_error() or sys.exc_info()[1]  # In a child of multiprocessing, it may still be in flight.
    fields: dict[str, Any] = {"lifecycle": "end", "outcome": "exit"}
    message = "rank ended"
    if error is not None and not isinstance(error, SystemExit):
        exception = _masked_fields(error)
        fields |= {"outcome": "exception", "cause": f"{type(error).__name__}: {exception.get('exc_message', '')}"}
        fields |= {} if _filed[0] == id(error) else {"exc_text": exception.get("exc_info")}
        message = f"rank ended with {type(error).__name__}"
    elif codes := [error.code] if error is not None else exit_code:
        fields |= _exit_fields(codes[0])
        message = f"rank ended with status {fields['status']}" if fields["status"] else message
    for path, begun in list(_begun.items()):
        if os.path.exists(path):  # A file that is in use has been made again by now.
            with suppress(Exception):
                stamp = Stamp(origin=begun.origin, seq=next_seq())
                begun.handler._note(logging.INFO, message, **fields, **{STAMP: stamp})
    stacks.stop()


def _exit_fields(code: object) -> dict[str, Any]:
    """As Python has it, anything but a number is printed, and means status 1."""
    if code is None or isinstance(code, int):
        return {"status": (code or 0) % 256}
    return {"status": 1, "cause": _masked_fields(SystemExit(code)).get("exc_message", "")}


def _masked_fields(error: BaseException) -> dict[str, Any]:
    record = own_record(logging.CRITICAL, "", exc_info=(type(error), error, error.__traceback__))
    record.exc_text = _filed[1] if _filed[0] == id(error) else None
    if _filed[0] != id(error) and rewrites_text(sys.excepthook):  # We didn't hear what it made of the text.
        record.exc_text = "".join([*traceback.format_tb(error.__traceback__), f"{type(error).__name__}: {HIDDEN}"])
    masks = Masks(record, stamp_of(record), expected=True)
    for handler in routing.root_handlers():
        masks.rehearse(handler)
    return fields_of(masks.masked(), stamp_of(record), logging.Formatter(), {})[2]


def _after_fork() -> None:
    global _forked_at, _has_ended, failure
    _forked_at, _has_ended, failure = time.time(), False, None
    _begun.clear()
    exit_code.clear()


lifetime.at_exit[lifetime.Stage.END_NOTE].append(_end)
lifetime.after_fork_in_child.append(_after_fork)
