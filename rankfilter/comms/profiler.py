"""`profile`: the handle by which a program turns the timing of collectives on and off."""

import math
import threading
from collections.abc import Iterable
from typing import Any

from rankfilter.comms import endings, fallback, recorder, tap
from rankfilter.comms.ops import FUNCTIONS
from rankfilter.process.imports import after_import
from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches
from rankfilter.read.comms.bandwidth import OpStats
from rankfilter.schema import DEFAULT_STALL_AFTER

_lock = threading.RLock()
_waiting_for_torch, _in_torch = Patches(), Patches()
_warned = False


def profile(
    ops: Iterable[str] | None = None, verbose: bool = False, stall_after: float | None = DEFAULT_STALL_AFTER
) -> "Profiler":
    """A profiler of this rank's collectives. Use it in a ``with`` block, or call its `start` and `stop`.

    Start it at the same point of the program on every rank, since calls are matched by counting them.

    :param ops: the ops to count, such as ``["all_reduce"]``; by default all. Stalls are seen in all.
    :param verbose: also log each call, at INFO.
    :param stall_after: seconds after which a call that is still open is logged as an ERROR; None for never.
    """
    wanted = None if ops is None else _parse_ops(ops)
    if stall_after is not None and not (type(stall_after) in (int, float) and stall_after > 0):
        raise ValueError(f"stall_after: expected a number of seconds above 0, or None, got {stall_after!r}")
    return Profiler(recorder.Listener(wanted, verbose=bool(verbose), stall_after=stall_after or math.inf))


def _parse_ops(ops: Iterable[str]) -> set[str]:
    """The name of a function, such as all_gather_into_tensor, stands for the op that it counts as."""
    names = [ops] if isinstance(ops, str) else list(ops)
    for name in names:
        if not isinstance(name, str) or name not in FUNCTIONS:
            known = ", ".join(sorted({op.name for op in FUNCTIONS.values()}))
            raise ValueError(f"ops: cannot read {name!r}; use some of {known}")
    return {FUNCTIONS[name].name for name in names}


class Profiler:
    """Made by `profile`. Several may run at once: each has its own summary, and the rank's file has each call once."""

    def __init__(self, listener: recorder.Listener) -> None:
        self._listener = listener

    def start(self) -> "Profiler":
        """Begin, or go on after `stop`. If torch isn't imported yet, it takes effect when it is."""
        with _lock:
            if self._listener not in recorder.listeners:
                recorder.add(self._listener)
                after_import(_waiting_for_torch, "torch", _install)
        return self

    def stop(self) -> None:
        """Write out what was measured. When the last profiler stops, torch is as it was."""
        with _lock:
            if self._listener in recorder.listeners:
                recorder.remove(self._listener)
            if not recorder.listeners:
                _waiting_for_torch.undo()
                _in_torch.undo()
                endings.restore()

    def summary(self) -> list[OpStats]:
        """This rank's calls that have ended, by op, size and group, the most time first. It is no collective."""
        return recorder.summary(self._listener)

    def __enter__(self) -> "Profiler":
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _install(torch: Any) -> None:
    global _warned
    with _lock:
        if _in_torch or not recorder.listeners or not torch.distributed.is_available():
            return
        try:
            tap.install(torch, _in_torch)
        except Exception as error:
            fallback.install(torch, _in_torch)
            if not _warned:
                _warned = warn(
                    f"this torch lacks the profiler's hooks ({error!r}), so it sees only calls of torch.distributed's "
                    "own functions, and not DDP's or DTensor's traffic"
                )
