"""The handler of this rank's own file."""

import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from rankfilter.identity import ray
from rankfilter.process import family, lifetime
from rankfilter.write import kinds, routing
from rankfilter.write.format.json_formatter import JsonFormatter
from rankfilter.write.handlers import answers, lifecycle, stacks
from rankfilter.write.handlers.base import OwnHandler, open_files
from rankfilter.write.handlers.file_name import FileName, literal
from rankfilter.write.handlers.log_file import LogFile
from rankfilter.write.handlers.rotation import Rotation
from rankfilter.write.stamps import Origin, is_own, own_origin, stamp_of

# How often we look whether the file is still in its place. To look at each record would be slow on a network.
_CHECK_SECONDS = 0.5
_CHECK_LINES = 500
_GLANCE_SECONDS = 0.0002  # Whether it was deleted, the descriptor tells at little cost.

after_check: list[Callable[[], object]] = []  # These run about twice a second while a rank logs, and at each error.


class _Watch:
    """What changes from record to record. On the handler itself, it would put every remembered route out of date."""

    def __init__(self) -> None:
        self.next_check = self.next_glance = 0.0
        self.lines: list[bytes] = []  # Those since the last check, in case the file was deleted before them.


class RankFileHandler(OwnHandler):
    """Appends every record of this rank to its own file, as JSON unless given another formatter.

    A filter on the root logger doesn't apply to it. Each record is with the operating system when the
    logging call returns. The file also notes when the rank started and how it ended.

    :param filename: may hold ``{rank}``, ``{role}``, ``{run_id}``, ``{node}``, ``{local_rank}`` and
        ``{pid}``. Folders are made as needed, and the name follows the identity if that changes.
    :param max_bytes: a size, such as ``"500M"``, at which the file gets the suffix ``.1``, ``.2`` and so on, and a new
        one begins. By default it only grows.
    :param backup_count: how many of those parts to keep. By default none is deleted.
    :param stacks: whether a rank that gets SIGTERM or crashes in native code leaves its stacks beside the file,
        and whether it answers ``rankfilter stacks``.
    """

    all_ranks = True
    _safe_formatter = JsonFormatter

    def __init__(
        self,
        filename: "str | os.PathLike[str]",
        *,
        max_bytes: int | str | None = None,
        backup_count: int | None = None,
        stacks: bool = True,
    ) -> None:
        self._file_name = FileName(filename)
        if max_bytes is None and backup_count is not None:
            raise ValueError("backup_count: it needs max_bytes, which turns rotation on")
        self._rotation = None if max_bytes is None else Rotation(max_bytes, backup_count)
        if not isinstance(stacks, bool):
            raise ValueError(f"stacks: cannot read {stacks!r}; use true or false")
        super().__init__()
        self.formatter = JsonFormatter()
        self._template, self._keeps_stacks = self._file_name.template, stacks
        self._origin: Origin | None = None
        self._path = ""
        self._file: LogFile | None = None
        self._start = lifecycle.Start()
        self._half_line = False
        self._watch = _Watch()
        open_files.add(self)
        family.claim()

    def set_name(self, name: str) -> None:
        """dictConfig names a handler last of all, so from here on the start can be noted in its format."""
        super().set_name(name)
        self._begin()

    name = property(logging.Handler.get_name, set_name)

    def _begin(self) -> None:
        """Start the file now if this process is a rank. Otherwise that waits for the first record."""
        origin = own_origin()
        if origin["stamps"]["rank"] is not None and not (origin["child"] or ray.is_starting()):
            try:
                with self.lock:
                    self._check(origin)
            except Exception as error:
                self._report(error)
        elif origin["child"] and self._keeps_stacks:  # A DataLoader's worker may never log.
            self._get_ready_to_answer(self._file_name.fill(origin["stamps"]), origin)

    def _get_ready_to_answer(self, path: str, origin: Origin) -> None:
        answers.get_ready(path, self._file_name.stacks_beside(path), origin, self)

    def close(self) -> None:
        """Release the file. A later record opens it again, since dictConfig closes everyone's handlers."""
        with self.lock:
            self._close_file()
        open_files.discard(self)
        super().close()

    def _write(self, record: logging.LogRecord, line: str, stream: Any = None) -> None:
        stamp = stamp_of(record)
        data = line.encode("utf-8", "backslashreplace")
        with self.lock:
            now = monotonic()
            is_due = now > self._watch.next_glance and self._needs_a_check(now)
            if is_due or stamp["origin"] is not self._origin or record.levelno >= logging.ERROR:
                self._check(stamp["origin"])
            if "file" in stamp and stamp["file"] == self._path and _is_from_a_neighbour(stamp["origin"]):
                return
            if self._rotation and self._file and self._rotation.is_due(self._file, len(data)):
                self._turn_over(self._rotation, self._file, stamp["origin"])
            try:
                self._append(data)
            except OSError as error:
                if error.errno not in (errno.EBADF, errno.ESTALE):
                    raise
                self._check(stamp["origin"])
                self._append(data)
        stamp["file"] = self._path

    def _turn_over(self, rotation: Rotation, file: LogFile, origin: Origin) -> None:
        try:
            rotation.turn(file, own_origin()["child"])
        except OSError as error:  # The file then grows on, which loses nothing.
            self._report(OSError(error.errno, f"it is full, and can't be renamed ({error.strerror})"))
        self._check(origin)

    def _needs_a_check(self, now: float) -> bool:
        self._watch.next_glance = now + _GLANCE_SECONDS
        status = self._file and self._file.status()
        return not (status and status.st_nlink) or now > self._watch.next_check or len(self._watch.lines) > _CHECK_LINES

    def _append(self, line: bytes) -> None:
        """One unbuffered write in append mode: it survives SIGKILL, and no child's line lands inside it."""
        assert self._file
        data = b"\n" + line if self._half_line else line
        try:
            while (written := os.write(self._file.fd, data)) < len(data):
                data, self._half_line = data[written:], True
        except OSError:
            self._close_file()
            raise
        self._half_line = False
        self._watch.lines.append(line)

    def _check(self, origin: Origin) -> None:
        """See that the file of the process that logged is open, and that it has the start note if that is us."""
        path = self._path if origin is self._origin else self._file_name.fill(origin["stamps"])
        deleted, self._watch.lines, self._origin = self._watch.lines, [], None
        status = self._file and self._file.status()
        # With rotation, a file that is gone is an old part, whose lines must not come back.
        if self._rotation or not (status and status.st_nlink == 0 and path == self._path):
            deleted = []
        if not (self._file and path == self._path and self._file.is_in_place()):
            self._close_file()
            self._path = path
            self._file = LogFile(path)
        self._watch.next_check = monotonic() + _CHECK_SECONDS
        if is_own(origin) and not origin["child"]:
            family.claim()
            self._note_start(self._file, origin)
        if is_own(origin) and self._keeps_stacks:
            self._get_ready_to_answer(path, origin)
        for line in deleted:
            self._append(line)
        self._origin = origin
        for action in after_check:
            action()

    def _note_start(self, file: LogFile, origin: Origin) -> None:
        stacks_path = self._file_name.stacks_beside(file.path)
        if not lifecycle.has_start(file):
            self._half_line = _ends_in_half_a_line(file.path)
            note = self._start.record(origin, file.path, stacks_path, is_a_part=self._rotation is not None)
            self._append(self._line(note).encode(errors="replace"))
            self._watch.lines.clear()
        lifecycle.began(file, self, origin)
        if self._keeps_stacks and os.path.isfile(file.path):
            stacks.keep_in(stacks_path, self)

    def _close_file(self) -> None:
        file, self._file, self._watch.next_glance = self._file, None, 0.0
        if file:
            file.close()

    def _settings(self, origin: Origin) -> dict[str, Any]:
        """The arguments with which another process can write to the same file."""
        return {"filename": literal(self._file_name.fill(origin["stamps"])), **self._rotation_settings()}

    def _rotation_settings(self) -> dict[str, Any]:
        rotation = self._rotation
        return {"max_bytes": rotation.max_bytes, "backup_count": rotation.backup_count} if rotation else {}

    def _destination(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._template} ({logging.getLevelName(self.level)})>"


def begin_all() -> None:
    """Start the files of a process that has become a rank, or make them again, though it has logged nothing since."""
    for handler in {*open_files, *routing.root_handlers()}:  # A managed one is in use even if it was closed.
        if isinstance(handler, RankFileHandler):
            handler._begin()


def _is_from_a_neighbour(origin: Origin) -> bool:
    """Whether another process on this node logged the record, as a worker does that passes it on by a queue."""
    return not is_own(origin) and bool(origin["stamps"]["node"] == own_origin()["stamps"]["node"])


def _ends_in_half_a_line(path: str) -> bool:
    """Whether an earlier launch was killed while it wrote."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read() != b"\n"
    return False


def _after_fork() -> None:
    for handler in {*open_files, *routing.root_handlers()}:
        if isinstance(handler, RankFileHandler):
            handler._watch.lines = []  # They are the parent's.


kinds.OWN_HANDLERS.add(RankFileHandler)
lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(begin_all)
lifetime.after_fork_in_child.append(_after_fork)
