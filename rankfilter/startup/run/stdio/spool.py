"""The relay's end of a spool."""

import ctypes
import errno
import fcntl
import mmap
import os
import select
import termios
import threading
from contextlib import suppress

CHUNK = 1 << 16

_KEPT_BYTES = 64  # Of what was read last. If they are no longer in their place, the spool has been emptied.
_FREED_AT_ONCE = 1 << 20
_IN_MODIFY = 2


class Alarm:
    """Wakes the relay as soon as a spool is written to. When a rank aborts, its container may end a moment later."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._writes = self._libc.inotify_init1(os.O_NONBLOCK)  # If the user has too many, we are left with polling.
        self._rings = os.eventfd(0, os.EFD_NONBLOCK)
        self._poll = select.poll()
        for fd in filter(lambda fd: fd >= 0, (self._writes, self._rings)):
            self._poll.register(fd, select.POLLIN)

    def watch(self, fd: int) -> None:
        self._libc.inotify_add_watch(self._writes, b"/proc/self/fd/%d" % fd, _IN_MODIFY)

    def ring(self) -> None:
        os.eventfd_write(self._rings, 1)

    def wait(self, seconds: float) -> None:
        for fd, _ in self._poll.poll(seconds * 1000):
            os.read(fd, 4096)


class Spool:
    def __init__(self, fd: int, alarm: Alarm) -> None:
        self.fd, self.offset = fd, 0
        self.has_writers = True
        self._last, self._freed = b"", 0
        alarm.watch(fd)
        threading.Thread(target=self._await_the_last_writer, args=[alarm], daemon=True).start()

    def _await_the_last_writer(self, alarm: Alarm) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        self.has_writers = False
        alarm.ring()

    @property
    def unread(self) -> int:
        return os.fstat(self.fd).st_size - self.offset

    @property
    def last_written(self) -> float:
        """This is nearer to when a piece was written than the time at which it is read."""
        return os.fstat(self.fd).st_mtime

    def read(self) -> bytes:
        """The next piece; empty if there is none now."""
        data = os.pread(self.fd, len(self._last) + CHUNK, self.offset - len(self._last))
        if not data.startswith(self._last):  # A shell's `> /dev/stderr` empties it.
            self.offset, self._last, self._freed = 0, b"", 0
            return self.read()
        new, self._last = data[len(self._last) :], data[-_KEPT_BYTES:]
        self.offset += len(new)
        return new

    def passed_on(self, offset: int) -> None:
        """Say that all before `offset` is done with. Its memory is given back."""
        os.lseek(self.fd, offset, os.SEEK_SET)
        end = (min(offset, self.offset) - _KEPT_BYTES) // _FREED_AT_ONCE * _FREED_AT_ONCE
        if end > self._freed:
            with suppress(OSError, ValueError), mmap.mmap(self.fd, end - self._freed, offset=self._freed) as memory:
                memory.madvise(mmap.MADV_REMOVE)
            self._freed = end


def pump(terminal: int, spool: int, console: int) -> None:
    """Copy what the rank writes to its pseudo-terminal into the spool, and keep that terminal's size the console's."""
    poll = select.poll()
    poll.register(terminal, select.POLLIN)
    while True:
        try:
            if poll.poll(500):
                os.write(spool, os.read(terminal, CHUNK))
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8)))
        except OSError as error:
            if error.errno == errno.EIO and any(events == select.POLLHUP for _, events in poll.poll(0)):
                os.close(spool)
                return
