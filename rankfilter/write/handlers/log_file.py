"""A file that we append to while the program may delete it, move it, or close our descriptor."""

import os
from contextlib import suppress

from rankfilter.process.descriptors import moved_high

# O_NONBLOCK: a named pipe that nobody reads must not stop the job.
_FLAGS = os.O_WRONLY | os.O_APPEND | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class LogFile:
    """An open file. If it is new, it gets `mode`, which is that of the file whose place it takes."""

    def __init__(self, path: str, mode: int | None = None, *, flags: int = os.O_CREAT) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        permissions = 0o666 if mode is None else mode & 0o777
        self.path, self.fd = path, moved_high(os.open(path, _FLAGS | flags, permissions))
        self._opened = os.fstat(self.fd)
        if mode is not None and mode != self._opened.st_mode and self._opened.st_size == 0:  # The umask took a part.
            with suppress(AttributeError, OSError):
                os.fchmod(self.fd, permissions)

    def status(self) -> os.stat_result | None:
        """None if the descriptor is no longer ours."""
        try:
            status = os.fstat(self.fd)
        except OSError:
            return None
        return status if os.path.samestat(status, self._opened) else None

    def is_in_place(self) -> bool:
        """Whether what is written to the descriptor still reaches the file of that name."""
        with suppress(OSError):
            return bool(self.status()) and os.path.samestat(os.stat(self.path), self._opened)
        return False

    def move_to(self, path: str) -> None:
        """Have the same descriptor lead to another file."""
        other = LogFile(path)
        os.dup2(other.fd, self.fd, inheritable=False)
        self.path, self._opened = path, other._opened
        other.close()

    def close(self) -> None:
        if self.status():
            with suppress(OSError):
                os.close(self.fd)
