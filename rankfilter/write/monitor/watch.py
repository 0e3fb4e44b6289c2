"""The monitor's loop. The only file that it reads is ``/proc/self/io``, and each write gets a thread of its own.

So neither a file system that blocks nor a handler's lock can keep it from reporting a stall.
"""

import _thread
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rankfilter.frames import collective_in, place_in
from rankfilter.process import taps
from rankfilter.schema import ABORT_STATUS
from rankfilter.write.monitor import groups, memory, places, reports, threads
from rankfilter.write.monitor.beats import Beats, Counts
from rankfilter.write.monitor.pauses import Pauses

_UNWINDING = 5.0  # Seconds. A stalled process that moves for less may only be on its way out, after a signal.
_A_CHECKPOINT = 1 << 20  # Bytes. To write more than this between two looks is progress.

at_each_look: list[Callable[[], object]] = []  # These must not block.
before_an_abort: list[Callable[[], object]] = []


@dataclass(frozen=True)
class Watched:
    """What the monitor knows of the rank file that it belongs to."""

    path: str
    stacks_path: str
    dump_path: str
    is_child: bool
    stall_after: float
    abort_after: float
    make_again: Callable[[], object]  # The file, after someone has deleted it.


class Monitor:
    def __init__(self, watched: Watched) -> None:
        self.watched = watched
        self._stall_after = min(watched.stall_after, watched.abort_after)
        self._tick = min(1.0, max(0.1, self._stall_after / 8))
        self._pauses, self._places = Pauses(self._stall_after), places.Places()
        self._counts: Counts = {}
        self._stalled_at: places.Stack | None = None
        self._stalled_for = self._moved_for = 0.0
        self._has_communicated = False  # Between the last two looks.
        self._written = 0  # The process's count of bytes at the last look, if that was in a pause.
        self._reported: set[str] = set()  # The places.
        self._has_an_open_call = self._is_aloud = False
        self._beats = Beats(
            watched.path,
            watched.stacks_path,
            is_child=watched.is_child,
            stall_after=self._stall_after,
            make_again=watched.make_again,
            waits_in=self._waits_in,
        )
        self._sleep = _thread.allocate_lock()
        self._sleep.acquire()
        self._running = threads.spawn(self._run)

    def _run(self) -> None:
        last = time.monotonic()
        while not self._sleep.acquire(timeout=self._tick):
            now = time.monotonic()
            with suppress(Exception):
                # A process that was suspended, or whose GIL was held, has not been seen to pause meanwhile.
                self._look(min(now - last, 2 * self._tick), now - last)
            last = now

    def _look(self, seconds: float, elapsed: float) -> None:
        """`elapsed` is the time since the last look, and `seconds` the part of it that may count as a pause."""
        threads.allow_the_fork_warning()
        for action in at_each_look:
            action()
        pauses = self._pauses
        if self._has_made_progress():
            pauses.progress(seconds)
        else:
            pauses.no_progress(seconds, self._places.at_work)
        if self._stalled_at is not None and self._stalled_at is not pauses.place:
            self._moved_for += seconds
            if self._has_communicated or self._moved_for >= min(_UNWINDING, self._stall_after):
                threads.spawn(self._remove_the_dump)
                self._note_that_it_moved()
        is_news = self._stalled_at is None and pauses.still >= self._stall_after and self._may_stall()
        if is_news:
            self._stalled_at, self._has_an_open_call, self._moved_for = pauses.place, False, 0.0
            threads.spawn(self._save_the_dump).acquire(timeout=threads.PATIENCE)
        is_stalled = self._stalled_at is not None and self._stalled_at is pauses.place
        state = "stalled" if is_stalled else pauses.state
        if state in ("paused", "busy") and self._places.excuse:
            state = self._places.excuse
        self._beats.save_if_due(elapsed, state, pauses, self._counts, is_news)
        self._beats.check_if_due(elapsed)
        if is_stalled:
            self._stalled_for = pauses.still
            if is_news:
                self._report_the_stall(pauses.place or ())
            # The other ranks get a few looks in which to report theirs.
            if pauses.still >= max(self.watched.abort_after, self._stall_after + 3 * self._tick):
                self._abort()

    def _has_made_progress(self) -> bool:
        """A line from a side thread, such as a timer's, counts only if the main thread has left the work to that."""
        counts = {} if self.watched.is_child else groups.counts()  # A child's groups are only copies of its parent's.
        before, self._counts = self._counts, counts
        writers = _take_the_writers() - {*threads.running.values()}
        self._has_communicated = any((count or 0) > (before.get(name) or 0) for name, count in counts.items())
        if counts.keys() != before.keys():
            self._pauses.forget()
        if counts != before or threading.main_thread().ident in writers:
            self._written = 0
            return True
        self._places = places.look(self.watched.is_child)
        written_before, self._written = self._written, memory.bytes_written()
        saves_a_checkpoint = written_before > 0 and self._written - written_before > _A_CHECKPOINT
        return saves_a_checkpoint or not writers.isdisjoint(self._places.workers)

    def _may_stall(self) -> bool:
        """Only a rank does that has a process group, or that is joining one."""
        if self.watched.is_child or self._places.excuse or not self._places.at_work:
            return False
        return bool(self._counts) or any(frame.function == "init_process_group" for frame in self._places.at_work)

    def _report_the_stall(self, place: places.Stack) -> None:
        counts, waits_in = groups.describe(self._counts), []
        # The source file may be on a file system that blocks.
        threads.spawn(lambda: waits_in.append(self._waits_in(place))).acquire(timeout=threads.PATIENCE)
        self._is_aloud = place_in(place) not in self._reported
        self._reported.add(place_in(place))
        message = reports.stall_message(self._pauses.still, place, next(iter(waits_in), None), counts)
        reports.say(message, "open", self._is_aloud)

    def _waits_in(self, place: places.Stack) -> str | None:
        """With NCCL, or after an async call, a rank waits at some later line. Only the flight recorder shows that."""
        if collective := collective_in(place):
            return collective.op
        if self._has_an_open_call and place is self._stalled_at:
            return "collective"
        return "wait" if places.calls_wait(place) else None

    def _save_the_dump(self) -> None:
        if dump := groups.flight_recorder_dump({row["backend"] for row in groups.describe(self._counts)}):
            self._has_an_open_call = groups.has_an_open_call(dump)
            reports.replace_file(self.watched.dump_path, dump, like=self.watched.path)

    def _remove_the_dump(self) -> None:
        """It would tell of a wait that is over."""
        reports.remove(self.watched.dump_path)

    def _note_that_it_moved(self) -> None:
        self._stalled_at = None
        reports.say(f"progress resumed after {self._stalled_for:.0f} s", "over", self._is_aloud)

    def _abort(self) -> None:
        def last_words() -> None:
            for action in before_an_abort:
                action()
            sys.stdout.flush()

        try:
            reports.say(f"ending the process after {self._stalled_for:.0f} s without progress", "abort", aloud=True)
            threads.spawn(last_words).acquire(timeout=threads.PATIENCE)
        finally:
            os._exit(ABORT_STATUS)

    def is_stalled_in(self, lines: set[tuple[str, int]]) -> bool:
        """Whether these lines of a stack include those of its stall, as when a signal's handler calls `sys.exit`."""
        place = self._stalled_at or ()
        own = [frame for frame in place if frame.is_users] or place
        return bool(own) and all((frame.file, frame.line) in lines for frame in own)

    def stop(self, keep_the_beat: bool) -> None:
        self._sleep.release()
        deadline = time.monotonic() + threads.PATIENCE
        while self._is_at_work() and time.monotonic() < deadline:
            time.sleep(0.001)
        if keep_the_beat:
            return
        if self._stalled_at is not None:
            self._note_that_it_moved()
            self._remove_the_dump()
        self._beats.stop()

    def _is_at_work(self) -> bool:
        return self._running.locked() or self._beats.saving.locked() or bool(groups.calls_under_way)


def _take_the_writers() -> set[int]:
    """The threads that have logged or printed since the last look."""
    taken = taps.writers.copy()
    taps.writers.difference_update(taken)
    return taken
