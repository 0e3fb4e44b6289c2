"""A hidden file that one process holds at a time, and that names that process. Nobody ever waits for it."""

import os
from contextlib import suppress

from rankfilter.identity.owner import host_name
from rankfilter.process.mounts import mount_of
from rankfilter.process.small_files import text_in
from rankfilter.write.handlers.log_file import LogFile
from rankfilter.write.monitor import threads

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

IS_POSSIBLE = fcntl is not None

_TRIES = 3  # The last holder may remove the file just as we open it.
_PATIENCE = 1.0  # Seconds for which NFS's lock service may be silent.


def take(path: str) -> LogFile | None:
    """The file, which is ours until it is closed, or None if another process holds it.

    Raises OSError if it can't be made.
    """
    for _ in range(_TRIES):
        try:
            file, is_new = LogFile(path, flags=os.O_CREAT | os.O_EXCL), True
        except FileExistsError:
            try:
                file, is_new = LogFile(path, flags=os.O_NOFOLLOW), False
            except FileNotFoundError:
                continue
            except PermissionError:  # It is another user's.
                return None
        is_locked = _lock(file)
        only_its_text_tells = is_locked is None and not is_new
        if is_locked is False or (only_its_text_tells and may_be_alive(*holder_of(path))):
            file.close()
            return None
        if (is_locked or is_new) and file.is_in_place():
            with suppress(OSError):  # The disk is full.
                os.ftruncate(file.fd, 0)
                os.write(file.fd, os.fsencode(f"{host_name()} {os.getpid()}\n"))
            return file
        give_up(file)  # Its holder is dead. Without locks, only to make the file anew is a claim.
    return None


def give_up(file: LogFile) -> None:
    with suppress(OSError):
        if file.is_in_place():
            os.unlink(file.path)
    file.close()


def holder_of(path: str) -> tuple[str, int]:
    """The node and pid of the last process to take the file. The pid is 0 if the file doesn't say."""
    node, _, pid = text_in(path).rpartition(" ")
    return node, int(pid) if pid.isdecimal() and len(pid) < 10 else 0


def _lock(file: LogFile) -> bool | None:
    """Whether we got the lock. None where locks fail, or where other machines wouldn't see it."""
    answers: list[bool] = []

    def ask() -> None:
        try:
            fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            answers.append(True)
        except BlockingIOError:
            answers.append(False)
        except OSError:
            pass

    mount = mount_of(os.path.dirname(file.path))
    if mount.keeps_locks_local:
        return None
    if mount.kind == "nfs":  # Before version 4, locks have a service of their own, which a firewall may leave silent.
        threads.spawn(ask).acquire(timeout=_PATIENCE)
    else:
        ask()
    return answers[0] if answers else None


def may_be_alive(node: str, pid: int) -> bool:
    """Only a process on this node can be known to be dead. One with our own pid was replaced by us."""
    if node != host_name() or not pid:
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return pid != os.getpid()
