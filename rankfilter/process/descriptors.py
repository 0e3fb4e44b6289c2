"""Descriptors of our own, kept out of the program's way."""

import os
from contextlib import suppress

try:
    import fcntl
    import resource
    import termios
except ImportError:
    fcntl = resource = termios = None  # type: ignore[assignment]

_HIGHEST = 8192  # The kernel's table of descriptors reaches up to it, and is copied at each fork.


def moved_high(fd: int) -> int:
    """The same file under a high number, which the program's own files won't get after `os.closerange`."""
    with suppress(AttributeError, OSError):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(limit, _HIGHEST) * 15 // 16)
        os.close(fd)
        return high
    return fd


def copy_window_size(source: int, target: int) -> None:
    """It does nothing unless both are terminals."""
    with suppress(OSError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
