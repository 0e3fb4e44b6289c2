"""`run_once`: the primary works, and the others wait for its result on the process group's Store."""

import logging
import math
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar, cast

from rankfilter.identity.current import current
from rankfilter.identity.ranks import check_scope
from rankfilter.primary.choice import Rank, check_rank, refuse_unknown_child
from rankfilter.primary.lifeline import Lifeline
from rankfilter.primary.meeting import MAX_LIFELINES, Meeting
from rankfilter.primary.store import Store, StoreLost
from rankfilter.primary.waiting import PrimaryFailed, TimedOut, wait
from rankfilter.process.lineage import forked_with_a_group
from rankfilter.schema import RUN_ONCE_LOGGER

log = logging.getLogger(RUN_ONCE_LOGGER)

T = TypeVar("T")

# How long to wait for a rank that hasn't made the call. One that is working in it may take any time.
LATENESS = 1800.0
_AFTER_A_FAILURE = 30.0  # An exception is not held back for longer.
_CHUNK = 4 << 20  # The Store resets the connection on a value over 8 MiB.

_meetings: "weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Meeting]]" = weakref.WeakKeyDictionary()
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
    meetings = _meetings.setdefault(group, {})
    if (wanted, per) not in meetings:
        meetings[wanted, per] = Meeting(group.rank(), group.size(), wanted, per)
    meeting = meetings[wanted, per]
    meeting.calls += 1
    with closing(Store(group, deadline, meeting.is_the_leader_gone)) as store:
        meeting.attend(store, deadline if timeout else time.monotonic() + LATENESS)
        return _Call(store, meeting, deadline, timeout).run(function)


def _group(wanted: int) -> Any:
    """The default process group; None for a process on its own."""
    refuse_unknown_child("run_once")
    place, dist = current(), sys.modules.get("torch.distributed")
    me = place.identity
    group = dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None
    *_, not_first = place.positions["job"]
    has_peers = (me.world_size > 1) if me.world_size else bool(me.rank or not_first)
    if group is None and has_peers:
        raise RuntimeError(
            "run_once: with several ranks it needs a process group; call it after "
            "torch.distributed.init_process_group() and before destroy_process_group()"
        )
    size = 1 if group is None else group.size()
    if size < (me.world_size or 1):
        raise RuntimeError(
            f"run_once: the default process group has only {size} of the job's {me.world_size} ranks; call it in a "
            "group of them all, or say with rankfilter.set_identity(rank=..., world_size=...) that the group is the job"
        )
    if wanted >= size:
        raise ValueError(f"rank: there is no rank {wanted} in a job of {size}")
    if size > 1 and forked_with_a_group():
        raise RuntimeError("run_once: this is a rank's forked child, such as a DataLoader worker; call it in the rank")
    return group if size > 1 else None


class _Call:
    """One call's keys: an answer from each primary, and a count of the members who are done with them."""

    def __init__(self, store: Store, meeting: Meeting, deadline: float, timeout: float | None) -> None:
        self._store, self._meeting, self._deadline, self._timeout = store, meeting, deadline, timeout
        self._done = f"{meeting.prefix}/{meeting.calls}/done"
        self._answers = self._answers_of(meeting.calls)

    def _answers_of(self, call: int) -> dict[int, str]:
        return {member: f"{self._meeting.prefix}/{call}/answer/{member}" for member in self._meeting.primaries}

    def run(self, function: Callable[[], T]) -> T:
        meeting = self._meeting
        try:
            result = self._work(function) if meeting.index == meeting.primary else self._receive()
            if len(meeting.primaries) > 1:  # Or a quick node would wait for a slow one in the next collective.
                with suppress(TimedOut):
                    self._await(list(meeting.primaries))
        except BaseException as error:
            self._leave(0 if isinstance(error, TimedOut | KeyboardInterrupt) else _AFTER_A_FAILURE)
            raise
        self._leave(self._timeout or LATENESS)
        return result

    def _work(self, function: Callable[[], T]) -> T:
        rank, failure = self._meeting.primaries[self._meeting.primary], "raised"
        try:
            _thread.working = True
            result = function()
            failure = "cannot pickle its result"
            answer = pickle.dumps((True, result), pickle.HIGHEST_PROTOCOL)
        except BaseException:
            with suppress(StoreLost):
                self._send(pickle.dumps((False, f"the primary, rank {rank}, {failure}:\n{traceback.format_exc()}")))
            raise
        finally:
            _thread.working = False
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
        meeting = self._meeting
        keys = [self._answers[member] for member in primaries]
        what = f"the primary, rank {meeting.primaries[primaries[0]]}," if len(keys) == 1 else "all primaries"
        aloud = meeting.index == (1 if 0 in meeting.primaries else 0)  # The waiters are quiet ranks; one speaks up.

        def have_answered() -> bool:
            return bool(self._store.check(keys))

        if not wait(have_answered, f"{what} in run_once", self._deadline, check=self._report_deaths, aloud=aloud):
            raise TimedOut(f"run_once timed out after {self._timeout:g} s: {what} gave no result in that time")

    def _report_deaths(self) -> None:
        for member, lifeline in self._meeting.lifelines.items():
            if member in self._answers and lifeline.is_cut():  # An answer of no chunks, unless it has answered.
                self._store.compare_set(self._answers[member], "", "0")

    def _leave(self, patience: float) -> None:
        """The leader stays until all are done, since it may host the Store, and then deletes the calls' keys."""
        store, meeting = self._store, self._meeting
        with suppress(StoreLost):  # The outcome is settled, and losing the Store now doesn't change it.
            store.set(f"{meeting.prefix}/at/{meeting.index}", str(meeting.calls))
            store.add(self._done, 1)
            if meeting.index == 0 and patience and self._await_members(patience):
                self._delete_keys()

    def _delete_keys(self) -> None:
        """Also those of earlier calls, which had to stay while a member was late."""
        store, meeting = self._store, self._meeting
        for call in range(meeting.cleaned + 1, meeting.calls + 1):
            for key in self._answers_of(call).values():
                chunks = int(store.get(key)) if store.check([key]) else 0
                for number in range(chunks):
                    store.delete_key(f"{key}/{number}")
                store.delete_key(key)
            store.delete_key(f"{meeting.prefix}/{call}/done")
        meeting.cleaned = meeting.calls

    def _await_members(self, patience: float) -> bool:
        """Returns whether all of them are done with this call."""
        store, meeting = self._store, self._meeting
        hopeless = False

        def late() -> list[int]:
            return [m for m in range(meeting.size) if int(store.get(f"{meeting.prefix}/at/{m}")) < meeting.calls]

        def look_for_deaths() -> None:
            nonlocal hopeless
            missing, lifelines = late()[:MAX_LIFELINES], meeting.lifelines
            for member in missing:
                if member not in lifelines and len(lifelines) < 4 * MAX_LIFELINES:
                    lifelines[member] = Lifeline(meeting.addresses[member])
            hopeless = all(member in lifelines and lifelines[member].is_cut() for member in missing)

        def all_done() -> bool:
            return bool(store.add(self._done, 0) >= meeting.size)

        deadline = time.monotonic() + patience
        what = "the other ranks to take run_once's result"
        wait(lambda: hopeless or all_done(), what, deadline, check=look_for_deaths)
        missing = [] if all_done() else late()
        if missing:
            log.warning("run_once goes on without %d of its ranks, which died or did not take the result", len(missing))
        return not missing
