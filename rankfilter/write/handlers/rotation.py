"""Turns a rank's file over when it is full: `a.jsonl` becomes `a.jsonl.1`, the next one `a.jsonl.2`, and so on.

A part is renamed once and never again. So a turn is one atomic step, which no kill can leave half done, and a process
that still has the old file open only adds its line to that part.
"""

import errno
import os
import re
from contextlib import suppress

from rankfilter.write.handlers.log_file import LogFile

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

MIN_BYTES = 1000  # Each part begins with a note.

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


def parse_size(option: str, value: object) -> int:
    """A number of bytes, from a number or a text like `500M`."""
    match = _SIZE.fullmatch(str(value).strip().replace("_", ""))
    size = 0
    if match:
        number, unit = match.groups(default="")
        size = int(float(number) * _UNITS[unit.lower()])
    if size < MIN_BYTES:
        raise ValueError(f"{option}: cannot read {value!r}; use a size of {MIN_BYTES} bytes or more, like 500M or 2G")
    return size


class Rotation:
    def __init__(self, max_bytes: object, backup_count: object) -> None:
        self.max_bytes = parse_size("max_bytes", max_bytes)
        if backup_count is not None and (type(backup_count) is not int or backup_count < 0):
            raise ValueError(f"backup_count: expected the number of old parts to keep, or null, got {backup_count!r}")
        self.backup_count = backup_count
        self.note_bytes = MIN_BYTES // 4  # The length of the note that begins a part, once that is known.
        self._is_turning = False  # A signal handler may log meanwhile.

    def is_due(self, file: LogFile, length: int) -> bool:
        """Whether so many bytes more would be too many. A file that is mostly its note takes any line."""
        status = file.status()
        return bool(status and status.st_size + length > self.max_bytes and status.st_size > 2 * self.note_bytes)

    def turn(self, file: LogFile, is_child: bool) -> None:
        """Rename the file, unless another process has done so or is at it. It waits for nobody."""
        if self._is_turning:
            return
        self._is_turning = True
        try:
            if _lock(file.fd, is_child) and file.is_in_place():
                parts = _parts_of(file.path)
                number = max(parts, default=0) + 1
                newest = f"{file.path}.{number}"
                os.rename(file.path, newest)
                parts[number] = [newest]
                self._remove_the_oldest(parts)
        finally:
            self._is_turning = False
            with suppress(AttributeError, OSError):
                fcntl.lockf(file.fd, fcntl.LOCK_UN)

    def _remove_the_oldest(self, parts: dict[int, list[str]]) -> None:
        if self.backup_count is None:
            return
        for number in sorted(parts, reverse=True)[self.backup_count :]:
            for path in parts[number]:
                with suppress(FileNotFoundError):
                    os.unlink(path)


def _lock(fd: int, is_child: bool) -> bool:
    """Where the file system has no locks, only the rank's own process may turn the file."""
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (AttributeError, OSError) as error:
        return not is_child and getattr(error, "errno", None) not in (errno.EAGAIN, errno.EACCES)
    return True


def _parts_of(path: str) -> dict[int, list[str]]:
    """By their numbers. Someone may have compressed some."""
    folder, name = os.path.split(path)
    pattern = re.compile(rf"{re.escape(name)}\.(\d+)(?:\.(?:gz|xz|bz2|zst))?")
    parts: dict[int, list[str]] = {}
    for match in filter(None, map(pattern.fullmatch, os.listdir(folder))):
        parts.setdefault(int(match[1]), []).append(os.path.join(folder, match[0]))
    return parts
