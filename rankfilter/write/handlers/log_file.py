"""A file that we append to while the program may delete it, move it, or close our descriptor."""

import os
from contextlib import suppress

from rankfilter.process.descriptors import moved_high

# O_NONBLOCK: a named pipe that nobody reads must not stop the job.
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class LogFile:
    """An open file."""

    def __init__(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self.path, self.fd = path, moved_high(os.open(path, _FLAGS, 0o666))
        self._opened = os.fstat(self.fd)

    def status(self) -> os.stat_result | None:
        """None if the descriptor is no longer ours."""
        with suppress(OSError):
            if os.path.samestat(status := os.fstat(self.fd), self._opened):
                return status
        return None

    def is_in_place(self) -> bool:
        """Whether what is written to the descriptor still reaches the file of that name."""
        with suppress(OSError):
            return bool(self.status()) and os.path.samestat(os.stat(self.path), self._opened)
        return False

    def close(self) -> None:
        if self.status():
            with suppress(OSError):
                os.close(self.fd)
