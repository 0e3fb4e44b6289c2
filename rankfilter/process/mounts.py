"""What Linux says of the file system that holds a folder."""

import os
import re
from typing import NamedTuple

from rankfilter.process.small_files import text_in

_TABLE = "/proc/self/mountinfo"
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}  # The last is Lustre's.


class Mount(NamedTuple):
    kind: str = ""
    keeps_locks_local: bool = False  # A lock succeeds, but no other machine sees it.


def mount_of(folder: str) -> Mount:
    """Of the mounts above the folder, the deepest counts, and of equal ones the last."""
    path, deepest, found = os.path.join(os.path.realpath(folder), ""), "", Mount()
    for line in text_in(_TABLE, 1 << 20).split("\n"):
        place, _, details = line.partition(" - ")
        if details:
            point = _unescaped(place.split(" ")[4]).rstrip("/") + "/"
            if path.startswith(point) and len(point) >= len(deepest):
                kind, *_, options = details.split(" ")
                deepest, found = point, Mount(kind, not _LOCAL_LOCKS.isdisjoint(options.split(",")))
    return found


def _unescaped(name: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), name) if "\\" in name else name
