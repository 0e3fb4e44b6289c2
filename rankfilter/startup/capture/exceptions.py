"""Exceptions that end a process or a thread: logged once, and not printed again."""

import functools
import inspect
import io
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from types import TracebackType
from typing import Any, NoReturn, TypeVar, cast

from rankfilter.identity import programs
from rankfilter.process import lifetime, streams
from rankfilter.process.guesses import rewrites_text
from rankfilter.process.imports import after_import
from rankfilter.process.overhear import overhear
from rankfilter.process.patches import Patches
from rankfilter.startup.capture import exits
from rankfilter.startup.signals import handlers_postponed
from rankfilter.write import pipeline
from rankfilter.write.format.values import text_of
from rankfilter.write.handlers import lifecycle
from rankfilter.write.masks import Masks
from rankfilter.write.stamps import stamp_of

Function = TypeVar("Function", bound=Callable[..., Any])

LOGGER = "py.exceptions"
# On an exception: the pid, since it may be pickled to another process, and whether a console showed it.
_LOGGED_IN = "_rankfilter_logged_in"
# These are a launcher's report on its workers, laid out for people.
_REPORTS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")

_patches = Patches()  # `log_errors` needs these too.
_enabled = False
_thread = threading.local()


class log_errors:
    """Logs an exception at once, before any clean-up around it runs, and re-raises it.

    Use it as ``with log_errors():`` or ``@log_errors()``, inside the ``try`` whose ``finally`` cleans up. If the
    exception then ends the process, it isn't logged or printed again.
    """

    def __init__(self, *misuse: NoReturn) -> None:
        if misuse:
            raise TypeError("log_errors takes no arguments; as a decorator, write @log_errors()")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            _install()
            _log(error, logging.ERROR)

    def __call__(self, function: Function) -> Function:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        return cast(
            Function,
            functools.wraps(function)(coroutine if inspect.iscoroutinefunction(function) else wrapper),
        )


def log_caught(error: BaseException, files_only: bool) -> None:
    """Log an exception that has ended a piece of work, though a framework keeps the process alive."""
    _log(error, logging.ERROR, files_only)
    _thread.unshown = None  # It would keep the exception's frames alive, and with them their tensors.


def start(patches: Patches) -> None:
    """Log uncaught exceptions."""
    global _enabled
    _enabled = True
    _install()
    patches.add("sys.excepthook", stop)
    exits.start(patches)
    # Otherwise Hydra catches the exception, prints it and exits.
    if "HYDRA_FULL_ERROR" not in os.environ:
        after_import(patches, "hydra", lambda hydra: patches.set_variable("HYDRA_FULL_ERROR", "1"))


def stop() -> None:
    global _enabled
    _enabled = False
    _patches.undo()


def _record(error: BaseException, level: int, shown_as: str | None) -> logging.LogRecord:
    """`shown_as` is what a hook that masks has printed for the exception."""
    frames = list(traceback.walk_tb(error.__traceback__))
    code, line = (frames[-1][0].f_code, frames[-1][1]) if frames else (None, 0)
    name, text = type(error).__name__, text_of(error)
    title = f"uncaught {name}" if level == logging.CRITICAL else name
    message = ": ".join(filter(None, [title, text.strip().partition("\n")[0]]))
    path, function = (code.co_filename, code.co_name) if code else ("", "")
    info = (type(error), error, error.__traceback__)
    record = logging.root.makeRecord(LOGGER, level, path, line, message, (), info, function)
    if shown_as:
        masks = Masks(record, stamp_of(record), expected=True)
        masks.overheard(shown_as)
        vars(record).update(vars(masks.masked()), exc_info=info)
    return record


def _log(error: BaseException, level: int, files_only: bool = False, shown_as: str | None = None) -> None:
    """Write the exception to the rank's file and then to the console, unless it is there already."""
    try:
        if vars(error).get(_LOGGED_IN, [None])[0] != os.getpid():
            # A DataLoader's signal handler raises when a worker dies, which is now.
            with handlers_postponed(), suppress(Exception):
                _thread.unshown = _record(error, level, shown_as)
                pipeline.submit(_thread.unshown, files_only=True, captured=True)
                lifecycle.note_filed(_thread.unshown)
                vars(error)[_LOGGED_IN] = os.getpid(), False
    except Exception:  # From a signal handler. That is news only to a program that may go on.
        if level < logging.CRITICAL:
            raise
    finally:
        record = getattr(_thread, "unshown", None)
        if not files_only and record and record.exc_info[1] is error:
            _thread.unshown = None
            with suppress(Exception):  # Someone's handler failed. The exception is then printed as usual.
                vars(error)[_LOGGED_IN] = os.getpid(), pipeline.submit(record, captured=True)


def _report(error: BaseException) -> bool:
    """Log an uncaught exception if that is switched on. Returns whether the console has shown it."""
    if _enabled:
        _log(error, logging.CRITICAL, files_only=programs.is_launcher() or type(error).__name__ in _REPORTS)
    return bool(vars(error).get(_LOGGED_IN) == (os.getpid(), True))


def _install() -> None:
    if _patches:
        return
    _patches.wrap(sys, "excepthook", functools.partial(_our_hook, sys.stderr))
    _patches.wrap(threading, "excepthook", functools.partial(_our_hook, sys.stderr))
    if hasattr(threading, "_make_invoke_excepthook"):
        _patches.wrap(threading, "_make_invoke_excepthook", lambda make: functools.partial(_before_thread_hook, make()))
    if not hasattr(sys, "last_traceback"):
        _patches.set_weakly(sys, "last_traceback", _Tripwire())
    after_import(_patches, "multiprocessing.process", _adapt_multiprocessing)


def _crash_in(args: tuple[Any, ...]) -> BaseException | None:
    """The exception among the arguments of either hook, if it ends a thread or the process."""
    if len(args) == 1:
        return args[0].exc_value if isinstance(args[0].exc_value, Exception) else None
    return args[1] if isinstance(args[1], BaseException) and not hasattr(sys, "ps1") else None


def _our_hook(stderr: Any, earlier: Any, *args: Any) -> None:
    if (error := _crash_in(args)) is None or rewrites_text(earlier):
        _file_and_call(earlier, error, earlier, *args)
        return
    # torch's hook swaps stderr for a buffer, to put `[rank3]: ` before each line. That would spoil JSON.
    with redirect_stderr(stderr if type(sys.stderr) is io.StringIO else sys.stderr):
        is_shown = _report(error)
    if not is_shown or streams.logs_its_input(sys.stderr):
        earlier(*args)
    elif earlier not in (sys.__excepthook__, threading.__excepthook__):
        # It may send a report or abort the job, so it runs. But it mustn't print the traceback again.
        held: list[str] = []
        try:
            with overhear(lambda stream, text: stream is not sys.stderr or bool(held.append(text))):  # type: ignore[func-returns-value]
                earlier(*args)
        finally:
            if held and "Traceback" not in "".join(held):
                sys.stderr.write("".join(held))


def _file_and_call(hook: Any, error: BaseException | None, call: Any, *args: Any) -> None:
    """Someone else's hook shows the crash, and may never return. So the file is first, unless the hook masks."""
    if error is None or not _enabled:
        call(*args)
    elif not rewrites_text(hook):
        try:
            _log(error, logging.CRITICAL, files_only=True)
        finally:
            call(*args)
    else:
        heard: list[str] = []

        def listen(stream: Any, text: str) -> bool:
            heard.append(text)
            if re.search(rf"\b{type(error).__name__}: \S", text):  # The traceback has got to its end.
                file()
            return True

        def file() -> None:
            _log(error, logging.CRITICAL, files_only=True, shown_as="".join(heard))

        def end_later(end: Any, *arguments: Any) -> None:
            if arguments[1:] != (0,):  # Signal 0 only asks whether a process is alive.
                file()
            end(*arguments)

        endings = Patches()
        for name in ("_exit", "abort", "kill"):
            endings.wrap(os, name, end_later)
        try:
            with overhear(listen):
                call(*args)
        finally:
            endings.undo()
            file()


def _before_thread_hook(invoke: Any, thread: threading.Thread) -> None:
    error, hook = sys.exc_info()[1], inspect.unwrap(threading.excepthook)
    _file_and_call(hook, error if isinstance(error, Exception) else None, invoke, thread)


class _Tripwire:
    """Stands in ``sys.last_traceback``, which Python replaces just before it looks ``sys.excepthook`` up."""

    def __bool__(self) -> bool:
        return False

    def __del__(self) -> None:
        if sys and type(vars(sys).get("last_traceback")) is TracebackType:
            _patches.wrap(sys, "excepthook", _before_hook)


def _before_hook(hook: Any, *args: Any) -> None:
    _file_and_call(inspect.unwrap(hook), _crash_in(args), hook, *args)


def _adapt_multiprocessing(process: Any) -> None:
    """A child's exceptions never reach sys.excepthook."""
    _patches.wrap(process.BaseProcess, "_bootstrap", _bootstrap)
    if process.parent_process() is None:
        return
    # This child is running already. Asking for its name is the first thing that it does about an exception.
    name = process.BaseProcess.name

    def get_name(child: Any) -> Any:
        if _caller(2) == ("multiprocessing.process", "_bootstrap") and _child_failed():
            raise SystemExit(1)
        return name.fget(child)

    _patches.set(process.BaseProcess, "name", name.getter(get_name))
    _watch_torch_spawn()


def _bootstrap(bootstrap: Any, child: Any, *args: Any, **kwargs: Any) -> Any:
    def run_and_report() -> None:
        del child.run
        _watch_torch_spawn()
        try:
            child.run()
        except BaseException:
            if _child_failed():
                raise SystemExit(1) from None  # The same status, without the printing.
            raise

    if "run" not in vars(child):
        child.run = run_and_report
    return bootstrap(child, *args, **kwargs)


def _watch_torch_spawn() -> None:
    """torch's spawn catches a child's exception, pickles its traceback and calls ``sys.exit``."""

    def exit_and_report(exit: Any, *args: Any) -> None:
        if _caller(3) == ("torch.multiprocessing.spawn", "_wrap"):
            _child_failed()
        exit(*args)

    if "torch.multiprocessing.spawn" in sys.modules:
        _patches.wrap(sys, "exit", exit_and_report)


def _child_failed() -> bool:
    """Report the exception that is being handled. Returns whether the console has shown it."""
    error = sys.exc_info()[1]
    if error is None or isinstance(error, SystemExit):
        return False
    lifecycle.failure = error
    return _report(error)


def _caller(depth: int) -> tuple[object, str]:
    frame = sys._getframe(depth)
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _log_if_missed() -> None:
    if _enabled and (error := lifecycle.fatal_error()):
        _log(error, logging.CRITICAL, files_only=True)
    elif _patches:  # Before Python 3.12, a child of multiprocessing is still handling its exception.
        _child_failed()


lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_log_if_missed)
