"""The one thread behind all profilers: it counts the calls that have ended, writes them in batches, and sees stalls."""

import logging
import math
import sys
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from rankfilter.comms import calls, endings, gpu, stalls
from rankfilter.comms.calls import Call
from rankfilter.process import lifetime
from rankfilter.process.notices import warn
from rankfilter.read.comms.bandwidth import OpStats, Table
from rankfilter.schema import COMMS_LOGGER
from rankfilter.write import gate
from rankfilter.write.handlers import ending
from rankfilter.write.own_records import log_info, own_record

_BATCH_SECONDS = 1.0
_BATCH_CALLS = 1_000
# How long a rank that has raised waits for its async calls at exit. After that it may end with SIGABRT.
_FAILING_SECONDS = 30.0


@dataclass(eq=False)
class Listener:
    """What one profiler wants, and what it has heard."""

    ops: Collection[str] | None
    verbose: bool
    stall_after: float
    table: Table = field(default_factory=Table)


listeners: list[Listener] = []
_lock = threading.RLock()
_thread: threading.Thread | None = None
_wake = threading.Event()
_broken = False
_epoch = perf_counter()
_rows: list[list[Any]] = []  # The next batch, with one row for each call.
_kinds: dict[tuple[Any, ...], int] = {}  # The number by which those rows name an op, a size and a group.
_entered: list[list[Any]] = []  # Each group's latest collective, as the last batch had it.


def is_on() -> bool:
    """Asked before each call. The thread starts with the first, so a process without collectives has none."""
    global _thread
    if _broken or not listeners:
        return False
    if _thread is None:
        _thread = threading.Thread(target=_watch, args=(_wake,), name="rankfilter.comms", daemon=True)
        _thread.start()
        lifetime.watch_childs_exit()  # A forked rank may end before the first batch has opened its file.
    if len(calls.ended) > 10 * _BATCH_CALLS:  # The thread can't keep up, and memory must stay flat.
        count()
    return True


def give_up(error: Exception) -> None:
    global _broken
    if not _broken:
        _broken = True
        warn(f"the collectives profiler failed and is now off; the job goes on: {error!r}")


def add(listener: Listener) -> None:
    flush()  # What ended earlier is not this one's.
    listeners.append(listener)
    _restart()  # Its `stall_after` may be shorter than the thread's sleep.


def remove(listener: Listener) -> None:
    flush()
    listeners.remove(listener)
    _restart()


def _restart() -> None:
    global _thread, _wake
    _wake.set()
    _thread, _wake = None, threading.Event()
    if calls.under_way:
        is_on()


def _watch(stop: threading.Event) -> None:
    written = perf_counter()
    try:
        while not _broken and (active := listeners[:]):
            limit = min(listener.stall_after for listener in active)
            usual_sleep = 0.05 if any(listener.verbose for listener in active) else 0.25
            if stop.wait(max(0.01, min(limit / 4, usual_sleep))):
                return
            count()
            if perf_counter() - written >= min(_BATCH_SECONDS, limit / 2):
                written = perf_counter()
                _write()
            stalls.report(limit)
    except Exception as error:
        give_up(error)


def count() -> None:
    """Take in the calls that have ended."""
    with _lock:
        for _ in range(len(calls.ended)):
            call = calls.ended.popleft()
            if call.stalled:
                stalls.report_end(call)
            interested = [listener for listener in listeners if listener.ops is None or call.op in listener.ops]
            for listener in interested:
                listener.table.add(call.op, call.bytes, call.group.text, len(call.group.ranks), call.latency)
            if listeners:  # An op that nobody asked for still tells where the rank's time went.
                _add_row(call, call.bytes if interested else None)
            if any(listener.verbose for listener in interested):
                _log_call(call)


def _add_row(call: Call, size: int | None) -> None:
    kind = _kinds.setdefault((call.op, size, call.group.name, call.group.text), len(_kinds))
    start = int((call.start - _epoch) * 1e6)  # All three times are in microseconds.
    latency = None if call.latency is None else round(call.latency * 1e6)
    waited = None if call.waited is None else round(call.waited * 1e6)
    if not call.number and call.thread != threading.main_thread().ident:
        waited = 0  # A send or recv on a background thread doesn't hold the rank up.
    _rows.append([kind, call.number, start, latency, waited, int(call.follows)])
    if len(_rows) >= _BATCH_CALLS:
        _write()


def _log_call(call: Call) -> None:
    took = "an unknown time" if call.latency is None else f"{call.latency * 1e3:.3f} ms"
    fields = {"op": call.op, "bytes": call.bytes, "group": call.group.text, "call": call.number}
    log_info(COMMS_LOGGER, "%s of %d bytes took %s", call.op, call.bytes, took, **fields)


def _write() -> None:
    global _entered, _kinds, _rows
    with _lock:
        entered = [[call.group.name, call.group.text, call.number, call.op] for call in calls.latest()]
        if _rows or (listeners and entered != _entered):
            batch = {"kinds": list(_kinds), "calls": _rows, "entered": entered}
            _entered, _kinds, _rows = entered, {}, []
            record = own_record(logging.INFO, "timings of collectives", COMMS_LOGGER, comms=batch)
            gate.file_data(record, "comms")


def flush() -> None:
    try:
        endings.settle()
        gpu.read_events()
        count()
        _write()
    except Exception as error:
        give_up(error)


def summary(listener: Listener) -> list[OpStats]:
    with _lock:
        flush()
        return listener.table.rows()


def _at_exit() -> None:
    flush()  # Now too, in case the rank is killed while it waits.
    processes = sys.modules.get("multiprocessing")
    is_forked = processes and processes.parent_process() and processes.get_start_method(allow_none=True) != "spawn"
    if not is_forked:  # Such a child leaves without shutting Python down.
        endings.wait_for_callbacks(_FAILING_SECONDS if ending.fatal_error() else math.inf)
    flush()
    _wake.set()


def _after_fork() -> None:
    global _entered, _kinds, _lock, _rows, _thread, _wake
    _entered, _kinds, _rows, _lock, _thread, _wake = [], {}, [], threading.RLock(), None, threading.Event()
    endings.forget()
    gpu.forget()


lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_at_exit)
lifetime.after_fork_in_child.append(_after_fork)
