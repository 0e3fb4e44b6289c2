"""The calls that are under way in this process, and those that have ended and wait to be counted.

This runs inside every collective, on any thread, so it takes no lock and writes nothing.
"""

import collections
import itertools
import sys
import threading
import weakref
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from rankfilter.identity.current import C10D
from rankfilter.identity.ranks import as_ranges
from rankfilter.process import lifetime
from rankfilter.read.comms.bandwidth import POINT_TO_POINT


@dataclass(eq=False)
class Group:
    name: str  # torch's, which is the same on all its ranks.
    ranks: list[int]
    text: str  # The ranks as ranges, such as "0-3,8".
    numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    latest: "Call | None" = None
    without_future: set[str] = field(default_factory=set)  # The ops for which its backend has none.


@dataclass(eq=False, slots=True)
class Call:
    op: str
    bytes: int
    group: Group
    number: int  # Of the group's collectives; 0 for point-to-point.
    thread: int
    start: float
    is_async: bool = False
    caller: str = ""  # The file of the Python frame that launched it.
    peer: int | None = None
    backward: int = -1  # Which backward pass launched it, if nothing waits for it before that ends.
    follows: bool = False  # Nobody waited for the group's last call before this one began.
    before: "Call | None" = None  # The part before, of a call that is made of several.
    parts_left: int = 0
    latency: float | None = None
    waited: float | None = None  # Where it differs from the latency.
    stalled: bool = False
    first_event: Any = None  # On a GPU, that of its start.


under_way: dict[Call, float] = {}  # Each with the time from which it counts as waiting.
ended: collections.deque[Call] = collections.deque()
counters: dict[tuple[str, str], "itertools.count[int]"] = {}  # They go on if a group is made again under its name.
_group_of: "weakref.WeakKeyDictionary[Any, Group]" = weakref.WeakKeyDictionary()


def group_of(process_group: Any) -> Group:
    if (group := _group_of.get(process_group)) is None:
        try:
            ranks = sys.modules["torch.distributed"].get_process_group_ranks(process_group)
            name = _name_of(process_group)
        except (KeyError, ValueError, RuntimeError):  # One that was made without torch.distributed's knowledge.
            ranks, name = list(range(process_group.size())), "unnamed"
        text = as_ranges(ranks)
        numbers = counters.setdefault((name, text), itertools.count(1))
        group = _group_of[process_group] = Group(name, ranks, text, numbers)
    return group


def _name_of(process_group: Any) -> str:
    if hasattr(process_group, "group_name"):
        return str(process_group.group_name)
    # torch 2.1 tells it only through a private function.
    return str(sys.modules[C10D]._get_process_group_name(process_group))


def latest() -> list[Call]:
    """The last collective of each group that still exists."""
    groups = [_group_of.get(found) for reference in _group_of.keyrefs() if (found := reference()) is not None]
    return [group.latest for group in groups if group and group.latest]


def begin(op: str, size: int, group: Group, before: Call | None = None) -> Call:
    is_collective = op not in POINT_TO_POINT
    if before:
        number = before.number
    elif is_collective:
        number = next(group.numbers)
    else:
        number = 0
    call = Call(op, size, group, number, threading.get_ident(), perf_counter(), before=before)
    under_way[call] = call.start
    if is_collective:
        group.latest = call
    return call


def end(call: Call, latency: float | None) -> None:
    """`latency` is None if it is unknown."""
    if earlier := call.before:
        call.start, call.stalled, call.before = earlier.start, call.stalled or earlier.stalled, None
        if latency and earlier.latency:
            latency += earlier.latency
    call.latency = latency
    if not call.parts_left:
        ended.append(call)
    under_way.pop(call, None)


def drop(call: Call) -> None:
    """It no longer counts as under way: it has failed, or nobody waits for it yet."""
    under_way.pop(call, None)


def _after_fork() -> None:
    for table in (under_way, ended, counters, _group_of):
        table.clear()


lifetime.after_fork_in_child.append(_after_fork)
