"""Times calls on CUDA with events that are read later. Nothing here synchronises."""

import collections
import sys
import threading
from contextlib import suppress
from typing import Any

from rankfilter.comms import calls
from rankfilter.comms.calls import Call

_pending: collections.deque[Call] = collections.deque()
_reading = threading.Lock()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Such a call doesn't run now, and reading an event would spoil it."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def started(call: Call, device: Any) -> None:
    read_events()
    call.events = [_event(device)]


def launched(call: Call, work: Any, device: Any) -> None:
    """A blocking call ends on the current stream. An async one's future calls back on a stream that waits for it."""

    def mark_end(future: Any = None) -> None:
        with suppress(Exception):
            call.events.append(_event(device))
            _pending.append(call)
            return
        calls.end(call, None)

    if work is not None:
        # Not `work.wait()` on a stream of ours: that would let NCCL free the tensors too early.
        with suppress(RuntimeError):
            work.get_future().add_done_callback(mark_end)
            return
    if work is None and not call.is_async:
        mark_end()
    else:  # It has no future, or is part of a batch that starts later.
        calls.end(call, None)


def read_events(all_of_them: bool = False) -> None:
    """End the calls that the GPU has finished: up to the first that it hasn't, or all."""
    if not _pending or not _reading.acquire(blocking=False):
        return
    try:
        for _ in range(len(_pending)):
            first, last = _pending[0].events
            if last.query():
                call = _pending.popleft()
                call.events = None
                calls.end(call, first.elapsed_time(last) / 1e3)
            elif all_of_them:
                _pending.rotate(-1)
            else:
                break
    finally:
        _reading.release()


def _event(device: Any) -> Any:
    cuda = sys.modules["torch"].cuda
    event = cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(device))
    return event


def forget() -> None:
    """A forked child must not touch CUDA."""
    _pending.clear()
