"""Whole lines on a descriptor that other processes write to as well.

The kernel keeps a write to a pipe whole only up to 4,096 bytes, so writers take turns under `lockf`. Short
lines take the lock too, or they would land inside long ones. (`flock` is no use: ranks inherit one open
file, and so would all hold it at once.)
"""

import errno
import math
import os
import select
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import AnyStr

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

CHUNK = 4096
HOLDER_PATIENCE = 1.0  # Seconds for which a lock's holder may leave a pipe with room in it unused.
READER_PATIENCE = 10.0  # Seconds for which a pipe may stay full.


class Pipe:
    """What this process knows of one descriptor. It may also be a terminal, a socket or a file."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._half_line = False  # The last line on the pipe may lack its end.
        self._holder_stopped = False
        self._reader_stopped = False
        self._patience = READER_PATIENCE

    @contextmanager
    def turn(self, patience: float | None) -> Iterator[bool]:
        """Hold the lock if it can be had in time; raise OSError if nobody reads. Yields False for a file."""
        self._patience = patience or READER_PATIENCE
        self._reader_stopped = self._reader_stopped and patience is None
        # Files keep each write whole by themselves, and a lock on a network file system can be slow.
        shared = not stat.S_ISREG(os.fstat(self._fd).st_mode)
        locked = shared and self._lock()
        try:
            if shared:
                self._await_room()
            yield shared
        finally:
            if locked:
                with suppress(OSError):
                    fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def write(self, line: bytes, shared: bool) -> None:
        """Write all of `line` to the descriptor, during a turn."""
        fd = self._fd
        if shared and os.isatty(fd):  # A terminal with a little room blocks a longer write, unless opened anew.
            with suppress(OSError):
                fd = os.open(os.ttyname(fd), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            self.send(b"\n" + line, CHUNK if shared else len(line) + 1, lambda piece: os.write(fd, piece))
        finally:
            if fd != self._fd:
                os.close(fd)

    def send(self, text: AnyStr, step: int, put: Callable[[AnyStr], int]) -> None:
        """Hand `text` to `put` in pieces. Its first character is a newline, used only to end half a line.

        A pipe with room takes a chunk without blocking, which is what lets the wait be bounded.
        """
        done = 0 if self._half_line else 1
        while True:
            with suppress(BlockingIOError):
                done += put(text[done : done + step])
                self._half_line = done < len(text)
            if done == len(text):
                return
            self._await_room()

    def _lock(self) -> bool:
        """Wait for the lock, but not for a holder or a reader that has stopped. Returns whether we got it."""
        if fcntl is None:
            return False
        idle_since = full_since = 0.0  # Since when the pipe has had room, or has had none. 0 restarts the count.
        while True:
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._holder_stopped = False
                return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES) or self._holder_stopped:
                    return False
            now = time.monotonic()
            idle_since, full_since = idle_since or now, full_since or now
            if self._has_room(0):
                if now - idle_since > HOLDER_PATIENCE:
                    self._holder_stopped = self._half_line = True
                    return False
                full_since = 0.0
                time.sleep(0.001)
            elif self._reader_stopped or now - full_since > self._patience:
                self._reader_stopped = True
                return False
            else:  # The holder is waiting for the reader, as we would be.
                idle_since = 0.0
                if self._has_room(0.05):
                    full_since = 0.0

    def _await_room(self) -> None:
        self._reader_stopped = not self._has_room(0 if self._reader_stopped else self._patience)
        if self._reader_stopped:
            raise TimeoutError(f"nobody has read from it for {self._patience:.0f} seconds")

    def _has_room(self, timeout: float) -> bool:
        if not hasattr(select, "poll"):
            return True
        poll = select.poll()
        poll.register(self._fd, select.POLLOUT)
        events = poll.poll(None if timeout == math.inf else timeout * 1000)
        if events and events[0][1] & select.POLLERR:  # Writing would kill a program that restored SIGPIPE.
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
        return bool(events)
