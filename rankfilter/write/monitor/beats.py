"""Saves the monitor's beats beside the rank's file. Only one thread at a time is sent to the file system for that."""

import _thread
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson

from rankfilter.schema import BEAT_SUFFIX, STACKS_SUFFIX, seconds_between_beats
from rankfilter.write.format.clock import timestamp
from rankfilter.write.monitor import groups, memory, places, reports, threads
from rankfilter.write.monitor.pauses import Pauses

_BETWEEN_CHECKS = 15.0  # Seconds. A shared file system pays for each look at whether the rank's file exists.

Counts = dict[str, int | None]


class Beats:
    """A process's beats. `make_again` makes the rank's file anew, and `waits_in` names the wait that a stack is in."""

    def __init__(
        self,
        rank_file: str,
        stacks_path: str,
        *,
        is_child: bool,
        stall_after: float,
        make_again: Callable[[], object],
        waits_in: Callable[[places.Stack], str | None],
    ) -> None:
        self._rank_file, self._is_child, self._stall_after = rank_file, is_child, stall_after
        self._make_again, self._waits_in = make_again, waits_in
        child = f".{os.getpid()}" if is_child else ""
        self._path = stacks_path.removesuffix(STACKS_SUFFIX) + child + BEAT_SUFFIX
        self._saved: places.Stack | None = None  # The place in the last beat, if that was in a pause.
        self._next_beat, self._next_check = min(2.0, stall_after / 4), _BETWEEN_CHECKS
        self._has_a_file = self._is_stopped = False
        self.saving = _thread.allocate_lock()  # It is held while that thread is at work.

    def save_if_due(self, elapsed: float, state: str, pauses: Pauses, counts: Counts, is_news: bool) -> None:
        """A child writes only while it pauses at work, so that a rank's many workers add no load."""
        self._next_beat -= elapsed
        place = None if state in ("working", "busy") else pauses.place
        if self._is_child and state not in ("paused", "debugger"):
            place, self._next_beat = None, 0.0
            if not self._has_a_file:
                return
            work = self._remove
        elif is_news or place is not self._saved or self._next_beat <= 0:
            work = partial(self._save, state, place, pauses.paused, pauses.still, counts)
        else:
            return
        if self.saving.locked():  # The file system blocks.
            self._next_beat = 0.0
            return
        self._saved, self._next_beat = place, seconds_between_beats(self._stall_after)
        self.saving = threads.spawn(work)
        if is_news and self.saving.acquire(timeout=threads.PATIENCE):  # Whoever sees the line finds the beat too.
            self.saving.release()

    def check_if_due(self, elapsed: float) -> None:
        """Someone may have deleted the rank's file, which a rank that logs nothing would not notice."""
        self._next_check -= elapsed
        if self._next_check <= 0 and not (self._is_child or self.saving.locked()):
            self.saving = threads.spawn(self._check_the_rank_file)

    def stop(self) -> None:
        """Remove the beat, and also one that a thread is still saving."""
        self._is_stopped = True
        self._remove()

    def _save(self, state: str, place: places.Stack | None, paused: float, still: float, counts: Counts) -> None:
        now = places.look(self._is_child)
        at_work = now.at_work if place is None else place
        main = at_work if now.at_work is now.main else now.main
        process = {"pid": os.getpid(), "is_child": self._is_child, "stack": reports.as_text(main)}
        process["threads"] = list(map(reports.as_text, now.others))
        beat: dict[str, Any] = {"timestamp": timestamp(time.time()), "processes": [process], "state": state}
        if at_work != main:
            beat["at_work"] = reports.as_text(at_work)
        beat |= {"paused_s": round(paused, 1), "still_s": round(still, 1), "stall_after": min(self._stall_after, 1e9)}
        beat |= {"waits_in": self._waits_in(place) if place else None, "counts": groups.describe(counts)}
        beat |= {"memory_bytes": memory.in_use(), "oom_kills": memory.kills()}
        self._check_the_rank_file()
        self._has_a_file = True
        reports.replace_file(self._path, orjson.dumps(beat), like=self._rank_file)
        if self._is_stopped:
            self._remove()

    def _check_the_rank_file(self) -> None:
        self._next_check = _BETWEEN_CHECKS
        if not (self._is_child or self._is_stopped or os.path.exists(self._rank_file)):
            self._make_again()

    def _remove(self) -> None:
        self._has_a_file = False
        reports.remove(self._path)
