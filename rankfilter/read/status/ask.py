"""Asks the live processes on this node for their Python stacks. `write/handlers/answers.py` is the other side.

No pid is taken from a log, where it may be another process's by now. A process is asked only if it holds an answer
file that names itself and one of the logs, and if it catches the signals.
"""

import fcntl
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import orjson
import psutil

from rankfilter.identity.owner import host_name
from rankfilter.read.input.files import Note
from rankfilter.read.record import timestamp
from rankfilter.read.why.frames import Frame, frames_in
from rankfilter.schema import (
    ANSWER_FILE,
    ANSWERS_SUFFIX,
    ASK_C,
    ASK_PYTHON,
    ASK_SIGNALS,
    ASK_WAITER,
    END_OF_ANSWER,
    STACKS_SUFFIX,
)

_PYTHONS_TIME = 0.5  # Seconds for which Python's handler may be silent before the process counts as blocked in C.
_BUSY_TIME = 0.05  # The same in CPU time, since a busy machine may keep a process from running at all.
_PATIENCE = 5.0
_LONGEST = 1 << 20  # Bytes of an answer.


@dataclass(eq=False)
class Asked:
    """One process, and its answer."""

    process: psutil.Process
    fd: int  # Of its answer file.
    who: dict[str, Any]
    start: int  # Where the answer begins in that file.
    frames: list[Frame] = field(default_factory=list)  # Of its main thread, outermost first.
    threads: list[list[Frame]] = field(default_factory=list)  # Its other threads that are in the program's own code.
    cpu_time: float = 0.0
    size: int = 0
    was_asked_in_c: bool = False

    @property
    def stack(self) -> str:
        return "\n".join(map(str, self.frames))


def ask(logs: list[str], note: Note) -> list[Asked]:
    """The processes that write to those files and that answered. Their answers are saved beside the files."""
    with ExitStack() as stack:
        everyone = list(_ready_processes(logs, stack))
        waiting = [asked for asked in everyone if _send(asked, ASK_PYTHON)]
        began = time.monotonic()
        while waiting and (waited := time.monotonic() - began) < _PATIENCE:
            time.sleep(0.02)
            waiting = [asked for asked in waiting if _is_awaited(asked, waited)]
        for asked in everyone:
            os.ftruncate(asked.fd, asked.start)
            if not asked.frames:
                note(f"process {asked.process.pid} did not answer; it may be stopped, stuck, or in signal.pause()")
        answered = [asked for asked in everyone if asked.frames]
        _save(answered, note)
    return answered


def _ready_processes(logs: list[str], stack: ExitStack) -> Iterator[Asked]:
    files = set()
    for name in logs:
        with suppress(OSError):
            files.add(_identity(name))
    for pid in psutil.pids():  # In order, so that two commands at once take their locks in the same order.
        with suppress(OSError, ValueError, KeyError, psutil.Error):
            process = psutil.Process(pid)
            if not (path := _answer_file(pid)):
                continue
            stack.callback(os.close, fd := os.open(path, os.O_RDWR))
            line = os.pread(fd, 1 << 16, 0).partition(b"\n")[0]
            who = orjson.loads(line)
            if (who["pid"], who["host"]) == (pid, host_name()) and _identity(who["file"]) in files:
                fcntl.flock(fd, fcntl.LOCK_EX)
                os.ftruncate(fd, len(line) + 1)  # An earlier question may have been answered late.
                yield Asked(process, fd, who, len(line) + 1)


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _answer_file(pid: int) -> str | None:
    if _signals_in(pid, "SigCgt") == set(ASK_SIGNALS):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.readlink(entry.path).startswith(f"/memfd:{ANSWER_FILE} "):
                    return entry.path
    return None


def _signals_in(pid: int, row: str) -> set[int]:
    """Those of ours that stand in one of the kernel's lists for the process."""
    with open(f"/proc/{pid}/status", "rb") as file:
        match = re.search(rb"^%b:\s*(\w+)" % row.encode(), file.read(), re.MULTILINE)
    bits = int(match[1], 16) if match else 0
    return {own for own in ASK_SIGNALS if bits >> (signal.SIGRTMIN + own - 1) & 1}


def _send(asked: Asked, which: int) -> bool:
    pid = asked.process.pid
    with suppress(OSError, psutil.Error):
        if asked.process.status() != psutil.STATUS_STOPPED and not _awaits_a_signal(pid) and _answer_file(pid):
            asked.cpu_time = _main_threads_time(asked.process)
            asked.process.send_signal(signal.SIGRTMIN + which)  # psutil checks that the pid is still that process's.
            return True
    return False


def _awaits_a_signal(pid: int) -> bool:
    """As in `signal.pause()`, which any signal would end."""
    with suppress(OSError), open(f"/proc/{pid}/wchan", "rb") as file:
        return file.read().endswith((b"pause", b"sigsuspend"))
    return False


def _main_threads_time(process: psutil.Process) -> float:
    return sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id == process.pid)


def _is_awaited(asked: Asked, waited: float) -> bool:
    """Take the answer if it is whole, or ask again in C if it is time for that."""
    data = os.pread(asked.fd, _LONGEST, asked.start)
    has_settled, asked.size = len(data) == asked.size, len(data)
    if END_OF_ANSWER in data:
        _take_answer(asked, data.partition(END_OF_ANSWER)[0].decode(errors="replace"))
        return False
    if data and asked.was_asked_in_c and has_settled and not asked.frames:
        _take_answer(asked, data.decode(errors="replace"))
        # It waits for another thread, which is the one to see. Python's own wait is safe to interrupt.
        return asked.frames[-1].file.endswith("/threading.py") and _send(asked, ASK_WAITER)
    try:
        if not (data or asked.was_asked_in_c) and waited > _PYTHONS_TIME and _is_in_c(asked):
            asked.was_asked_in_c = True
            return _send(asked, ASK_C)
        return bool(asked.process.status() != psutil.STATUS_ZOMBIE)
    except (OSError, psutil.Error):
        return False


def _is_in_c(asked: Asked) -> bool:
    """It has had the first signal and not run the handler, though it sleeps or has had the processor for a while."""
    if _signals_in(asked.process.pid, "ShdPnd"):
        return False
    is_asleep = asked.process.status() == psutil.STATUS_SLEEPING
    return is_asleep or _main_threads_time(asked.process) - asked.cpu_time > _BUSY_TIME


def _take_answer(asked: Asked, text: str) -> None:
    stacks = re.split(r"^(?=Stack \(|(?:Current t|T)hread 0x)", text, flags=re.MULTILINE)
    main, *others = [stack for stack in stacks if stack and not stack.startswith("Current")]
    asked.frames = [frame for frame in frames_in(main)[::-1] if not frame.file.endswith("handlers/answers.py")]
    asked.frames = asked.frames or [Frame("<no Python code is running>", 0, "?")]
    threads = (frames_in(other)[::-1] for other in others if other.startswith("Thread"))
    asked.threads = [frames for frames in threads if any(frame.is_users for frame in frames)]


def _save(answered: list[Asked], note: Note) -> None:
    by_file: dict[str, list[dict[str, Any]]] = {}
    for asked in answered:
        entry = {"pid": asked.process.pid, "is_child": asked.who["is_child"], "stack": asked.stack}
        by_file.setdefault(asked.who["stacks_file"].removesuffix(STACKS_SUFFIX) + ANSWERS_SUFFIX, []).append(entry)
    for path, processes in by_file.items():
        draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{os.getpid()}")
        try:
            with open(draft, "wb") as file:
                file.write(orjson.dumps({"timestamp": timestamp(time.time()), "processes": processes}))
            os.replace(draft, path)  # A reader on another node sees the old answer or the new one, whole.
        except OSError as error:
            note(f"cannot save the stacks beside the logs: {error.strerror}")
