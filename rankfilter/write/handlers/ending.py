"""Learns how the process ends, for the end note. Python passes its exit status to no hook.

* `sys.exit` and the builtin `exit` are wrapped.
* An uncaught exception is in `sys.last_value`, and a child of multiprocessing is asked for its own.
* A program that ran to its end has returned from its outermost frame.

In any other case, as after `raise SystemExit(3)`, the status is hidden.
"""

import logging
import opcode
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from rankfilter.identity import programs
from rankfilter.process import lifetime
from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.write import crashes, own_code


class Ending(NamedTuple):
    status: int | None
    error: BaseException | None = None  # The cause. A SystemExit is one only if it has a text.
    was_caught: bool = False  # The program caught `error`, and chose to exit.
    lines: tuple[tuple[str, int], ...] = ()  # The files and lines of the stack that called `sys.exit`.


_MOST_STEPS_BEFORE_THE_PROGRAM = 100_000  # An embedded Python may never run one.
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")

patches = Patches()
_known: Ending | None = None
_outermost: FrameType | None = None
_child: int | None = None  # The id of the child of multiprocessing whose exception we watch for.


def watch() -> None:
    if not patches:
        patches.wrap(sys, "exit", _exit)
        if quitter := getattr(sys.modules.get("_sitebuiltins"), "Quitter", None):  # The builtins `exit` and `quit`.
            patches.wrap(quitter, "__call__", _exit)
        if not hasattr(sys, "last_traceback"):
            patches.set_weakly(sys, "last_traceback", _Tripwire())
        _find_the_outermost_frame()
    global _child
    process = sys.modules.get("multiprocessing.process")
    if process and process.parent_process() and _child != id(process.current_process()):
        _child = id(process.current_process())
        after_import(patches, "multiprocessing.process", partial(watch_this_child, patches, note_childs_failure))


def how() -> Ending:
    """At exit, how the process is ending."""
    error = sys.exc_info()[1]  # In a child of multiprocessing, it may still be in flight.
    if _known:
        return _known
    if isinstance(error, SystemExit):
        return _by_exit(error.code, error.__context__)
    if error := error or fatal_error():
        return _by_exception(error)
    frame: FrameType | None = sys._getframe()
    while frame and not is_bootstrap(frame):
        frame = frame.f_back
    if frame:
        return Ending(frame.f_locals.get("exitcode", 0) % 256)
    return Ending(0 if _outermost and _has_returned(_outermost) else None)


def _has_returned(frame: FrameType) -> bool:
    """Whether its last step was a return. Otherwise an exception has left it."""
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def fatal_error() -> BaseException | None:
    """At exit, the uncaught exception that ended the process."""
    if _known and not _known.was_caught and not isinstance(_known.error, SystemExit):
        return _known.error
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    # pytest and the prompt also leave exceptions there, which ended nothing.
    return error if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1") else None


def follows_a_signal(ending: Ending) -> bool:
    """Whether the program's own handler for a signal that stops jobs has raised the exception, or called `sys.exit`."""
    frames = walk_tb(ending.error.__traceback__) if ending.error else ()
    lines = {*ending.lines, *((frame.f_code.co_filename, line) for frame, line in frames)}
    handlers = [signal.getsignal(getattr(signal, name)) for name in _STOP_SIGNALS if hasattr(signal, name)]
    for handler in filter(callable, handlers):
        function = getattr(handler, "func", handler)  # It may be a partial, or an object.
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        if code and any((code.co_filename, line) in lines for _, _, line in code.co_lines()):
            return True
    return False


def _by_exception(error: BaseException) -> Ending:
    return Ending(130 if isinstance(error, KeyboardInterrupt) else 1, error)


def _by_exit(code: object, handled: BaseException | None) -> Ending:
    """As Python has it, anything but a number is printed, and means status 1."""
    if not (code is None or isinstance(code, int)):
        return Ending(1, SystemExit(code))
    status = (code or 0) % 256
    return Ending(status, handled, was_caught=True) if status and isinstance(handled, Exception) else Ending(status)


def _exit(exit: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    try:
        exit(*args, **kwargs)
    except SystemExit as error:
        if threading.current_thread() is threading.main_thread():
            lines = tuple((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe()))
            vars(error)["_rankfilter_witness"] = _Witness(_by_exit(error.code, error.__context__)._replace(lines=lines))
        raise


class _Witness:
    """It is freed with its SystemExit. If no code of the program's is running then, nobody has caught that.

    Keeping the exception itself would keep every frame's variables alive, in a program that catches it and goes on.
    """

    def __init__(self, ending: Ending) -> None:
        self._ending = ending

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A pool may pickle the SystemExit.

    def __del__(self) -> None:
        global _known
        if sys and is_bootstrap is not None:  # Otherwise Python is past its exit handlers.
            caller = sys._getframe().f_back
            if caller is None or is_bootstrap(caller):
                _known = _known or self._ending


class _Tripwire:
    """Stands in ``sys.last_traceback``, which Python replaces just before it looks ``sys.excepthook`` up."""

    def __bool__(self) -> bool:
        return False

    def __del__(self) -> None:
        if sys and type(vars(sys).get("last_traceback")) is TracebackType and not hasattr(sys, "ps1"):
            patches.wrap(sys, "excepthook", _around_the_hook)


def _around_the_hook(hook: Any, *args: Any) -> None:
    around(hook, args[1], partial(hook, *args))


def around(hook: Any, error: object, call: Callable[[], object]) -> None:
    """Have `call` run the excepthook, whoever's it is, and see that the rank's file gets the exception."""
    if not isinstance(error, BaseException) or own_code.library_of(crashes.behind_torchs_hook(hook)) == "rankfilter":
        call()
    elif not crashes.is_plain(hook):
        crashes.run_hook(error, call)
    else:
        try:
            if crashes.settings.are_captured:
                crashes.log(error, logging.CRITICAL, files_only=True)
        finally:
            crashes.print_without_saving(error, call)


def _find_the_outermost_frame() -> None:
    """Under `rankfilter run` the program has not begun yet, so its first call is waited for."""
    global _outermost
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    if frame and "importlib" not in str(frame.f_globals.get("__name__")):
        _outermost = frame
    elif sys.getprofile() is None and threading.current_thread() is threading.main_thread():
        sys.setprofile(partial(_await_the_program, iter(range(_MOST_STEPS_BEFORE_THE_PROGRAM, 0, -1))))


def _await_the_program(steps_left: Iterator[int], frame: FrameType, event: str, argument: object) -> None:
    global _outermost
    has_begun = frame.f_globals.get("__name__") == "__main__" or frame.f_code.co_name == "_run_module_as_main"
    if has_begun or not next(steps_left, 0):
        sys.setprofile(None)
        _outermost = frame if has_begun and not frame.f_back else None


def is_bootstrap(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_bootstrap" and frame.f_globals.get("__name__") == "multiprocessing.process"


def watch_this_child(patches: Patches, on_failure: Callable[[], object], process: Any) -> None:
    """A child's exceptions never reach sys.excepthook. Asking for its name is the first thing it does about one."""
    name = process.BaseProcess.name

    def get_name(child: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code is get_name.__code__ and caller.f_back:  # The name is watched twice over.
            caller = caller.f_back
        if is_bootstrap(caller):
            on_failure()
        return name.fget(child)

    patches.set(process.BaseProcess, "name", name.getter(get_name))


def note_childs_failure() -> BaseException | None:
    """Take the exception that is being handled for the one that ends this child of multiprocessing."""
    global _known
    error = sys.exc_info()[1]
    if error is None or isinstance(error, SystemExit):
        return None
    _known = _by_exception(error)
    return error


def _after_fork() -> None:
    global _known
    _known = None


def _let_go() -> None:
    """While we hold the program's frames, its objects would be finalized only after stdout has gone."""
    global _known, _outermost
    if not programs.multiprocessing_parent():  # In a child of multiprocessing, the exit may come again.
        _known = _outermost = None


lifetime.after_fork_in_child.append(_after_fork)
lifetime.at_exit[lifetime.Stage.LETTING_GO].append(_let_go)
