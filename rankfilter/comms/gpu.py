"""Times calls on CUDA. Nothing here synchronises, makes a stream wait, or uses a stream of its own.

A callback on the call's future would do the last two: torch runs it on a pooled stream that waits for the call, and
NCCL and the program draw their streams from the same pool.
"""

import collections
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rankfilter.comms import calls
from rankfilter.comms.calls import Call

_MOST_HELD_BYTES = 64 << 20  # An async call's handle keeps its output alive.
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class _Pending(NamedTuple):
    call: Call
    device: Any
    has_ended: Callable[[], bool]
    milliseconds: Callable[[], float]
    held_bytes: int = 0


_pending: collections.deque[_Pending] = collections.deque()
_of_the_parent: list[_Pending] = []
_reading = threading.Lock()
_timed_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Such a call doesn't run now, and reading an event would spoil it."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def started(call: Call, process_group: Any, device: Any) -> None:
    """A blocking call runs on the current stream. An async one runs on NCCL's, where only torch can put events."""
    read_events()
    if not call.is_async:
        call.first_event = _event(device)
    elif process_group not in _timed_groups:
        _timed_groups.add(process_group)
        with suppress(AttributeError, RuntimeError):
            process_group._enable_collectives_timing()


def launched(call: Call, work: Any, device: Any, output_stays: bool) -> None:
    """`output_stays` if the caller keeps the tensors in any case, as DDP does its buckets."""
    first, call.first_event = call.first_event, None
    if work is None and first is not None:
        last = _event(device)
        _pending.append(_Pending(call, device, last.query, lambda: first.elapsed_time(last)))
        return
    held = 0 if output_stays else call.bytes
    if work is None or (held and held + sum(own.held_bytes for own in _pending.copy()) > _MOST_HELD_BYTES):
        calls.end(call, None)  # Without a handle, it is part of a batch that starts later.
    else:
        _pending.append(_Pending(call, device, work.is_completed, lambda: work._get_duration(), held))


def read_events(all_of_them: bool = False, before_each: Callable[[Any], object] = bool) -> None:
    """End the calls that the GPU has finished: up to the first that it hasn't, or all."""
    if not _pending or not _reading.acquire(blocking=False):
        return
    try:
        for _ in range(len(_pending)):
            before_each(_pending[0].device)
            if _pending[0].has_ended():
                done = _pending.popleft()
                calls.end(done.call, _seconds(done))
            elif all_of_them:
                _pending.rotate(-1)
            else:
                break
    finally:
        _reading.release()


def read_events_from_a_side_thread() -> set[Call]:
    """With the guards that torch's watchdog has. Returns the calls of which that can't tell whether they have ended.

    In the default mode, a query would spoil a graph that another thread is capturing. And on a thread without a device,
    it would make a context on GPU 0.
    """
    if not _pending:
        return set()
    with suppress(AttributeError, OSError):
        if (
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_THREAD_LOCAL)))
            == 0
        ):
            read_events(all_of_them=True, before_each=sys.modules["torch"].cuda.set_device)
            return set()
    return {own.call for own in _pending.copy()}


def _seconds(done: _Pending) -> float | None:
    """None if the call failed, or its backend keeps no time."""
    with suppress(AttributeError, RuntimeError, ValueError):
        return done.milliseconds() / 1e3
    return None


def _event(device: Any) -> Any:
    cuda = sys.modules["torch"].cuda
    event = cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(device))
    return event


def forget() -> None:
    """A forked child must not touch CUDA, not even to free an event."""
    _of_the_parent.extend(_pending)
    _pending.clear()
