"""What Linux tells of this process: its memory, its writes, and its cgroup's count of kills for lack of memory."""

import functools
import os
import re

from rankfilter.process.small_files import text_in

ROOT, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"

_NO_LIMIT = 1 << 60  # Version 1 has a huge number where version 2 says `max`.


def in_use() -> int | None:
    """In bytes."""
    pages = text_in("/proc/self/statm").split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None


def bytes_written() -> int:
    """By this process so far, to files and pipes."""
    count = re.search(r"^wchar: (\d+)", text_in("/proc/self/io"), re.MULTILINE)
    return int(count[1]) if count else 0


def kills() -> int:
    """0 also where that can't be known."""
    count = re.search(r"^oom_kill (\d+)", text_in(_file_of_kills()), re.MULTILINE)
    return int(count[1]) if count else 0


@functools.cache
def _file_of_kills() -> str:
    """That of the nearest cgroup with a limit. Slurm gives each task a cgroup, and the limit to the step above them."""
    paths = dict(re.findall(r"(?m)^\d+:(?:[\w,]*(memory)[\w,]*)?:/(.*)$", text_in(MEMBERSHIP, limit=1 << 16)))
    is_first_version = "memory" in paths
    root = os.path.join(ROOT, "memory") if is_first_version else ROOT
    events, limit = ("oom_control", "limit_in_bytes") if is_first_version else ("events", "max")
    parts = paths.get("memory", paths.get("", "")).split("/")
    upwards = [os.path.join(root, *parts[:length]) for length in range(len(parts), -1, -1)]
    folders = [folder for folder in upwards if os.path.exists(os.path.join(folder, f"memory.{events}"))]
    limited = [folder for folder in folders if _is_a_limit(text_in(os.path.join(folder, f"memory.{limit}")))]
    nearest = (limited or folders or [root])[0]
    return os.path.join(nearest, f"memory.{events}")


def _is_a_limit(size: str) -> bool:
    return size.isdigit() and int(size) < _NO_LIMIT
