"""What rankfilter does when the process forks and when it ends: one registration with Python for each."""

import atexit
import enum
import os
import sys
from collections.abc import Callable

Action = Callable[[], object]


class Stage(enum.Enum):
    """The parts of an exit, in order."""

    LAST_RECORDS = enum.auto()
    END_NOTE = enum.auto()
    LOSSES = enum.auto()
    OUTPUT = enum.auto()


before_fork: list[Action] = []
after_fork_in_parent: list[Action] = []
after_fork_in_child: list[Action] = []
# In a child of multiprocessing, these may run twice.
at_exit: dict[Stage, list[Action]] = {stage: [] for stage in Stage}

_watched_child = 0


def watch_childs_exit() -> None:
    """A child of multiprocessing may skip atexit, so have multiprocessing itself call us."""
    global _watched_child
    process, util = sys.modules.get("multiprocessing.process"), sys.modules.get("multiprocessing.util")
    if process and util and process.parent_process() and _watched_child != os.getpid():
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
    os.register_at_fork(
        before=lambda: _run(before_fork),
        after_in_parent=lambda: _run(after_fork_in_parent),
        after_in_child=lambda: _run(after_fork_in_child),
    )
