"""Sees when a call on the CPU ends. torch returns at the launch, with a Work that may or may not have a future."""

import functools
import sys
import threading
import time
import weakref
from contextlib import suppress
from time import perf_counter
from typing import Any

from rankfilter.comms import calls
from rankfilter.comms.calls import Call
from rankfilter.process.patches import Patches

_awaited: dict[Call, Any] = {}  # Those whose future will call us.
_unwaited: "weakref.WeakKeyDictionary[Any, Call]" = weakref.WeakKeyDictionary()
_latest = threading.local()
_patches = Patches()


def by_future(call: Call, work: Any, *, caller_waits: bool) -> bool:
    """Time the call by its future. False if it has none, as gloo's send, recv and reduce_scatter don't."""
    if call.op in call.group.without_future:
        return False
    try:
        future = work.get_future()
    except RuntimeError:
        call.group.without_future.add(call.op)
        return False
    if caller_waits:  # Waiting here spares a change of thread. The caller's own wait will raise any error.
        with suppress(Exception):
            work.wait()
        _done(call, future)
    else:
        by_callback(call, future)
    return True


def by_callback(call: Call, future: Any) -> None:
    _awaited[call] = future
    future.add_done_callback(functools.partial(_done, call))


def _done(call: Call, future: Any) -> None:
    latency = perf_counter() - call.start
    try:
        future.value()
    except Exception:
        calls.drop(call)
    else:
        calls.end(call, latency)
    _awaited.pop(call, None)


def settle() -> None:
    """A future wakes those who wait for it before it runs its callbacks. Let those run."""
    deadline = perf_counter() + 1
    while any(future.done() for future in _awaited.copy().values()) and perf_counter() < deadline:
        time.sleep(0.0005)


def wait_for_callbacks(limit: float) -> None:
    """A thread of gloo's that enters Python while that shuts down aborts the process.

    It does so for a callback, and to free a tensor that has passed through Python. gloo would wait for these calls too.
    """
    deadline = perf_counter() + limit
    while _awaited and perf_counter() < deadline:
        time.sleep(0.002)
    if calls.counters:  # There have been calls, whose tensors gloo may still be freeing.
        time.sleep(0.02)


def timed_wait(call: Call, wait: Any, *args: Any, **kwargs: Any) -> Any:
    """`wait(...)`, which ends the call. Only while somebody waits can such a call be stalled."""
    calls.under_way[call] = began = perf_counter()
    call.thread = threading.get_ident()
    try:
        result = wait(*args, **kwargs)
    except BaseException:
        calls.drop(call)
        raise
    now = perf_counter()
    call.waited = now - began
    calls.end(call, now - call.start)
    return result


def by_wait(call: Call, work: Any) -> None:
    """Time the call when Python waits for `work`. If that never happens, it is only counted."""
    kind = sys.modules["torch.distributed"].Work
    if not _patches:
        _patches.set(kind, "wait", _hook_wait(kind.wait))
    calls.drop(call)
    _unwaited[work] = call
    weakref.finalize(work, _never_waited, call).atexit = False
    _latest.work = work  # While this object lives, torch gives the caller the same one.


def _never_waited(call: Call) -> None:
    if call.waited is None:
        calls.end(call, None)


def _hook_wait(inner: Any) -> Any:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := _unwaited.pop(self, None)) is None:
            return inner(self, *args, **kwargs)
        call.waited, _latest.work = 0.0, None
        return timed_wait(call, inner, self, *args, **kwargs)

    wait._torchdynamo_disable = True  # type: ignore[attr-defined]
    return wait


def restore() -> None:
    _patches.undo()
    _latest.work = None


def forget() -> None:
    """In a forked child, the parent's calls will never end."""
    _awaited.clear()
