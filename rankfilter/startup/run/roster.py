"""Tells a launcher which files its own ranks write, so that it needn't search a folder that all nodes share.

Each process that may start ranks names a temporary file, its roster, in a variable. A process below it adds a line
there when it begins a rank file. So the roster of a process that starts nothing is never made.
"""

import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

from rankfilter.identity import owner, programs
from rankfilter.identity.current import whoami
from rankfilter.process import lineage
from rankfilter.process.patches import Patches
from rankfilter.schema import DUMP_PREFIX
from rankfilter.write.handlers import lifecycle

_ROSTERS = "RANKFILTER_ROSTERS"
_MOST_ENTRIES = 1024  # A sweep may have started many launches, and only the last counts.


class _Holder(NamedTuple):
    """A process that has a roster."""

    path: str
    node: str
    pid: int
    is_launcher: bool


class Roster:
    """This process's own, and its part in those of the processes above it."""

    def __init__(self, patches: Patches) -> None:
        self._holders = _holders_above()
        self._own_entries: list[dict[str, Any]] = []
        self._path: str | None = None
        self.is_outermost = not self._holders
        self.is_under_a_launcher = any(holder.is_launcher for holder in self._holders)
        if not (self.is_under_a_launcher or programs.is_multiprocessing_child()):
            self._path = os.path.join(_temporary_folder(), f"rankfilter-roster-{os.urandom(8).hex()}")
            self._holders.append(_Holder(self._path, owner.host_name(), os.getpid(), programs.is_launcher()))
            patches.set_variable(_ROSTERS, json.dumps(self._holders))
        lifecycle.at_a_start.append(self._add)
        patches.add("the roster of rank files", lambda: lifecycle.at_a_start.remove(self._add))

    def _add(self, path: str, dump_path: str | None, is_rotated: bool) -> None:
        rank = whoami().rank
        dump_path = dump_path or os.path.join(os.path.dirname(path), f"{DUMP_PREFIX}{rank}")
        entry = {"path": path, "dump": dump_path, "is_rotated": is_rotated, "pid": os.getpid(), "rank": rank}
        self._own_entries.append(entry)
        for holder in self._holders:
            if holder.pid != os.getpid():
                with suppress(OSError), open(holder.path, "ab", buffering=0, opener=_open_privately) as file:
                    file.write(f"{json.dumps(entry)}\n".encode())

    def close(self) -> list[dict[str, Any]]:
        """Remove the file. Returns this process's entries, and then those of the processes below it."""
        entries = []
        if self._path:
            with suppress(OSError, ValueError), open(self._path, "rb") as file:
                os.unlink(self._path)
                entries = [json.loads(line) for line in file.readlines()[-_MOST_ENTRIES:]]
        return self._own_entries + entries


def _holders_above() -> list[_Holder]:
    """srun and sbatch hand the variable on to processes that are not below those which it names."""
    holders = [_Holder(*values) for values in json.loads(os.environ.get(_ROSTERS) or "[]")]
    while holders and not (holders[-1].node == owner.host_name() and holders[-1].pid in lineage.ancestors()):
        holders.pop()
    return holders


def _temporary_folder() -> str:
    """The import of `tempfile` would add to every process's start-up. A pod may have nothing but /dev/shm."""
    folders = filter(None, [os.environ.get("TMPDIR"), "/tmp", "/dev/shm"])
    return os.path.abspath(next((folder for folder in folders if os.access(folder, os.W_OK)), "/tmp"))


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
