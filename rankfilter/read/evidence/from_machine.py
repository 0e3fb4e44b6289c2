"""The collectors that look beyond the logs: at a rank's files of stacks, and at whether its process is alive."""

import os
import re
import socket

from rankfilter.frames import collective_in, frames_in
from rankfilter.read.evidence.kinds import Liveness, Proof, Stack
from rankfilter.read.input.kinds import unrotated_name
from rankfilter.read.record import Record, seconds
from rankfilter.schema import STACKS_SUFFIX

_LONGEST = 1 << 18  # Bytes of one launch's stacks.
_CRASH = re.compile(r"Fatal Python error: (.*)")
_START_SLACK = 2.0  # Seconds. The kernel knows a process's start only roughly.


def stack_of(start: Record, next_start: Record | None) -> Stack | None:
    """This launch's part of the file of stacks; None if there is no such file. Each start note has its length then."""
    path, offset = stacks_file(start), _offset(start)
    length = min(_offset(next_start) - offset, _LONGEST) if next_start else _LONGEST
    try:
        with open(path, "rb") as file:
            first_line = file.read(min(offset, os.path.getsize(path))).count(b"\n") + 1
            text = file.read(max(0, length)).decode(errors="replace")
    except OSError:
        had_one = next_start and start.field("stacks_at") is not None
        return Stack() if had_one else None  # A later launch that ends well removes a file that is empty.
    if not text.strip():
        return Stack()
    crash = _CRASH.search(text)
    threads = [thread for thread in text.split("\n\n") if "hread 0x" in thread] or [text]
    current = [thread for thread in threads if "Current thread 0x" in thread]
    waiting = [thread for thread in threads if collective_in(frames_in(thread)[::-1])]
    shown = (current or waiting or threads)[-1].lstrip("\n")  # The main thread is the last.
    heading = f"{crash[0]}\n" if crash and crash[0] not in shown else ""
    telling = crash[0] if crash else next((line for line in shown.splitlines() if 'File "' in line), shown[:100])
    proof = Proof(path, first_line + text.count("\n", 0, text.find(telling)), telling.strip())
    return Stack(heading + shown, proof, crash[1] if crash else None, is_foreign=bool(crash) and not current)


def _offset(start: Record) -> int:
    value = start.field("stacks_at")
    return value if type(value) is int and value >= 0 else 0


def stacks_file(start: Record) -> str:
    """The start note names the file, unless that only has another suffix than the rank's own."""
    if isinstance(name := start.field("stacks_file"), str):
        return os.path.join(os.path.dirname(start.file), os.path.basename(name).replace("\0", ""))
    return os.path.splitext(unrotated_name(start.file))[0] + STACKS_SUFFIX


def liveness_of(start: Record, last_time: str) -> Liveness | None:
    """`last_time` is that of the process's last record. None if it can't be known from here."""
    if start.origin.node != socket.gethostname() or not start.origin.pid:
        return None
    import psutil

    try:
        process = psutil.Process(start.origin.pid)
        if process.status() == psutil.STATUS_ZOMBIE or process.create_time() > seconds(last_time) + _START_SLACK:
            return Liveness(is_alive=False)  # A process that began after that record only has the same pid.
        names = {os.path.basename(file.path) for file in process.open_files()}
    except psutil.NoSuchProcess:
        return Liveness(is_alive=False)
    except psutil.AccessDenied:
        return Liveness(is_alive=True)
    # A container may share the host's name, but not its pids.
    own = map(os.path.basename, (start.file, unrotated_name(start.file), stacks_file(start)))
    return None if names.isdisjoint(own) else Liveness(is_alive=True)
