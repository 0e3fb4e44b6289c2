"""Where the process's threads are. No frame is kept, since that would keep its tensors alive."""

import gc
import linecache
import sys
import threading
from collections.abc import Iterable
from itertools import chain, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any, NamedTuple

from rankfilter.frames import Frame, collective_in
from rankfilter.write.monitor import threads

Stack = tuple[Frame, ...]  # Outermost first.

_DEEPEST = 100
# In these, a process waits for someone to give it work: a server, a notebook, Ray's worker, or a DataLoader's.
_IDLE = {
    ("/socketserver.py", "serve_forever"),
    ("/socket.py", "accept"),
    ("/asyncio/base_events.py", "run_forever"),
    ("/asyncio/runners.py", "run"),
    ("/uvloop/__init__.py", "run"),
    ("/grpc/_server.py", "wait_for_termination"),
    ("/ray/_private/worker.py", "main_loop"),
    ("/_pyrepl/readline.py", "multiline_input"),
    ("/code.py", "raw_input"),
}
_IDLE_IN_A_CHILD = {("/multiprocessing/queues.py", "get")}
_JOINS = {("/threading.py", "join"), ("/threading.py", "_shutdown")}
_WAITS = {("/threading.py", "wait")}
_POOLS = {("/concurrent/futures/thread.py", "_worker"), ("/multiprocessing/pool.py", "worker")}
_DEBUGGERS = {
    ("/pdb.py", "interaction"),
    ("/pydevd.py", "do_wait_suspend"),
    ("/torch/distributed/__init__.py", "breakpoint"),
    ("/bdb.py", "trace_dispatch"),
}
_RUN_ONCE = {("/primary/run_once.py", "run_once")}

_call = methodcaller("__call__")
# By whether the garbage collector is on: three calls, of which the second reads the frames. `int` does nothing.
_STEPS: Any = {True: (gc.disable, sys._current_frames, gc.enable), False: (int, sys._current_frames, int)}


class Places(NamedTuple):
    main: Stack = ()
    others: tuple[Stack, ...] = ()  # Only those that are in the program's own code, or in a collective.
    at_work: Stack = ()  # The main thread's, unless that only waits for another.
    workers: tuple[int, ...] = ()  # The threads that the main thread has left the work to.
    excuse: str | None = None  # Why a long pause here is no stall: `idle`, `debugger` or `run_once`.


def look(is_child: bool) -> Places:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # Without the GIL, reading a thread's frames can crash.
        return Places()
    stacks = _stacks(is_child)
    main = stacks.pop(threading.main_thread().ident or 0, ())
    others = tuple(stack for stack in stacks.values() if _is_in_a_collective(stack) or any(f.is_users for f in stack))
    is_idle = not main or _waits_in(main, _IDLE | _IDLE_IN_A_CHILD if is_child else _IDLE)
    workers = stacks if is_idle or _waits_in(main, _JOINS) else _pools_awaited_by(main, stacks)
    at_work = max((own for own in workers.values() if own in others), key=_is_in_a_collective, default=main)
    has_no_work = at_work is main and (is_idle or _waits_for_a_server(main, stacks.values()))
    return Places(main, others, at_work, tuple(workers), _excuse((main, *others), at_work, has_no_work))


def _pools_awaited_by(main: Stack, stacks: dict[int, Stack]) -> dict[int, Stack]:
    if not _waits_in(main, _WAITS):
        return {}
    return {ident: stack for ident, stack in stacks.items() if _is_in(stack, _POOLS)}


def _waits_for_a_server(main: Stack, stacks: Iterable[Stack]) -> bool:
    """A server may have a thread of its own, which passes each request to the main thread."""
    waits_in_its_own_code = _is_in(main[-2:], _WAITS) and any(frame.is_users for frame in main[-3:])
    return waits_in_its_own_code and any(_waits_in(stack, _IDLE) for stack in stacks)


def _excuse(stacks: Iterable[Stack], at_work: Stack, has_no_work: bool) -> str | None:
    if any(_is_in(stack, _DEBUGGERS) for stack in stacks):
        return "debugger"
    if _is_in(at_work, _RUN_ONCE):
        return "run_once"
    return "idle" if has_no_work or _waits_in(at_work, _IDLE) else None


def _stacks(is_child: bool) -> dict[int, Stack]:
    # Before Python 3.12, a collection of garbage inside `_current_frames` can deadlock. These calls switch it off and
    # back with no Python code between them, so that no other thread can meanwhile make a choice of its own.
    is_enabled = map(_call, [gc.isenabled])
    steps = chain.from_iterable(map(_STEPS.get, is_enabled))
    _, frames, _ = map(_call, steps)  # The maps are lazy, so all four calls are made here.
    for ident in list(threads.running.values()):
        frames.pop(ident, None)
    return {ident: _stack_of(frame, is_child) for ident, frame in frames.items()}


def _stack_of(frame: FrameType | None, is_child: bool) -> Stack:
    """A forked child has its parent's frames too, which say nothing of it."""
    found: list[Frame] = []
    while frame and len(found) < _DEEPEST:
        code = frame.f_code
        found.append(Frame(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = None if is_child and code.co_name == "_bootstrap" else frame.f_back
    return tuple(reversed(found))


def _is_in_a_collective(stack: Stack) -> bool:
    return collective_in(stack) is not None


def _is_in(frames: Iterable[Frame], functions: set[tuple[str, str]]) -> bool:
    names = {function for _, function in functions}
    named = [frame for frame in frames if frame.function in names]
    return any(
        frame.function == function and frame.file.endswith(file) for frame in named for file, function in functions
    )


def _waits_in(stack: Stack, functions: set[tuple[str, str]]) -> bool:
    """Whether it is in one of these, and that runs none of the program's code and no task of asyncio's."""
    innermost = takewhile(lambda frame: not frame.is_users and frame.function != "_run", reversed(stack))
    return _is_in(innermost, functions)


def calls_wait(stack: Stack) -> bool:
    """`Work.wait` has no frame, so the line that calls it must tell. This may read the source file."""
    return ".wait(" in linecache.getline(stack[-1].file, stack[-1].line)
