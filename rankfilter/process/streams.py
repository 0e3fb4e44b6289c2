"""Puts a line on a text stream: straight on its descriptor where that is the same thing, else through it."""

import io
import os
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from rankfilter.process import lifetime, marks
from rankfilter.process.pipe import CHUNK, Pipe

_CHUNK_IN_CHARACTERS = CHUNK // 4  # A character takes up to four bytes.

_pipes: dict[int, Pipe] = {}
_lock = threading.RLock()  # lockf keeps processes apart, but not threads.
writing: tuple[Any, str, int] | None = None  # The stream, the line and the thread, during a write.
_postponed: deque[tuple[Any, str]] = deque()
_logs_its_input: object = None  # A stream that logs what is written to it. We write to `sys.__stderr__` instead.
harmless_writes: "WeakSet[Any]" = WeakSet()  # Replacements of `write` that a line of ours may go past.
_forked = False
_wrappers_in_use = False
_held_for_fork = threading.local()


def is_standard_stream(stream: Any) -> bool:
    """Whether `stream` is standard output or standard error, or wraps one of them."""
    try:
        if type(stream).__name__ == "AnsiToWin32":  # colorama's, which werkzeug uses where that is installed.
            stream = stream.wrapped
        return stream is not None and (stream is sys.stderr or stream is sys.stdout or stream.fileno() in (1, 2))
    except Exception:
        return False


def write_line(stream: Any, line: str, patience: float | None = None) -> None:
    """Write `line`, which ends in a newline, whole. Raises if the stream is closed, full or not read.

    With `patience`, it waits that many seconds for the reader, even for one that has let earlier lines time out.
    """
    global writing
    with _lock:
        if writing is not None:  # A signal handler logs during a write, or the stream itself does.
            stream = stream if _is_bare(stream) else sys.__stderr__  # Through a wrapper it might never end.
            if len(writing[1]) >= _CHUNK_IN_CHARACTERS:
                _postponed.append((stream, line))  # Half of the outer line may be out.
            else:
                _write(stream, line)
            return
        try:
            writing = stream, line, threading.get_ident()
            if stream is not _logs_its_input:
                _write(stream, line, patience)
            if stream is _logs_its_input:  # That write may just have shown it.
                _write(sys.__stderr__, line, patience)
        finally:
            writing = None
            while _postponed:
                with suppress(Exception):
                    write_line(*_postponed.popleft())


def is_our_own_output(message: str) -> bool:
    """Whether this is the line being written, come back from a ``sys.stderr`` that logs what it is given."""
    global _logs_its_input
    if (now := writing) is None:
        return False
    stream, line, thread = now
    if thread != threading.get_ident() or _is_bare(stream):
        return False
    if message.strip() not in (part.strip() for part in (line, "", *line.splitlines())):
        return False
    _logs_its_input = stream
    return True


def is_writing_on(thread: int) -> bool:
    """Whether that thread is in the middle of a line of ours."""
    return (now := writing) is not None and now[2] == thread


def logs_its_input(stream: Any) -> bool:
    return stream is not None and stream is _logs_its_input


def has_another_write(stream: Any) -> bool:
    """Whether someone has replaced the stream's `write` by one that needs to see each line."""
    return (write := vars(stream).get("write")) is not None and write not in harmless_writes


def _is_bare(stream: Any) -> bool:
    """Whether no wrapper (Jupyter's, pytest's, a tracker's) would miss a write to the descriptor."""
    if os.name != "posix" or type(stream) is not io.TextIOWrapper or has_another_write(stream):
        return False
    raw = stream.buffer.raw if type(stream.buffer) is io.BufferedWriter else stream.buffer
    return type(raw) is io.FileIO and "write" not in vars(stream.buffer)


def _write(stream: Any, line: str, patience: float | None = None) -> None:
    global _wrappers_in_use
    if type(stream).__name__ == "FileProxy" and hasattr(stream, "rich_proxied_file"):
        # While a bar runs, rich takes both streams to its own console, and wraps their lines.
        console, stream = vars(stream).get("_FileProxy__console"), stream.rich_proxied_file
        if console and _is_one_terminal(console.file, stream):  # Only rich can write above its bar.
            with marks.logging_to_the_console():
                console.out(line, end="", highlight=False)
            return
    if _is_bare(stream) and stream.encoding.lower()[:6] not in ("utf-16", "utf-32"):
        # Past the stream's buffer, whose lock a fork can leave held, and which drops the rest of a line
        # when a signal interrupts it.
        pipe = _pipe(stream.fileno())
        with pipe.turn(patience) as shared:
            if not _forked:
                with suppress(RuntimeError):  # A signal handler logs while the program prints.
                    stream.flush()  # What the program printed earlier comes first.
            pipe.write(marks.as_logged(line.encode(stream.encoding, "backslashreplace"), stream.fileno()), shared)
        return
    if not _wrappers_in_use and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_parent=_after_fork_in_parent)
    _wrappers_in_use = True
    try:
        with marks.logging_to_the_console():
            _write_through(stream, line, patience)
    except OSError:
        if _keep_exit_status not in (last_actions := lifetime.at_exit[lifetime.Stage.LOSSES]):
            last_actions.append(_keep_exit_status)
        raise


def _is_one_terminal(one: Any, other: Any) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return bool(one.isatty()) and os.path.samestat(os.fstat(one.fileno()), os.fstat(other.fileno()))
    return False


def _write_through(stream: Any, line: str, patience: float | None) -> None:
    def put(text: str) -> int:
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        if hasattr(stream, "flush"):
            with suppress(BlockingIOError):  # The text is in the stream's buffer, and mustn't be sent twice.
                stream.flush()
        return len(text)

    try:
        pipe = _pipe(stream.fileno())
        os.fstat(stream.fileno())
    except Exception:
        put(line)
        return
    with pipe.turn(patience) as shared:
        step = CHUNK if line.isascii() else _CHUNK_IN_CHARACTERS
        pipe.send("\n" + line, step if shared else len(line) + 1, put)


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
    global _forked, _lock, writing
    _forked, _lock, writing = True, threading.RLock(), None
    _pipes.clear()
    _postponed.clear()


lifetime.before_fork.append(_before_fork)
lifetime.after_fork_in_child.append(_after_fork_in_child)
