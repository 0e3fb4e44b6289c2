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
from time import perf_counter
from typing import Any, NamedTuple

from rankfilter.comms import calls
from rankfilter.comms.calls import Call

_MOST_HELD_BYTES = 64 << 20  # An async call's handle keeps its output alive.
_SHORTEST_TIMEOUT = 1.0  # Seconds. A younger call can't have been aborted for taking too long.
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class _Pending(NamedTuple):
    call: Call
    device: Any
    has_ended: Callable[[], bool]
    milliseconds: Callable[[], float]
    held_bytes: int = 0


# By device, group and peer. Calls in one queue end in order, so only the first of each needs a query.
_pending: dict[object, collections.deque[_Pending]] = collections.defaultdict(collections.deque)
_inherited_from_parent: list[_Pending] = []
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


def launched(call: Call, work: Any, device: Any, *, output_stays: bool) -> None:
    """`output_stays` if the caller keeps the tensors in any case, as DDP does its buckets."""
    queue = _pending[device, call.group.name, call.peer]
    first, call.first_event = call.first_event, None
    if work is None and first is not None:
        last = _event(device)
        queue.append(_Pending(call, device, last.query, lambda: first.elapsed_time(last)))
        return
    held = 0 if output_stays else call.bytes
    if work is None or (held and held + sum(own.held_bytes for own in _all_pending()) > _MOST_HELD_BYTES):
        # There is no handle, as for part of a batch that starts later; or it would keep too much memory alive.
        calls.end(call, None)
    else:
        # The lambda puts off the AttributeError of a backend that keeps no time.
        queue.append(_Pending(call, device, work.is_completed, lambda: work._get_duration(), held))


def read_events(set_device: Callable[[Any], object] | None = None) -> bool:
    """End the calls that the GPU has finished. Returns False, and does nothing, if another thread is doing so."""
    if not _reading.acquire(blocking=False):
        return False
    try:
        for queue in list(filter(None, _pending.values())):
            if set_device:
                set_device(queue[0].device)
            while queue and _has_ended(queue[0]):
                done = queue.popleft()
                if _was_aborted(done):
                    calls.drop(done.call)
                else:
                    calls.end(done.call, _seconds(done))
    finally:
        _reading.release()
    return True


def read_events_from_a_side_thread() -> set[Call]:
    """Read the events with the guards that torch's watchdog uses. Returns the calls whose state could not be read.

    In the default mode, a query would spoil a graph that another thread is capturing. And on a thread without a device,
    it would make a context on GPU 0.
    """
    if _all_pending() and _use_thread_local_capture_mode() and read_events(sys.modules["torch"].cuda.set_device):
        return set()
    return {own.call for own in _all_pending()}


def _use_thread_local_capture_mode() -> bool:
    with suppress(AttributeError, OSError):
        exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
        return bool(exchange(ctypes.byref(ctypes.c_int(_THREAD_LOCAL))) == 0)
    return False


def _all_pending() -> list[_Pending]:
    return [own for queue in list(filter(None, _pending.values())) for own in queue.copy()]


def _has_ended(pending: _Pending) -> bool:
    """After a CUDA error every query raises. The job reports that error itself, and the call gets no time."""
    try:
        return pending.has_ended()
    except RuntimeError:
        return True


def _was_aborted(done: _Pending) -> bool:
    """When NCCL's watchdog aborts a group, its calls end as though they had succeeded."""
    if perf_counter() - done.call.start < _SHORTEST_TIMEOUT:
        return False
    with suppress(AttributeError, RuntimeError, ValueError):
        c10d = sys.modules["torch"]._C._distributed_c10d
        backend = c10d._resolve_process_group(done.call.group.name)._get_backend(done.device)
        return bool(backend.get_error() != c10d.ErrorType.SUCCESS)
    return False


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
    _inherited_from_parent.extend(_all_pending())
    _pending.clear()
