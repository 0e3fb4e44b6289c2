"""Threads that the program doesn't notice: `threading` doesn't list them, they take no signal, and no fork warns."""

import _thread
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

from rankfilter.process import lifetime
from rankfilter.process.taps import writers

PATIENCE = 1.0  # Seconds for which the monitor or an exit waits for one of these threads.

running: dict[object, int] = {}  # Their ids, once they have begun.


def spawn(work: Callable[[], object]) -> "_thread.LockType":
    """Run `work` on a new thread, whatever comes of it. The lock is held until it is done."""
    done, token = _thread.allocate_lock(), object()

    def run() -> None:
        running[token] = _thread.get_ident()
        with suppress(Exception):
            work()
        writers.discard(_thread.get_ident())  # What it has logged is no progress of the program's.
        getattr(threading, "_active", {}).pop(_thread.get_ident(), None)  # To make a record has put it on that list.
        running.pop(token, None)
        done.release()

    done.acquire()
    running[token] = 0
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The new thread inherits this.
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # Python is ending, or there are too many threads.
        del running[token]
        done.release()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return done


class _ForkWarning:
    """Stands for a pattern in `warnings.filters`, for the one warning that Python 3.12 gives just after a fork."""

    pattern = r"This process \(pid=\d+\) is multi-threaded"

    def match(self, text: str) -> bool:
        if is_the_one := text.startswith(f"This process (pid={os.getpid()}) is multi-threaded"):
            allow_the_fork_warning()
        return is_the_one


_FILTER = ("ignore", _ForkWarning(), DeprecationWarning, None, 0)


def allow_the_fork_warning() -> None:
    with suppress(ValueError):
        warnings.filters.remove(_FILTER)  # type: ignore[attr-defined]


def _before_fork() -> None:
    """Python warns of a fork if the process has other threads. If those are all ours, it would not have without us."""
    allow_the_fork_warning()
    if running and sys.version_info >= (3, 12) and _thread._count() <= len(running) and _are_the_only_others():
        warnings.filters.insert(0, _FILTER)  # type: ignore[attr-defined]


def _are_the_only_others() -> bool:
    """On Linux, Python also counts the threads of C libraries."""
    try:
        count = os.stat("/proc/self/task").st_nlink - 2  # A folder has two links besides those of its subfolders.
    except OSError:
        return True
    return count <= 1 + len(running)


def _after_fork() -> None:
    running.clear()
    allow_the_fork_warning()


lifetime.before_fork.append(_before_fork)
lifetime.after_fork_in_child.append(_after_fork)
