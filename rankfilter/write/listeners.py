"""What stands behind a handler that passes records on: a QueueListener in this process, or a buffer's target."""

import logging
import sys
import threading
import time
import weakref
from typing import Any

from rankfilter.process import lifetime
from rankfilter.write.own_code import PLAIN_LIBRARIES, library_of

_PATIENCE_AT_EXIT = 1.0  # Seconds for the listeners to catch up.

known: "weakref.WeakSet[Any]" = weakref.WeakSet()  # The QueueListeners.
# For each record in a queue, the gate's `Trip` and the listener. The key is the queue's id and the record's `seq`.
queued: dict[tuple[int, int], tuple[Any, Any]] = {}


def is_queue(handler: logging.Handler) -> bool:
    return isinstance(handler, getattr(sys.modules.get("logging.handlers"), "QueueHandler", ()))


def listener_of(handler: Any) -> Any:
    """A QueueHandler's listener, here or in the process that forked this one; or None."""
    found = [listener for listener in list(known) if listener.queue is handler.queue]
    return max(found, key=is_running, default=None)


def is_running(listener: Any) -> bool:
    return bool((thread := getattr(listener, "_thread", None)) and thread.is_alive())


def to_follow(handler: Any) -> Any:
    """Its listener, if a record that is put in the queue is sure to reach our hook on that one's thread."""
    if (listener := listener_of(handler)) is None or not is_running(listener):
        return None
    methods = (handler.handle, handler.emit, handler.enqueue, listener.handle)
    return listener if all(library_of(method) in PLAIN_LIBRARIES for method in methods) else None


def behind(handler: logging.Handler) -> list[logging.Handler]:
    """The handlers to which this one passes records on, as a QueueHandler, a MemoryHandler and absl's do."""
    if is_queue(handler):
        return [other for other in getattr(listener_of(handler), "handlers", ()) if not is_queue(other)]
    other = vars(handler).get("target") or vars(handler).get("_current_handler")
    return [other] if isinstance(other, logging.Handler) and other is not handler else []


def find_running() -> None:
    """Nothing leads to a listener from before the hooks but the thread that it has started."""
    kind = getattr(sys.modules.get("logging.handlers"), "QueueListener", None)
    if not kind:
        return
    for thread in threading.enumerate():
        owner = getattr(getattr(thread, "_target", None), "__self__", None)
        if isinstance(owner, kind):
            known.add(owner)


def _finish_the_queued() -> None:
    """A listener's thread ends with the process, so what it hasn't got to by then is written without it."""
    deadline = time.monotonic() + _PATIENCE_AT_EXIT
    while time.monotonic() < deadline and any(is_running(listener) for _, listener in list(queued.values())):
        time.sleep(0.005)
    for key in list(queued):
        if waiting := queued.pop(key, None):
            trip, listener = waiting
            trip.finish_without(listener)


lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_finish_the_queued)
lifetime.before_fork.append(find_running)
lifetime.after_fork_in_child.append(queued.clear)
