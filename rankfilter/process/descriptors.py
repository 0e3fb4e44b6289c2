"""Descriptors of our own, kept out of the program's way."""

import os
from contextlib import suppress

try:
    import fcntl
    import resource
except ImportError:
    fcntl = resource = None  # type: ignore[assignment]

_HIGHEST = 8192  # The kernel's table of descriptors reaches up to it, and is copied at each fork.


def moved_high(fd: int) -> int:
    """The same file under a high number, which the program's own files won't get after `os.closerange`."""
    with suppress(AttributeError, OSError):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(limit, _HIGHEST) * 15 // 16)
        os.close(fd)
        return high
    return fd


def file_in_memory(name: str) -> int:
    """A new file to append to, which no full or slow disk can affect. Linux only."""
    fd = moved_high(os.memfd_create(name))
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd
