"""Listens to what someone else's code writes to a stream, such as a handler with an `emit` of its own."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from rankfilter.process import lifetime
from rankfilter.process.patches import Patches

_ENDINGS = ((os, "_exit"), (os, "abort"), (os, "kill"), (os, "killpg"), (signal, "raise_signal"))


class Listener(NamedTuple):
    hear: Callable[[Any, str], bool]  # Takes a stream and what is being written, and says whether that may go out.
    before_the_end: Callable[[], object]  # Runs if the code is about to end the process without unwinding.
    logged: Callable[[Any], object] = lambda record: None  # Takes each record that the code logs, masked.


listeners: dict[int, Listener | None] = {}  # By thread. What other threads write passes untouched.
_patched: list[Any] = []
_patches = Patches()
_lock = threading.RLock()


@contextmanager
def listen(listener: Listener | None, streams: Iterable[Any] = ()) -> Iterator[None]:
    """Inside the block, `listener` hears what this thread writes to `streams`. With None, nobody does.

    The streams stay the same objects, since handlers keep them, and freeing one can crash another thread's `print`.
    """
    thread = threading.get_ident()
    with _lock:
        is_outermost, outer = thread not in listeners, listeners.get(thread)
        listeners[thread] = listener
        if listener and not _patches:
            _patches.set(os, "write", _audible_descriptors(os.write))
            for module, name in _ENDINGS:
                with suppress(AttributeError):
                    _patches.set(module, name, _warning_of_the_end(getattr(module, name)))
        for stream in streams:
            _make_audible(stream)
    try:
        yield
    finally:
        with _lock:
            listeners[thread] = outer
            if is_outermost:
                del listeners[thread]
            if not listeners:
                _patched.clear()  # First, since a signal handler may listen in the middle of this.
                _patches.undo()


def hear_what_it_opens(handler: Any, is_audible: Callable[[Any], bool]) -> None:
    """Inside `listen`: a FileHandler may open its file only now, or a new one."""
    open_it = handler._open

    def open_audibly() -> Any:
        if is_audible(stream := open_it()):
            _make_audible(stream)
        return stream

    _patch_once(handler, "_open", open_audibly)


def _make_audible(stream: Any) -> None:
    """Code may also write bytes to the stream's buffer. What a flush brings there has been heard already."""
    with suppress(AttributeError, TypeError, ValueError):  # It takes no attributes.
        if _patch_once(stream, "write", _audible_write(stream, stream.write)) and type(stream) is io.TextIOWrapper:
            _patches.set(stream, "flush", partial(_unheard, stream.flush))
            _patch_once(stream.buffer, "write", _audible_write(stream, stream.buffer.write))


def _patch_once(target: Any, name: str, value: object) -> bool:
    """False if the target is patched already."""
    with _lock:
        if any(target is other for other in _patched):
            return False
        _patches.set(target, name, value)
        _patched.append(target)
    return True


def _unheard(call: Callable[[], object]) -> object:
    with listen(None):
        return call()


def tell(record: object) -> None:
    """Let whoever listens to this thread know that the record was logged."""
    if listener := listeners.get(threading.get_ident()):
        listener.logged(record)


def _audible_write(stream: Any, write: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def audible_write(data: Any) -> Any:
        if (listener := listeners.get(threading.get_ident())) is None:
            return write(data)
        with listen(None):  # One stream may wrap another, and the listener may write too.
            text = data.decode(errors="replace") if isinstance(data, bytes) else data
            is_held_back = isinstance(text, str) and not listener.hear(stream, text)
            return len(data) if is_held_back else write(data)

    return audible_write


def _audible_descriptors(write: Callable[[int, Any], int]) -> Callable[[int, Any], int]:
    def audible_write(fd: int, data: Any) -> Any:
        stream = {1: sys.__stdout__, 2: sys.__stderr__}.get(fd)
        return _audible_write(stream, partial(write, fd))(data) if stream else write(fd, data)

    return audible_write


def _warning_of_the_end(end: Callable[..., Any]) -> Callable[..., Any]:
    def end_after_a_warning(*arguments: Any, **options: Any) -> Any:
        listener = listeners.get(threading.get_ident())
        if listener and arguments[1:] != (0,):  # Signal 0 only asks whether a process is alive.
            with listen(None):
                listener.before_the_end()
        return end(*arguments, **options)

    return end_after_a_warning


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


lifetime.after_fork_in_child.append(_after_fork)
