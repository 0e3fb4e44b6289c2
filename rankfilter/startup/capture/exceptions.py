"""Exceptions that end a process or a thread: logged once, and not printed again."""

import functools
import inspect
import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stderr
from types import TracebackType
from typing import Any, NoReturn, TypeVar, cast

from rankfilter.identity import programs
from rankfilter.process import lifetime, streams
from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.write import crashes
from rankfilter.write.handlers import ending

Function = TypeVar("Function", bound=Callable[..., Any])

# These are a launcher's report on its workers, laid out for people.
_REPORTS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")

_patches = Patches()  # `log_errors` needs these too.


class log_errors:
    """Logs an exception at once, before any clean-up around it runs, and re-raises it.

    Use it as ``with log_errors():`` or ``@log_errors()``, inside the ``try`` whose ``finally`` cleans up. If the
    exception then ends the process, it isn't logged or printed again. In an async generator, only the ``with`` form
    works.
    """

    def __init__(self, *misuse: NoReturn) -> None:
        if misuse:
            raise TypeError("log_errors takes no arguments; as a decorator, write @log_errors()")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            _install()
            crashes.log(error, logging.ERROR)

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

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        return cast(Function, functools.wraps(function)(wrapper))


def start(patches: Patches) -> None:
    """Log uncaught exceptions."""
    crashes.settings.are_captured = True
    _install()
    patches.add("sys.excepthook", stop)
    # Otherwise Hydra catches the exception, prints it and exits.
    if "HYDRA_FULL_ERROR" not in os.environ:
        after_import(patches, "hydra", lambda hydra: patches.set_variable("HYDRA_FULL_ERROR", "1"))


def stop() -> None:
    crashes.settings.are_captured = False
    _patches.undo()


def _report(error: BaseException) -> bool:
    """Log an uncaught exception if that is switched on. Returns whether the console has shown it."""
    if crashes.settings.are_captured:
        crashes.log(error, logging.CRITICAL, files_only=programs.is_launcher() or type(error).__name__ in _REPORTS)
    return crashes.is_shown(error)


def _install() -> None:
    if _patches:
        return
    _patches.wrap(sys, "excepthook", functools.partial(_our_hook, sys.stderr))
    _patches.wrap(threading, "excepthook", functools.partial(_our_hook, sys.stderr))
    if hasattr(threading, "_make_invoke_excepthook"):
        _patches.wrap(threading, "_make_invoke_excepthook", lambda make: functools.partial(_around_thread_hook, make()))
    after_import(_patches, "multiprocessing.process", _adapt_multiprocessing)


def _crash_in(args: tuple[Any, ...]) -> BaseException | None:
    """The exception among the arguments of either hook, if it ends a thread or the process."""
    if len(args) == 1:  # threading's hook gets them as one object.
        return args[0].exc_value if isinstance(args[0].exc_value, Exception) else None
    return args[1] if isinstance(args[1], BaseException) and not hasattr(sys, "ps1") else None


def _our_hook(stderr: Any, earlier: Any, *args: Any) -> None:
    if (error := _crash_in(args)) is None:
        earlier(*args)
        return

    def show() -> bool:
        # torch's hook swaps stderr for a buffer, to put `[rank3]: ` before each line. That would spoil JSON.
        with redirect_stderr(stderr if type(sys.stderr) is io.StringIO else sys.stderr):
            return _report(error) and not streams.logs_its_input(sys.stderr)

    if not crashes.is_plain(earlier):  # It may mask, send a report or abort the job.
        crashes.run_hook(error, lambda: earlier(*args), show)
    elif not show():
        crashes.print_without_saving(error, lambda: earlier(*args))


def _around_thread_hook(invoke: Any, thread: threading.Thread) -> None:
    error = sys.exc_info()[1]
    is_a_crash = isinstance(error, Exception) and crashes.settings.are_captured
    ending.around(threading.excepthook, error if is_a_crash else None, lambda: invoke(thread))


def _adapt_multiprocessing(process: Any) -> None:
    _patches.wrap(process.BaseProcess, "_bootstrap", _bootstrap)
    if process.parent_process() is not None:  # This child is running already.
        ending.watch_this_child(_patches, _exit_if_shown, process)
        _watch_torch_spawn()


def _exit_if_shown() -> None:
    if _child_failed():
        raise SystemExit(1) from None  # The same status, without the printing.


def _bootstrap(bootstrap: Any, child: Any, *args: Any, **kwargs: Any) -> Any:
    def run_and_report() -> None:
        del child.run
        _watch_torch_spawn()
        try:
            child.run()
        except BaseException:
            _exit_if_shown()
            raise

    if "run" not in vars(child):
        child.run = run_and_report
    return bootstrap(child, *args, **kwargs)


def _watch_torch_spawn() -> None:
    """torch's spawn catches a child's exception, pickles its traceback and calls ``sys.exit``."""

    def exit_and_report(exit: Any, *args: Any) -> None:
        caller = sys._getframe(2)  # Above the wrapper that `Patches` has made.
        if (caller.f_globals.get("__name__"), caller.f_code.co_name) == ("torch.multiprocessing.spawn", "_wrap"):
            _child_failed()
        exit(*args)

    if "torch.multiprocessing.spawn" in sys.modules:
        _patches.wrap(sys, "exit", exit_and_report)


def _child_failed() -> bool:
    """Report the exception that is being handled. Returns whether the console has shown it."""
    error = ending.note_childs_failure()
    return error is not None and _report(error)


def _log_if_missed() -> None:
    if crashes.settings.are_captured and (error := ending.fatal_error()):
        crashes.log(error, logging.CRITICAL, files_only=True)
    elif _patches:  # Before Python 3.12, a child of multiprocessing is still handling its exception.
        _child_failed()


lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_log_if_missed)
