"""Puts a line on a text stream: straight on its descriptor where that is the same thing, else through it."""

import atexit
import io
import os
import sys
import threading
from collections import deque
from contextlib import nullcontext, suppress
from typing import Any

from rankfilter.write.pipe import CHUNK, Pipe

_pipes: dict[int, Pipe] = {}
_lock = threading.RLock()  # lockf keeps processes apart, but not threads.
_writing: tuple[Any, str] | None = None  # Set while the thread that holds the lock is in a write.
_postponed: deque[tuple[Any, str]] = deque()
_forked = False
_wrappers_in_use = False
_held_for_fork = threading.local()


def write_line(stream: Any, line: str) -> None:
    """Write `line`, which ends in a newline, whole. Raises if the stream is closed, full or not read."""
    global _writing
    with _lock:
        if _writing is not None:
            _write_nested(stream, line, *_writing)
            return
        try:
            _writing = stream, line
            _write(stream, line)
        finally:
            _writing = None
            while _postponed:
                with suppress(Exception):
                    write_line(*_postponed.popleft())


def _write_nested(stream: Any, line: str, outer_stream: Any, outer_line: str) -> None:
    """A signal handler logged during a write, or the stream is a wrapper that logs what it is given."""
    if not _is_bare(stream):
        stream = sys.__stderr__  # Going through the wrapper again might never end.
    if _is_bare(outer_stream) and len(outer_line) >= CHUNK:
        _postponed.append((stream, line))  # Half of the outer line may be out.
    elif _is_bare(stream):
        _write(stream, line)


def _is_bare(stream: Any) -> bool:
    """Whether no wrapper (Jupyter's, pytest's, a tracker's) would miss a write to the descriptor."""
    if os.name != "posix" or type(stream) is not io.TextIOWrapper or "write" in vars(stream):
        return False
    raw = stream.buffer.raw if type(stream.buffer) is io.BufferedWriter else stream.buffer
    return type(raw) is io.FileIO and "write" not in vars(stream.buffer)


def _write(stream: Any, line: str) -> None:
    global _wrappers_in_use
    if _is_bare(stream) and stream.encoding.lower()[:6] not in ("utf-16", "utf-32"):
        # Past the stream's buffer, whose lock a fork can leave held, and which drops the rest of a line
        # when a signal interrupts it.
        pipe = _pipe(stream.fileno())
        with pipe.turn() as shared:
            if not _forked:
                with suppress(RuntimeError):  # A signal handler logs while the program prints.
                    stream.flush()  # What the program printed earlier comes first.
            pipe.write(line.encode(stream.encoding, "backslashreplace"), shared)
        return
    _wrappers_in_use = True
    try:
        fd = stream.fileno()
        os.fstat(fd)
    except Exception:
        fd = None
    try:
        with nullcontext() if fd is None else _pipe(fd).turn():
            try:
                stream.write(line)
            except UnicodeEncodeError:
                stream.write(line.encode("ascii", "backslashreplace").decode())
            if hasattr(stream, "flush"):
                stream.flush()
    except OSError:
        atexit.unregister(_keep_exit_status)
        atexit.register(_keep_exit_status)
        raise


def _pipe(fd: int) -> Pipe:
    return _pipes.get(fd) or _pipes.setdefault(fd, Pipe(fd))


def _keep_exit_status() -> None:
    """A line of ours that is stuck in a standard stream's buffer would make Python exit with 120."""
    for stream in (sys.__stdout__, sys.__stderr__):
        try:
            if stream:
                stream.flush()
        except (OSError, ValueError):
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # type: ignore[union-attr]


def _before_fork() -> None:
    """A thread that is inside a wrapper holds the buffer's lock, which the child would inherit held."""
    _held_for_fork.held = _wrappers_in_use and _lock.acquire(timeout=1)


def _after_fork_in_parent() -> None:
    if getattr(_held_for_fork, "held", False):
        _lock.release()


def _after_fork_in_child() -> None:
    global _forked, _lock, _writing
    _forked, _lock, _writing = True, threading.RLock(), None
    _pipes.clear()
    _postponed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
