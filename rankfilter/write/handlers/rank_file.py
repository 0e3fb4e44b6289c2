"""The handler of this rank's own file."""

import errno
import logging
import math
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from time import monotonic
from typing import Any

from rankfilter.identity import programs, ray
from rankfilter.identity.current import DEFAULT_ROLE
from rankfilter.process import lifetime, lineage
from rankfilter.process.taps import writers
from rankfilter.schema import DEFAULT_STALL_AFTER, DUMP_PREFIX, DUMP_VARIABLES
from rankfilter.write import destinations
from rankfilter.write.format.json_formatter import JsonFormatter
from rankfilter.write.handlers import claims, lifecycle, stacks
from rankfilter.write.handlers.base import OwnHandler, open_files
from rankfilter.write.handlers.file_name import FileName, literal
from rankfilter.write.handlers.log_file import LogFile
from rankfilter.write.handlers.rotation import Rotation
from rankfilter.write.monitor import owner as monitor
from rankfilter.write.monitor.watch import Watched
from rankfilter.write.own_code import OWN_CLASSES
from rankfilter.write.stamps import Origin, is_own, own_origin, stamp_of

# How often we look whether the file is still in its place. To look at each record would be slow on a network.
_CHECK_SECONDS = 0.5
_CHECK_LINES = 500
_GLANCE_SECONDS = 0.0002  # How often we ask the descriptor whether the file was deleted, which costs little.

after_check: list[Callable[[], object]] = []  # These run about twice a second while a rank logs, and at each error.
before_an_error: list[Callable[[], object]] = []
_claimants: "weakref.WeakSet[RankFileHandler]" = weakref.WeakSet()


class RankFileHandler(OwnHandler):
    """Appends every record of this rank to its own file, as JSON unless given another formatter.

    A filter on the root logger doesn't apply to it. Each record is with the operating system when the
    logging call returns. The file also notes when the rank started and how it ended.

    :param filename: may hold ``{rank}``, ``{role}``, ``{run_id}``, ``{node}``, ``{local_rank}`` and
        ``{pid}``. Folders are made as needed, and the name follows the identity if that changes. If another job is
        writing that file, the name gets this rank's node and pid before its suffix.
    :param max_bytes: a size, such as ``"500M"``, at which the file gets the suffix ``.1``, ``.2`` and so on, and a new
        one begins. By default it only grows.
    :param backup_count: how many of those parts to keep. By default none is deleted.
    :param stacks: whether the process has a monitor, which saves its stacks beside the file, and whether a native
        crash leaves its stacks there too.
    :param stall_after: seconds without progress after which a rank with a process group says so; None for never.
    :param abort_after: seconds without progress after which such a rank ends its process with status 124.
    :param follow_masks: whether what the program's other handlers mask is masked here too. With ``False``, the file
        gets each record as logging would give it to any handler. Known secrets are scrubbed either way.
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
        stall_after: float | None = DEFAULT_STALL_AFTER,
        abort_after: float | None = None,
        follow_masks: bool = True,
    ) -> None:
        self._file_name = FileName(filename)
        check_options(max_bytes, backup_count, stacks, stall_after, abort_after, follow_masks)
        self._rotation = None if max_bytes is None else Rotation(max_bytes, backup_count)
        self._limits = parse_seconds("stall_after", stall_after), parse_seconds("abort_after", abort_after)
        super().__init__()
        self.follow_masks = follow_masks
        self.formatter = JsonFormatter()
        self._template, self._keeps_stacks = self._file_name.template, stacks
        self._origin: Origin | None = None
        self._settled_as: Origin | None = None  # This process, as it was when it last opened its own file.
        self._path = ""
        self._file: LogFile | None = None
        self._start = lifecycle.Start()
        self._half_line = self._is_retired = False
        self._next_check = self._next_glance = 0.0
        self._lines: list[bytes] = []  # Those since the last check, in case the file was deleted before them.
        open_files.add(self)
        lineage.claim()
        lifecycle.watch_the_ending()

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
        elif origin["child"]:  # A DataLoader's worker may never log.
            self._watch(claims.settle(self._file_name, origin), origin)

    def _begin_again(self) -> None:
        """The same process starts another launch."""
        with self.lock:
            self._start, self._origin = lifecycle.Start(), None
        if self in destinations.rank_files():
            self._begin()

    def path_for(self, origin: Origin) -> str:
        return claims.path_for(self._file_name, origin)

    def _watch(self, path: str, origin: Origin) -> None:
        """Start the monitor."""
        rank = origin["stamps"]["rank"]
        if self._keeps_stacks and not (rank is None and (origin["child"] or programs.is_launcher())):
            stacks_path, dump_path = self._file_name.stacks_beside(path), f"{self._dump_prefix(path, origin)}{rank}"
            watched = Watched(path, stacks_path, dump_path, origin["child"], *self._limits, self._make_again)
            monitor.start(watched, self)

    def _is_aside(self, path: str, origin: Origin) -> bool:
        return path != self._file_name.fill(origin["stamps"])

    def _dump_prefix(self, path: str, origin: Origin) -> str:
        """Each role and each job counts its ranks from 0, so their dumps need names of their own."""
        if origin["stamps"]["role"] == DEFAULT_ROLE and not self._is_aside(path, origin):
            return os.path.join(os.path.dirname(path), DUMP_PREFIX)
        return f"{os.path.splitext(self._file_name.stacks_beside(path))[0]}.{DUMP_PREFIX}"

    def _make_again(self) -> None:
        """The file is made first without the lock, for which a logging call would wait if the file system blocks."""
        status = self._file.status() if self._file else None
        LogFile(self._path, status.st_mode if status else None).close()
        with self.lock:
            self._check(own_origin())

    def close(self) -> None:
        """Release the file. A later record opens it again, since dictConfig closes everyone's handlers."""
        with self.lock:
            self._close_file()
        open_files.discard(self)
        super().close()

    def retire(self) -> None:
        """Its set-up is undone. A record that another thread still brings is written, but leaves nothing open."""
        with self.lock:
            self._is_retired, self._keeps_stacks = True, False
            stacks.stop(self)
            monitor.stop(self)
            self.close()
            _give_up_unused_claims()

    def _write(self, record: logging.LogRecord, line: str, stream: Any = None) -> None:
        stamp, is_error = stamp_of(record), record.levelno >= logging.ERROR
        if is_error:
            for action in before_an_error:
                action()
        stored_in = stamp["file"] if "file" in stamp and _is_from_a_neighbour(stamp["origin"]) else None
        self._store(line.encode("utf-8", "backslashreplace"), stamp["origin"], is_error, stored_in)
        stamp["file"] = self._path
        if not is_error:  # A loop that only fails makes no progress.
            writers.add(get_ident())

    def _write_lines(self, lines: str, origin: Origin) -> None:
        """Write lines that are formatted already. Only the system's errors are caught, and not a signal handler's."""
        if not lines:
            return
        try:
            self._store(lines.encode(), origin)
        except OSError as error:
            if error.errno is None:
                raise
            self._lose(lines.count("\n"))
            self._report(error)
        else:
            if self._lost:
                self._note_that_it_resumed()

    def _store(self, data: bytes, origin: Origin, is_error: bool = False, unless_in: str | None = None) -> None:
        """`unless_in` is the path of a file that has the data already."""
        with self.lock:
            now = monotonic()
            is_due = now > self._next_glance and self._needs_a_check(now)
            if is_due or origin is not self._origin or is_error:
                self._check(origin)
            if unless_in == self._path:
                return
            if self._rotation and self._file and self._rotation.is_due(self._file, len(data)):
                self._turn_over(self._rotation, self._file, origin)
            try:
                self._append(data)
            except OSError as error:
                if error.errno not in (errno.EBADF, errno.ESTALE):
                    raise
                self._check(origin)
                self._append(data)
            if self._is_retired:
                self._close_file()

    def _turn_over(self, rotation: Rotation, file: LogFile, origin: Origin) -> None:
        try:
            rotation.turn(file, own_origin()["child"])
        except OSError as error:  # The file then grows on, which loses nothing.
            self._report(OSError(error.errno, f"it is full, and can't be renamed ({error.strerror})"))
        self._check(origin)

    def _needs_a_check(self, now: float) -> bool:
        self._next_glance = now + _GLANCE_SECONDS
        status = self._file and self._file.status()
        return not (status and status.st_nlink) or now > self._next_check or len(self._lines) > _CHECK_LINES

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
        self._lines.append(line)

    def _check(self, origin: Origin) -> None:
        """See that the file of the process that logged is open, and that it has the start note if that is us."""
        path = self._path if origin is self._origin else self.path_for(origin)
        watched_as, self._origin = self._origin, None  # If this fails, the next record checks again.
        recent, self._lines = self._lines, []
        status = self._file and self._file.status()
        is_deleted = status and status.st_nlink == 0 and path == self._path
        # With rotation, a file that is gone is an old part, whose lines must not come back.
        to_write_again = recent if is_deleted and not self._rotation else []
        if self._is_new_as_a_rank(origin) or not self._has_open(path):
            self._close_file()
            mode = status.st_mode if status and path == self._path else None  # The user may have narrowed it.
            self._open(path, origin, mode)
        assert self._file
        self._next_check = monotonic() + _CHECK_SECONDS
        if is_own(origin) and not (origin["child"] or self._is_retired):
            lineage.claim()
            self._note_start(self._file, origin)
        if is_own(origin) and (origin is not watched_as or path != self._path):
            self._watch(self._path, origin)
        for line in to_write_again:
            self._append(line)
        self._origin = origin
        for action in after_check:
            action()

    def _is_new_as_a_rank(self, origin: Origin) -> bool:
        return origin is not self._settled_as and is_own(origin) and not origin["child"]

    def _has_open(self, path: str) -> bool:
        return bool(self._file and path == self._path and self._file.is_in_place())

    def _open(self, path: str, origin: Origin, mode: int | None) -> None:
        """Open that file, or another if it turns out to be another job's."""
        self._path = path if self._is_retired else claims.settle(self._file_name, origin)
        if self._path != path:
            lifecycle.forget(path)
        self._file = LogFile(self._path, mode)
        if is_own(origin) and origin is not self._settled_as:
            self._settled_as = origin
            _claimants.add(self)
            _give_up_unused_claims()

    def _note_start(self, file: LogFile, origin: Origin) -> None:
        stacks_path, dump_path = self._file_name.stacks_beside(file.path), None
        if not lifecycle.has_start(file):
            if self._is_aside(file.path, origin):
                prefix = self._dump_prefix(file.path, origin)
                dump_path = f"{prefix}{origin['stamps']['rank']}"
                _move_torchs_dump(prefix)
            self._half_line = _ends_in_half_a_line(file.path)
            note = self._start.record(origin, file.path, stacks_path, dump_path, is_rotated=self._rotation is not None)
            line = self._line(note).encode(errors="replace")
            self._append(line)
            self._lines.clear()
            if self._rotation:
                self._rotation.note_bytes = len(line)
        lifecycle.began(file, self, origin)
        if self._keeps_stacks and os.path.isfile(file.path):
            stacks.keep_in(stacks_path, self)

    def _close_file(self) -> None:
        file, self._file, self._next_glance = self._file, None, 0.0
        if file:
            file.close()

    def _settings(self, origin: Origin) -> dict[str, Any]:
        """The arguments with which another process can write to the same file."""
        settings: dict[str, Any] = {"filename": literal(self.path_for(origin))}
        if rotation := self._rotation:
            settings |= {"max_bytes": rotation.max_bytes, "backup_count": rotation.backup_count}
        return settings

    def _destination(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._template} ({logging.getLevelName(self.level)})>"


def check_options(
    max_bytes: object = None,
    backup_count: object = None,
    stacks: object = True,
    stall_after: object = None,
    abort_after: object = None,
    follow_masks: object = True,
) -> None:
    """Raise ValueError where the handler would. Unlike building one, this changes nothing in the process."""
    if max_bytes is not None:
        Rotation(max_bytes, backup_count)
    elif backup_count is not None:
        raise ValueError("backup_count: it needs max_bytes, which turns rotation on")
    for option, value in (("stacks", stacks), ("follow_masks", follow_masks)):
        if not isinstance(value, bool):
            raise ValueError(f"{option}: cannot read {value!r}; use true or false")
    parse_seconds("stall_after", stall_after)
    parse_seconds("abort_after", abort_after)
    if abort_after is not None and not stacks:
        raise ValueError("abort_after: it needs the monitor, which `stacks: false` turns off")


def parse_seconds(option: str, value: object) -> float:
    if value is None:
        return math.inf
    if type(value) not in (int, float) or not value > 0:  # type: ignore[operator]
        raise ValueError(f"{option}: expected a number of seconds above 0, got {value!r}")
    return float(value)  # type: ignore[arg-type]


def begin_all() -> None:
    """Start the files of a process that has become a rank, or make them again, though it has logged nothing since."""
    for handler in {*open_files, *destinations.rank_files()}:  # A managed one is in use even if it was closed.
        if isinstance(handler, RankFileHandler):
            handler._begin()


def _give_up_unused_claims() -> None:
    """Closing alone keeps the claim, since dictConfig closes everyone's handlers. But a sweep must not pile them up."""
    in_use, paths = {*open_files, *destinations.rank_files()}, set()
    for handler in list(_claimants):
        if handler._settled_as and (handler._file or handler in in_use) and not handler._is_retired:
            paths.add(handler.path_for(handler._settled_as))
    claims.keep_only(paths)


def _move_torchs_dump(prefix: str) -> None:
    """If `run` has pointed torch's own dump at this folder, it takes the same name as the monitor's."""
    given = os.environ.get(DUMP_VARIABLES[0], "")
    if given.endswith(DUMP_PREFIX) and os.path.dirname(given) == os.path.dirname(prefix):
        lineage.claims.set_variable(DUMP_VARIABLES[0], prefix)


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
    for handler in {*open_files, *destinations.rank_files()}:
        if isinstance(handler, RankFileHandler):
            handler._lines = []  # They are the parent's.


OWN_CLASSES.add(RankFileHandler)
lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(begin_all)
lifetime.after_fork_in_child.append(_after_fork)
