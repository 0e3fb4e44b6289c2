"""Keeps jobs that run at once in one folder out of each other's files.

A rank claims its file's usual name by a lock file. If another job's rank has that, it steps aside to a name with its
node and pid, and stays there. Whoever else writes for the rank, such as a child, follows it.
"""

import os
import stat
from collections.abc import Container
from contextlib import suppress

from rankfilter.identity import owner
from rankfilter.identity.launchers import Variables
from rankfilter.process import lifetime, lineage
from rankfilter.write.handlers import lock_file
from rankfilter.write.handlers.file_name import FileName, lock_beside
from rankfilter.write.handlers.log_file import LogFile
from rankfilter.write.monitor.watch import before_an_abort
from rankfilter.write.stamps import Origin, is_own

_Key = tuple[str, str, int]  # The usual path, the role and the rank.

_held: dict[_Key, LogFile] = {}
_aside: dict[_Key, str] = {}  # The paths that are used instead.
_is_over = False


def path_for(name: FileName, origin: Origin) -> str:
    """Where that process's records go, as far as is settled. It doesn't look at the disk."""
    stamps = origin["stamps"]
    usual = name.fill(stamps)
    return _aside.get((usual, stamps["role"], stamps["rank"]), usual) if _aside else usual


def settle(name: FileName, origin: Origin) -> str:
    """As `path_for`, for a file that is about to be opened, after a claim if the rank is this process."""
    stamps = origin["stamps"]
    usual = name.fill(stamps)
    key = usual, stamps["role"], stamps["rank"]
    if lock_file.IS_POSSIBLE and stamps["rank"] is not None and not _is_over:
        with suppress(OSError):  # Where no lock file can be made, the rank's file may still be writable.
            if is_own(origin) and not origin["child"]:
                _claim_or_step_aside(key, name.aside(usual, owner.host_name(), os.getpid()))
            elif key not in _held and key not in _aside and (process := _own_process_of(origin)):
                _follow(key, process, name.aside(usual, *process))
    return _aside.get(key, usual)


def keep_only(paths: Container[str] = ()) -> None:
    """Give up the claims to all other files."""
    for key in list(_held):
        if key[0] not in paths and (file := _held.pop(key, None)):
            lock_file.give_up(file)


def _claim_or_step_aside(key: _Key, aside: str) -> None:
    if _aside.get(key) == aside:
        return
    _aside.pop(key, None)  # This process was a child until now.
    if _is_regular_or_new(key[0]) and not _claim(key):
        _aside[key] = aside


def _claim(key: _Key) -> bool:
    """A process above this one shares its file, with one rank at a time, which holds a second lock.

    Such a process is srun's task 0, which then starts the job's real rank 0.
    """
    if held := _held.get(key):
        if held.is_in_place():
            return True
        lock_file.give_up(_held.pop(key))  # The folder was deleted, or the program has closed the descriptor.
    lock = lock_beside(*key)
    while not (file := lock_file.take(lock)):
        node, pid = lock_file.holder_of(lock)
        if node != owner.host_name() or pid not in lineage.ancestors():
            return False
        lock = f"{lock}.{pid}"
    _held[key] = file
    return True


def _follow(key: _Key, process: tuple[str, int], aside: str) -> None:
    """Step aside if the rank's own `process`, a node and a pid, has done so.

    The locks are asked first, since the file aside is missing for a moment while it is rotated.
    """
    lock, is_taken = lock_beside(*key), False
    node, pid = lock_file.holder_of(lock)
    while pid:
        if (node, pid) == process:
            return
        is_taken = is_taken or lock_file.may_be_alive(node, pid)
        lock = f"{lock}.{pid}"
        node, pid = lock_file.holder_of(lock)
    if is_taken or os.path.exists(aside):
        _aside[key] = aside


def _own_process_of(origin: Origin) -> tuple[str, int] | None:
    """The node and pid of the rank's own process, for a child of it or for a record that came by a queue."""
    stamps = origin["stamps"]
    if not is_own(origin):
        return None if origin["child"] else (stamps["node"] or "", stamps["pid"])
    pid, claimed = owner.read(Variables(os.environ))
    return (owner.host_name(), pid) if pid and claimed.rank == stamps["rank"] else None


def _is_regular_or_new(path: str) -> bool:
    """`/dev/stdout` is a link, whatever it leads to."""
    return not os.path.lexists(path) or stat.S_ISREG(os.lstat(path).st_mode)


def _end() -> None:
    global _is_over
    _is_over = True
    keep_only()


def _after_fork() -> None:
    """A lock lasts until its last descriptor is closed, and a DataLoader's worker may outlive its rank."""
    for file in _held.values():
        file.close()
    _held.clear()


lifetime.at_exit[lifetime.Stage.CLAIMS].append(_end)
before_an_abort.append(_end)
lifetime.after_fork_in_child.append(_after_fork)
