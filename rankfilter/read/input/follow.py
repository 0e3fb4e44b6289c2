"""Follows files and pipes as they grow. It polls, since no notice comes of what other nodes write over NFS.

A log is known by its first bytes and not by its name or inode. So it is read on from the same place when a rotation
renames it, copies it or compresses it, and a file that was emptied or replaced is read from its start.
"""

import os
import select
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple

from rankfilter.read.input.files import (
    MARK_BYTES,
    NotALog,
    Note,
    Source,
    end_of_last_line,
    files_at,
    ignore,
    open_source,
)
from rankfilter.read.input.kinds import unrotated_name
from rankfilter.schema import STACKS_SUFFIX

SAMPLE_BYTES = 1 << 18  # So much of a pipe's beginning is kept, to learn its prefixes from.

_LOOK_AGAIN = (0, 0, 0)  # No file has this status, so one that is given it seems to have changed at the next look.
_PIPE_TURN = 0.05  # Seconds for which a pipe is read at one look.
_MEMORY = 60.0  # Seconds for which a log is remembered when no file holds it, as while it is being compressed.


@dataclass(eq=False)
class Log:
    """What has been read of one log, under whatever names."""

    start: int = 0
    position: int = 0
    first_bytes: bytes = b""
    last_bytes: bytes = b""  # Those just before `position`.
    name: str = ""  # The one that it had before any rotation.
    lines: int = 0  # Whoever reads it counts them here.
    was_emptied: bool = False  # Then only a copy can still hold it, even if its file gets the same lines again.
    is_gone: bool = False  # No file has held it for a while.
    seen: float = field(default_factory=time.monotonic)

    def is_in(self, file: BinaryIO, may_be_unfinished: bool) -> bool:
        """Whether the file holds this log. A copy that is still being made holds only its beginning."""
        for offset, mark in ((self.start, self.first_bytes), (self.position - len(self.last_bytes), self.last_bytes)):
            file.seek(offset)
            found = file.read(len(mark))
            if found != mark and not (may_be_unfinished and mark.startswith(found)):
                return False
        return True

    def move_to(self, file: BinaryIO, position: int) -> None:
        self.position = position
        if len(self.first_bytes) < MARK_BYTES:
            file.seek(self.start)
            self.first_bytes = file.read(min(MARK_BYTES, position - self.start))
        begin = file.seek(max(self.start, position - MARK_BYTES))
        self.last_bytes = file.read(position - begin)


class _File(NamedTuple):
    """A file as it was at the last look."""

    status: tuple[int, int, int]  # Its inode, size and last change.
    source: Source | None = None  # None if it is no log.
    log: Log | None = None


class Follower:
    """Follows some files, folders and pipes, which need not exist yet."""

    def __init__(self, paths: list[str], note: Note) -> None:
        self._pipes = [_Pipe(path) for path in dict.fromkeys(paths) if is_pipe(path)]
        self._paths, self._note = [path for path in paths if not is_pipe(path)], note
        self._files: dict[str, _File] = {}
        self._logs: dict[str, list[Log]] = {}  # By the name that they had before any rotation.
        self._old_parts: set[str] = set()

    @property
    def has_ended(self) -> bool:
        """Whether no more can come. That is so only of pipes."""
        return not self._paths and all(pipe.has_ended for pipe in self._pipes)

    def pass_over(self, sources: list[Source]) -> None:
        """Take these as read, with their older parts, and go on after them."""
        first_names = {self._first_name(source.name) for source in sources}
        rotated = (name for name in self._names() if unrotated_name(name) != name)
        self._old_parts = {name for name in rotated if unrotated_name(name) in first_names}
        for source in sources:
            if source.size > source.start:
                with suppress(OSError), source.open() as file:
                    log = Log(source.start, name=self._first_name(source.name))
                    log.move_to(file, source.size)
                    self.resume(log)
                    self._files[source.name] = _File(_LOOK_AGAIN, source, log)

    def resume(self, log: Log) -> None:
        """Go on after what has been read of this log."""
        self._logs.setdefault(log.name, []).append(log)

    @contextmanager
    def news(self, *, last_time: bool = False) -> Iterator[dict[Log, Source]]:
        """What has been appended since the last call. A line that is still being written is left for the next."""
        with tempfile.TemporaryDirectory(prefix="rankfilter-") as spool:
            news = {pipe.log: source for pipe in self._pipes if (source := pipe.read(last_time))}
            before, self._files = self._files, {}
            for name in self._names():
                try:
                    self._look_at(name, before.get(name), spool, last_time, news)
                except FileNotFoundError:
                    pass
                except OSError as error:
                    self._note(f"{name}: cannot read it: {error.strerror or error}")
            self._old_parts.clear()
            self._forget_logs_that_are_gone()
            yield news

    def _names(self) -> list[str]:
        """The parts of a rotated file come before the file itself, which has the newest lines."""
        found: dict[str, tuple[str, bool]] = {}
        for path in self._paths:
            with suppress(ValueError):  # A folder that is still empty.
                found |= files_at([path])
        names = {*(name for name, _ in found.values()), *self._parts_of_named_files()}
        return sorted((name for name in names if not name.endswith(STACKS_SUFFIX)), key=lambda name: (-len(name), name))

    def _parts_of_named_files(self) -> Iterator[str]:
        named = {path for path in self._paths if not os.path.isdir(path)}
        for folder in set(map(os.path.dirname, named)):
            with suppress(OSError):
                names = (os.path.join(folder, name) for name in os.listdir(folder or "."))
                yield from (name for name in names if name not in named and unrotated_name(name) in named)

    def _first_name(self, name: str) -> str:
        """`train.log.3` is a part of `train.log` only if there is such a file. Otherwise it may be rank 3's."""
        first = unrotated_name(name)
        if first == name or first in self._logs or first.endswith(".jsonl") or os.path.exists(first):
            return first
        return name

    def _look_at(self, name: str, known: _File | None, spool: str, last_time: bool, news: dict[Log, Source]) -> None:
        with ExitStack() as stack:
            # Over NFS, only opening a file gives its true size.
            file: BinaryIO = stack.enter_context(open(name, "rb", buffering=0))
            now = os.fstat(file.fileno())
            status, size = (now.st_ino, now.st_size, now.st_mtime_ns), now.st_size
            if known and known.status == status and not (last_time and known.log):
                self._files[name] = known
                return
            source, log = (known.source, known.log) if known else (None, None)
            if not (source and log and source.path == name and log.is_in(file, may_be_unfinished=False)):
                self._files[name] = _File(status)
                if source and log and source.path == name == log.name and size < log.position:
                    log.was_emptied = True
                if not (source := self._opened(name, spool, is_new=not known)):
                    return
                file = stack.enter_context(source.open())  # It may be an unpacked copy.
                log, size = self._log_in(source, file), source.size
            start = log.position
            if log in news:  # The file and its copy may both have new lines. The next look takes the rest.
                status = _LOOK_AGAIN
            elif (end := _end_of_whole_lines(file, start, size, last_time)) > start:
                log.move_to(file, end)
                if name not in self._old_parts or start > source.start:
                    news[log] = replace(source, start=start, size=end, modified=now.st_mtime)
            self._files[name] = _File(status, source, log if log.first_bytes else None)

    def _opened(self, name: str, spool: str, is_new: bool) -> Source | None:
        try:
            source = open_source(name, spool, self._note if unrotated_name(name) == name else ignore, {})
        except NotALog as reason:
            if is_new and not name.endswith(".json"):
                self._note(f"{name}: passed over, as {reason}")
            return None
        return source if source.size > source.start and not source.is_dump else None

    def _log_in(self, source: Source, file: BinaryIO) -> Log:
        first_name = self._first_name(source.name)
        logs = self._logs.setdefault(first_name, [])
        is_a_part = first_name != source.name
        possible = (log for log in logs if log.first_bytes and (is_a_part or not log.was_emptied))
        known = next((log for log in possible if log.is_in(file, may_be_unfinished=is_a_part)), None)
        if not known:
            known = Log(start=source.start, position=source.start, name=first_name)
            logs.append(known)
        return known

    def _forget_logs_that_are_gone(self) -> None:
        now = time.monotonic()
        for log in (file.log for file in self._files.values() if file.log):
            log.seen = now
        for logs in self._logs.values():
            for log in logs:
                log.is_gone = now - log.seen > _MEMORY
        kept = {name: [log for log in logs if not log.is_gone] for name, logs in self._logs.items()}
        self._logs = {name: logs for name, logs in kept.items() if logs}


def _end_of_whole_lines(file: BinaryIO, start: int, size: int, last_time: bool) -> int:
    """At the last look, a line without an end counts too, unless it is half a record that may yet be completed."""
    end = end_of_last_line(file, start, size)
    if not last_time or end == size:
        return end
    file.seek(end)
    is_json = file.read(1) == b"{"
    file.seek(size - 1)
    return end if is_json and file.read(1) != b"}" else size


def has_logs(path: str) -> bool:
    with suppress(ValueError):
        return os.path.exists(path) and bool(files_at([path]))
    return False


def is_pipe(path: str) -> bool:
    """Whether it can be read only once."""
    with suppress(OSError):
        return path == "-" or stat.S_ISFIFO(os.stat(path).st_mode)
    return False


class _Pipe:
    """Standard input or a named pipe. Its beginning and its latest lines stand in a temporary file."""

    def __init__(self, name: str) -> None:
        self.log, self.has_ended = Log(), False
        self._name = name
        self._fd = 0 if name == "-" else os.open(name, os.O_RDONLY | os.O_NONBLOCK)
        self._copy = tempfile.NamedTemporaryFile(prefix="rankfilter-", buffering=0)  # noqa: SIM115
        self._kept, self._unfinished = 0, b""

    def read(self, last_time: bool) -> Source | None:
        start = self._copy.seek(self._kept)
        self._copy.truncate()
        self._copy.write(self._unfinished)
        deadline = time.monotonic() + _PIPE_TURN
        while not self.has_ended and (last_time or time.monotonic() < deadline):
            readable, _, _ = select.select([self._fd], [], [], None if last_time else _PIPE_TURN / 4)
            if not readable:
                break
            data = os.read(self._fd, 1 << 20)
            self._copy.write(data)
            self.has_ended = not data
        source = Source(self._name, self._copy.name, start, self._copy.tell(), time.time())
        source = source if self.has_ended else source.whole_lines()
        self._copy.seek(source.size)
        self._unfinished = self._copy.read()
        self._kept = source.size if start < SAMPLE_BYTES else start
        return source if source.size > start else None
