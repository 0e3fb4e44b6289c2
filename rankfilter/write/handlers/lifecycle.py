"""The notes in a rank's file on when it started and how it ended. A rank that was killed leaves no end."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankfilter.identity import launch, programs, ray
from rankfilter.process import lifetime
from rankfilter.process.imports import after_import
from rankfilter.schema import ABORT_STATUS, FORMAT, OWN_LOGGER, STACKS_SUFFIX
from rankfilter.write import crashes
from rankfilter.write.destinations import managed
from rankfilter.write.format.clock import timestamp
from rankfilter.write.format.dedup import dedup_key
from rankfilter.write.handlers import ending, setup, stacks
from rankfilter.write.handlers.log_file import LogFile
from rankfilter.write.monitor import memory
from rankfilter.write.monitor import owner as monitor
from rankfilter.write.monitor.watch import before_an_abort
from rankfilter.write.own_records import own_record
from rankfilter.write.stamps import STAMP, Origin, Stamp, next_seq

if TYPE_CHECKING:
    from rankfilter.write.handlers.rank_file import RankFileHandler


@dataclass
class _Begun:
    handler: "RankFileHandler"
    origin: Origin
    status: os.stat_result | None


_START_FIELDS = ("format", "stacks_at", "stacks_file", "dump_file", "signals", "oom_kills", "launch", "setup")

# Each gets the path of a file, that of the dump if it has an unusual one, and whether the file is rotated.
at_a_start: list[Callable[[str, str | None, bool], object]] = []
_begun: dict[str, _Begun] = {}  # By path.
_ended: set[str] = set()
_between_jobs: list[str] = []  # The files in which one job of a sweep has ended, and the next will begin.
_forked_at = 0.0
_kills_at_start = memory.kills()


class Start:
    """The moment at which a handler was made. Its note is written later, but stands before all records."""

    def __init__(self) -> None:
        self._pid, self._created, self._seq = os.getpid(), time.time(), next_seq()
        self._notes: dict[str, logging.LogRecord] = {}  # By path.

    def record(
        self, origin: Origin, path: str, stacks_path: str, dump_path: str | None, is_rotated: bool
    ) -> logging.LogRecord:
        """Each later part of a rotated file gets a note that says the same, in case the first part is deleted.

        The set-up is scrubbed and bounded already. It counts as data, so that no `max_line_bytes` cuts the note.
        """
        if is_rotated and path in _begun and (first := self._notes.get(path)):
            fields = {name: getattr(first, name) for name in _START_FIELDS if hasattr(first, name)}
            fields |= {**_of_ray(), "started": timestamp(first.created)}
            fields[STAMP] = Stamp(origin=origin, seq=next_seq(), data="setup")
            return own_record(logging.INFO, "rank goes on in a new file", lifecycle="continued", **fields)
        for action in at_a_start:
            action(path, dump_path, is_rotated)
        stacks_at = os.path.getsize(stacks_path) if os.path.isfile(stacks_path) else 0
        record = own_record(logging.INFO, "rank started", lifecycle="start", format=FORMAT, stacks_at=stacks_at)
        record.signals = "none"  # Earlier releases left a stack at SIGTERM, so that the lack of one meant SIGKILL.
        if _kills_at_start:
            record.oom_kills = _kills_at_start
        self._notes[path] = record
        vars(record).update(_of_ray())
        if programs.is_launcher():
            record.launcher = True
        if stacks_path != os.path.splitext(path)[0] + STACKS_SUFFIX:
            record.stacks_file = os.path.basename(stacks_path)
        if dump_path:
            record.dump_file = os.path.basename(dump_path)
        with suppress(Exception):
            record.launch = launch.describe()
            record.setup = setup.describe()
        record.created = self._created if self._pid == os.getpid() else _forked_at
        record.msecs = record.created % 1 * 1000
        setattr(record, STAMP, Stamp(origin=origin, seq=self._seq, data="setup"))
        return record


def _of_ray() -> dict[str, Any]:
    if not (job := ray.job()):
        return {}
    return {"ray_job": job} if programs.is_ray_worker() else {"ray_job": job, "ray_driver": True}


def has_start(file: LogFile) -> bool:
    """Whether this process has noted its start there, and the file has not been made anew or emptied since."""
    if file.path not in _begun:
        return False
    then, now = _begun[file.path].status, file.status()
    return bool(then and now and os.path.samestat(then, now) and now.st_size >= then.st_size)


def began(file: LogFile, handler: "RankFileHandler", origin: Origin) -> None:
    """Have `handler` note the end in that file too."""
    _begun[file.path] = _Begun(handler, origin, file.status())
    lifetime.watch_childs_exit()
    watch_the_ending()


def forget(path: str) -> None:
    """Another job has that file now, so the end is not noted there."""
    _begun.pop(path, None)


def watch_the_ending() -> None:
    is_new = not ending.patches
    ending.watch()
    if is_new:
        after_import(ending.patches, "hydra._internal.callbacks", _adapt_hydra)


def _adapt_hydra(module: Any) -> None:
    """A sweep runs its jobs in one process, catches their exceptions, and at its end raises only the first again."""

    def on_job_end(call: Any, callbacks: Any, config: Any, job_return: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            if config.hydra.mode.name == "MULTIRUN":
                error = job_return._return_value if job_return.status.name == "FAILED" else None
                _end_a_job(config.hydra.runtime.output_dir, error)
        return call(callbacks, config=config, job_return=job_return, **kwargs)

    def on_job_start(call: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):
            _begin_a_job()
        return call(*args, **kwargs)

    ending.patches.wrap(module.Callbacks, "on_job_end", on_job_end)
    ending.patches.wrap(module.Callbacks, "on_job_start", on_job_start)


def _end_a_job(folder: str, error: BaseException | None) -> None:
    """Each job is a launch, and ends in every file. Those in its folder are its own, and get no more."""
    if error is not None:
        crashes.log(error, logging.ERROR, files_only=not crashes.settings.are_captured)
        crashes.forget()
    own_paths = [path for path in _begun if path.startswith(os.path.join(folder, ""))]
    _note_the_end(ending.Ending(0 if error is None else 1, error))
    _between_jobs[:] = [path for path in _begun if path not in own_paths]
    finished = [_begun[path].handler for path in own_paths]
    managed.rank_files = [handler for handler in managed.rank_files if handler not in finished]


def _begin_a_job() -> None:
    while _between_jobs:
        path = _between_jobs.pop()
        _ended.discard(path)
        _begun.pop(path).handler._begin_again()


def _end() -> None:
    if _begun:
        how = ending.how()
        monitor.end(has_failed=bool(how.status), exit_lines=how.lines)
        _note_the_end(how)
        stacks.stop()


def _note_the_end(how: ending.Ending) -> None:
    # A deleted file that is still in use has been made again by now.
    paths = [path for path in list(_begun) if path not in _ended and os.path.exists(path)]
    if not paths:
        return
    _ended.update(paths)
    fields: dict[str, Any] = {"lifecycle": "end", "outcome": "exit", "status": how.status}
    message = f"rank ended with status {how.status}" if how.status else "rank ended"
    stamp = Stamp()
    if (kills := memory.kills()) > _kills_at_start:
        fields["oom_kills"] = kills
    with suppress(Exception):
        if isinstance(how.error, SystemExit):
            fields["cause"] = crashes.fields_for_a_note(how.error, was_caught=False).get("exc_message", "")
        elif how.error is not None:
            name = fields["cause"] = type(how.error).__name__
            message, fields["outcome"] = f"rank ended with {name}", "exception"
            masked = crashes.fields_for_a_note(how.error, how.was_caught)
            masked.pop("exc_type", None)
            text, trace = masked.pop("exc_message", ""), masked.pop("exc_info", None)
            fields |= {"cause": f"{name}: {text}" if text else name, **masked}
            if not crashes.is_filed(how.error):
                fields["exc_text"], stamp["exception"] = trace, (name, text)
    for path in paths:
        begun = _begun[path]
        with suppress(Exception):
            own: Stamp = {**stamp, "origin": begun.origin, "seq": next_seq()}
            dedup_key(own, OWN_LOGGER, "INFO", message)  # In format 1, the key of this note ignores its exception.
            begun.handler._note(logging.INFO, message, **fields, **{STAMP: own})


def _after_fork() -> None:
    global _forked_at
    _forked_at = time.time()
    _begun.clear()
    _ended.clear()
    _between_jobs.clear()


lifetime.at_exit[lifetime.Stage.END_NOTE].append(_end)
before_an_abort.append(lambda: _note_the_end(ending.Ending(ABORT_STATUS)))
lifetime.after_fork_in_child.append(_after_fork)
