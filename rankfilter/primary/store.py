"""The process group's Store, reached through a thread: a host that has frozen blocks a call for ever."""

import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rankfilter.identity.current import C10D
from rankfilter.primary.waiting import PrimaryFailed, TimedOut

_SLOW = 2.0  # Seconds without an answer, after which a call checks the deadline and whether the host is gone.


class StoreLost(PrimaryFailed):
    """The Store's host has gone."""


class StoreFrozen(StoreLost, TimedOut):
    """The Store's host doesn't answer."""


class Store:
    """Has the methods of torch's Store, for one call of `run_once`. Close it afterwards."""

    def __init__(self, group: Any, deadline: float, is_the_host_gone: Callable[[], bool]) -> None:
        if hasattr(group, "get_group_store"):
            self._store = group.get_group_store()
        else:  # Older versions of torch.
            self._store = sys.modules[C10D]._get_default_store()
        if type(self._innermost()) is sys.modules["torch.distributed"].Store:
            raise RuntimeError(
                'run_once: this process group has no Store to wait on, as with backend="mpi"; '
                'use "gloo" or "nccl" for the default group, which also work under mpirun'
            )
        self._deadline, self._is_the_host_gone = deadline, is_the_host_gone
        self._lost: StoreLost | None = None
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rankfilter.run_once", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # Python is shutting down, and the job's last call is made without a thread.
            self._call = lambda name, args: getattr(self._store, name)(*args)  # type: ignore[method-assign]

    def host_name(self) -> str:
        return str(getattr(self._innermost(), "host", None) or "127.0.0.1")  # A FileStore has none.

    def _innermost(self) -> Any:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return store

    def close(self) -> None:
        self._requests.put(None)
        if self._thread.is_alive() and not self._lost:
            self._thread.join(_SLOW)
        self._store = None  # Holding it would keep its port in use after the group is destroyed.

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self._call(name, args)

    def _call(self, name: str, args: tuple[Any, ...]) -> Any:
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put((name, args, replies))
        while self._lost is None:
            try:
                result, error = replies.get(timeout=_SLOW)
            except queue.Empty:
                if time.monotonic() > self._deadline or self._is_the_host_gone():
                    self._lost = StoreFrozen("run_once gave up: the Store's host, usually rank 0, does not answer")
                continue
            if error is None:
                return result
            self._lost = StoreLost("run_once lost the group's Store; its host, usually rank 0, has died or left")
            self._lost.__cause__ = error
        raise self._lost

    def _serve(self) -> None:
        for name, args, replies in iter(self._requests.get, None):
            try:
                replies.put((None if self._lost else getattr(self._store, name)(*args), None))
            except Exception as error:
                replies.put((None, error))
