"""Starts and stops the process's one monitor, also across forks."""

import os
import sys
import threading
from collections.abc import Iterable
from dataclasses import replace

from rankfilter.process import lifetime, taps
from rankfilter.process.patches import Patches
from rankfilter.write.monitor import groups
from rankfilter.write.monitor.watch import Monitor, Watched

_patches = Patches()
_lock = threading.RLock()
_monitor: Monitor | None = None
_owner: object = None
_inherited: Watched | None = None  # From the parent of a forked process.
_is_over = _is_known_to_multiprocessing = False


def start(watched: Watched, owner: object) -> None:
    """Start a monitor in place of any earlier one. So it belongs to the rank file that was last opened."""
    global _monitor, _owner
    with _lock:
        if _is_over or os.name != "posix" or (_monitor and _monitor.watched == watched):
            return
        stop()
        _monitor, _owner = Monitor(watched), owner
        _patches.add("a thread, the monitor", lambda: None)
        if not watched.is_child:
            taps.use(_patches, go_below_others=False)  # A print may stay in the stream's buffer for minutes.
        elif util := sys.modules.get("multiprocessing.util"):  # A child of multiprocessing may skip atexit.
            util.Finalize(None, stop, exitpriority=-1000)


def stop(owner: object = None, keep_the_beat: bool = False) -> None:
    """With an `owner`, only if the monitor is that one's."""
    global _monitor
    with _lock:
        if _monitor and owner in (None, _owner):
            monitor, _monitor = _monitor, None
            monitor.stop(keep_the_beat)
            _patches.undo()


def end(has_failed: bool = False, exit_lines: Iterable[tuple[str, int]] = ()) -> None:
    """The process is ending. After a failure, or an exit in the middle of a stall, its last beat stays for `why`."""
    global _is_over
    _is_over = True
    stop(keep_the_beat=has_failed or bool(_monitor and _monitor.is_stalled_in(set(exit_lines))))


def _before_fork() -> None:
    """Only multiprocessing's children get a monitor unasked. After other forks, a thread may break what follows."""
    global _is_known_to_multiprocessing
    if _monitor and not _is_known_to_multiprocessing and (util := sys.modules.get("multiprocessing.util")):
        _is_known_to_multiprocessing = True
        util.register_after_fork(_start_in_a_worker, _start_in_a_worker)


def _start_in_a_worker(_: object) -> None:
    if _inherited and not _monitor:
        start(replace(_inherited, is_child=True), _owner)


def _after_fork() -> None:
    global _inherited, _lock, _monitor
    _inherited = _monitor.watched if _monitor else None
    _monitor, _lock = None, threading.RLock()
    groups.calls_under_way.clear()
    _patches.undo()


lifetime.at_exit[lifetime.Stage.LOSSES].append(end)
lifetime.before_fork.append(_before_fork)
lifetime.after_fork_in_child.append(_after_fork)
