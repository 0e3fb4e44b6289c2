"""What rankfilter does when the process forks and when it ends: one registration with Python for each."""

import atexit
import enum
import os
import sys
from collections.abc import Callable

from rankfilter.identity import programs

Action = Callable[[], object]


class Stage(enum.Enum):
    """The parts of an exit, in order."""

    LAST_RECORDS = enum.auto()  # What still waits is written.
    END_NOTE = enum.auto()  # The rank's file says how the rank ended.
    LOSSES = enum.auto()  # Our threads stop, and handlers say how many records they couldn't write.
    OUTPUT = enum.auto()  # The last of what was printed goes out.
    CLAIMS = enum.auto()  # Other jobs may have the rank's file.
    ANSWER = enum.auto()  # A launcher says why its job failed.
    LETTING_GO = enum.auto()  # The program's frames are freed.


before_fork: list[Action] = []
after_fork_in_child: list[Action] = []
# In a child of multiprocessing, these may run twice.
at_exit: dict[Stage, list[Action]] = {stage: [] for stage in Stage}

_watched_child = 0  # A pid.


def watch_childs_exit() -> None:
    """A child of multiprocessing may skip atexit, so have multiprocessing itself call us."""
    global _watched_child
    util = sys.modules.get("multiprocessing.util")
    if util and programs.multiprocessing_parent() and _watched_child != os.getpid():
        _watched_child = os.getpid()
        util.Finalize(None, _exit, exitpriority=-1000)


def _run(actions: list[Action]) -> None:
    for action in actions:
        action()


@atexit.register
def _exit() -> None:
    for stage in Stage:
        _run(at_exit[stage])


if hasattr(os, "register_at_fork"):
    # Nothing runs in the parent after a fork. A signal that came during the fork would be handled inside that, and
    # Python would ignore what the program's handler raises there.
    os.register_at_fork(before=lambda: _run(before_fork), after_in_child=lambda: _run(after_fork_in_child))
