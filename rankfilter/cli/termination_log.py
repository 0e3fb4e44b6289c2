"""The file from which Kubernetes takes a container's termination message. Several ranks may write to one."""

import os
from collections.abc import Callable
from contextlib import suppress

DEFAULT = "/dev/termination-log"
_MOST_BYTES = 4096


def checked(given: str | None, log_folder: str) -> str | None:
    """The absolute path, or None for no file. It may be in the folder of the rank files, which is yet to be made."""
    if given is None:
        return DEFAULT if os.path.isfile(DEFAULT) and os.access(DEFAULT, os.W_OK) else None
    path = os.path.abspath(os.path.expanduser(given))
    folder, exists = os.path.dirname(path), os.path.exists(path)
    if path == os.devnull:
        return None
    is_a_stream = path.startswith(("/dev/std", "/dev/fd/", "/proc/"))  # It would be another one in another process.
    if given.endswith(os.sep) or path == log_folder or is_a_stream or (exists and not os.path.isfile(path)):
        raise ValueError(f"--termination-log: expected the path of a regular file, got {given!r}")
    if not os.path.isdir(folder):
        if folder == log_folder:
            return path
        raise ValueError(f"--termination-log: there is no folder {folder}")
    if not os.access(path if exists else folder, os.W_OK):
        raise ValueError(f"--termination-log: cannot write to {path}")
    return path


def write(path: str, text: str, since: float, replaces: Callable[[str], bool]) -> None:
    """What has been written there `since` that time stays, unless `replaces` is true of it.

    It is written in place, as Kubernetes mounts the file itself.
    """
    import fcntl

    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        earlier = file.read(_MOST_BYTES).decode(errors="replace")
        if not earlier.strip() or os.fstat(file.fileno()).st_mtime < since or replaces(earlier):
            file.seek(0)
            file.write(text.encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore").encode())
            file.truncate()
