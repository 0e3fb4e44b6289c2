"""`run_once`: the primary works, and the others wait for its result on the process group's Store."""

import math
import os
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

from rankfilter.identity.current import current
from rankfilter.identity.family import is_child
from rankfilter.identity.ranks import check_scope
from rankfilter.primary.choice import Rank, check_rank, refuse_unknown_child
from rankfilter.primary.lifeline import Lifeline
from rankfilter.primary.meeting import MAX_LIFELINES, Meeting, meet
from rankfilter.primary.waiting import PrimaryFailed, TimedOut, log, wait

T = TypeVar("T")

# How long to wait for a rank that hasn't made the call. One that is working in it may take any time.
LATENESS = 1800.0
_CHUNK = 4 << 20  # The Store resets the connection on a value over 8 MiB.

# By group, and without its Store: holding that would keep the Store's port in use after the group is destroyed.
_meetings: "weakref.WeakKeyDictionary[Any, dict[tuple[int, int, str], Meeting]]" = weakref.WeakKeyDictionary()
_thread = threading.local()


def run_once(function: Callable[[], T], *, rank: Rank = 0, per: str = "job", timeout: float | None = None) -> T:
    """Every rank calls this. The primary runs ``function()``, and all get its result.

    The others wait outside any collective, so the function may outlast the group's timeout; but it must not take
    part in a collective itself. If it raises, the primary re-raises that.

    :param rank: which rank is the primary; ``-1`` or ``"last"`` for the last.
    :param per: one primary for the ``"job"``, for each ``"node"`` or for each ``"role"``.
    :param timeout: seconds after which a waiting rank gives up. The function itself is never interrupted.
    :raises PrimaryFailed: on the other ranks, if the function raised, its result can't be pickled, the primary died
        or the timeout passed.
    """
    wanted = check_rank(rank)
    check_scope(per)
    if not callable(function):
        raise TypeError(f"run_once: {function!r} is not a function; pass one, as in run_once(lambda: evaluate(model))")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout: expected a number of seconds above 0, or None, got {timeout!r}")
    if getattr(_thread, "working", False):  # A call from inside the function: the others are waiting already.
        return function()
    group = _group(wanted)
    if group is None:
        return function()

    deadline = time.monotonic() + (timeout or math.inf)
    meetings, key = _meetings.setdefault(group, {}), (os.getpid(), wanted, per)
    with _store_errors():
        store = _store_of(group)
        if key not in meetings:
            limit = deadline if timeout else time.monotonic() + LATENESS
            meetings[key] = meet(store, group.rank(), group.size(), wanted, per, limit)
    return _Call(store, meetings[key], deadline, timeout).run(function)


def _group(wanted: int) -> Any:
    """The default process group; None for a process on its own."""
    refuse_unknown_child("run_once")
    place, dist = current(), sys.modules.get("torch.distributed")
    me = place.identity
    group = dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None
    if group is None and (
        (me.world_size or 1) > 1 or (me.world_size is None and (me.rank or place.positions["job"][2]))
    ):
        raise RuntimeError(
            "run_once: with several ranks it needs a process group; call it after "
            "torch.distributed.init_process_group() and before destroy_process_group()"
        )
    size = 1 if group is None else group.size()
    if wanted >= size:
        raise ValueError(f"rank: there is no rank {wanted} in a job of {size}")
    if size > 1 and me.source == "process_group" and is_child(me):
        raise RuntimeError("run_once: this is a rank's forked child, such as a DataLoader worker; call it in the rank")
    return group if size > 1 else None


def _store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()  # Older versions of torch.


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except PrimaryFailed:
        raise
    except RuntimeError as error:  # All of torch's are.
        raise PrimaryFailed("run_once lost the group's Store; its host, usually rank 0, has died or left") from error


class _Call:
    """One call's keys: an answer from each primary, and a count of the members who are done with them."""

    def __init__(self, store: Any, meeting: Meeting, deadline: float, timeout: float | None) -> None:
        meeting.calls += 1
        self._store, self._meeting, self._deadline, self._timeout = store, meeting, deadline, timeout
        self._done = f"{meeting.prefix}/{meeting.calls}/done"
        self._answers = {member: f"{meeting.prefix}/{meeting.calls}/answer/{member}" for member in meeting.primaries}

    def run(self, function: Callable[[], T]) -> T:
        meeting = self._meeting
        try:
            result = self._work(function) if meeting.index == meeting.primary else self._receive()
            if len(meeting.primaries) > 1:  # Or a quick node would wait for a slow one in the next collective.
                self._await(list(meeting.primaries))
        except BaseException as error:
            self._leave(linger=not isinstance(error, TimedOut | KeyboardInterrupt))
            raise
        self._leave(linger=True)
        return result

    def _work(self, function: Callable[[], T]) -> T:
        rank, failure = self._meeting.primaries[self._meeting.primary], "raised"
        try:
            _thread.working = True
            result = function()
            failure = "cannot pickle its result"
            answer = pickle.dumps((True, result), pickle.HIGHEST_PROTOCOL)
        except BaseException:
            with suppress(RuntimeError):
                self._send(pickle.dumps((False, f"the primary, rank {rank}, {failure}:\n{traceback.format_exc()}")))
            raise
        finally:
            _thread.working = False
        with _store_errors():
            self._send(answer)
        return result

    def _send(self, answer: bytes) -> None:
        key, starts = self._answers[self._meeting.primary], range(0, len(answer), _CHUNK)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", answer[start : start + _CHUNK])
        self._store.set(key, str(len(starts)))  # Last, as it says that the rest is there.

    def _receive(self) -> Any:
        primary = self._meeting.primary
        key, rank = self._answers[primary], self._meeting.primaries[primary]
        self._await([primary])
        with _store_errors():
            answer = b"".join(self._store.get(f"{key}/{number}") for number in range(int(self._store.get(key))))
        if not answer:
            raise PrimaryFailed(f"the primary, rank {rank}, died or exited before it gave a result")
        try:
            succeeded, value = pickle.loads(answer)
        except Exception as error:
            raise PrimaryFailed(
                f"the result of the primary, rank {rank}, cannot be unpickled here: {error!r}"
            ) from error
        if not succeeded:
            raise PrimaryFailed(cast(str, value).rstrip())
        return value

    def _await(self, primaries: list[int]) -> None:
        keys = [self._answers[member] for member in primaries]
        what = f"the primary, rank {self._meeting.primaries[primaries[0]]}," if len(keys) == 1 else "all primaries"
        with _store_errors():
            if not wait(lambda: self._store.check(keys), f"{what} in run_once", self._deadline, self._report_deaths):
                raise TimedOut(f"run_once timed out after {self._timeout:g} s: {what} gave no result in that time")

    def _report_deaths(self) -> None:
        for member, lifeline in self._meeting.lifelines.items():
            if lifeline.is_cut():  # An answer of no chunks, unless it answered before it went.
                self._store.compare_set(self._answers[member], "", "0")

    def _leave(self, linger: bool) -> None:
        """The leader stays until all are done, since it may host the Store, and then deletes the call's keys."""
        store, meeting = self._store, self._meeting
        with suppress(RuntimeError):  # The outcome is settled, and losing the Store now doesn't change it.
            store.set(f"{meeting.prefix}/at/{meeting.index}", str(meeting.calls))
            store.add(self._done, 1)
            if meeting.index == 0 and linger and self._await_members():
                for key in self._answers.values():
                    for number in range(int(store.get(key)) if store.check([key]) else 0):
                        store.delete_key(f"{key}/{number}")
                    store.delete_key(key)
                store.delete_key(self._done)

    def _await_members(self) -> bool:
        store, meeting = self._store, self._meeting
        lifelines: dict[int, Lifeline] = {}
        all_gone = False

        def late() -> list[int]:
            return [m for m in range(meeting.size) if int(store.get(f"{meeting.prefix}/at/{m}")) < meeting.calls]

        def look_for_deaths() -> None:
            nonlocal all_gone
            missing = late()[:MAX_LIFELINES]
            lifelines.update({m: Lifeline(meeting.addresses[m]) for m in missing if m not in lifelines})
            # Read again: one that finished and exited meanwhile is no death.
            all_gone = (
                bool(missing) and all(lifelines[m].refused or lifelines[m].is_cut() for m in missing) and bool(late())
            )

        def all_done() -> bool:
            return bool(store.add(self._done, 0) >= meeting.size)

        deadline = time.monotonic() + (self._timeout or LATENESS)
        wait(lambda: all_gone or all_done(), "the other ranks to take run_once's result", deadline, look_for_deaths)
        if not (done := all_done()):
            log.warning("run_once goes on, though %d ranks have died or not taken its result", len(late()))
        return done
