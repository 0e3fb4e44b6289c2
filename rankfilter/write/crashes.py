"""An exception that ends a process, a thread or a piece of work, as a record.

An excepthook of the program's own may mask it, or may never return. So a note with only the frames and the type goes
to the rank's file first. Then the hook runs, and the file gets the traceback whole or as the hook has shown it.
"""

import inspect
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from rankfilter.process import listening
from rankfilter.write import destinations, gate, own_code
from rankfilter.write.format.fields import fields_of
from rankfilter.write.format.values import text_of
from rankfilter.write.lines import Line, Texts, frames_and_type
from rankfilter.write.masking import Masks
from rankfilter.write.own_records import own_record
from rankfilter.write.stamps import stamp_of, uncounted_stamp_of

LOGGER = "py.exceptions"
# Attributes on an exception. These two hold the pid, since it may be pickled to another process.
_FILED_BY, _SHOWN_BY = "_rankfilter_filed_by", "_rankfilter_shown_by"
_HOOKS_VERSION = "_rankfilter_hooks_version"  # The traceback as the program's hook has shown it.
_PLAIN_HOOKS = ("builtins", "sys", "threading", "_thread", "rich")  # These show an exception whole, and nothing else.

after_filing: list[Callable[[BaseException], object]] = []
_thread = threading.local()


@dataclass
class Settings:
    are_captured: bool = False  # Each crash is a record, and not only where the end note might come too late.


settings = Settings()


def _record_of(error: BaseException, level: int) -> logging.LogRecord:
    """If a hook has shown it otherwise, that version takes the traceback's place."""
    path, line, function = "", 0, ""
    if frames := list(traceback.walk_tb(error.__traceback__)):
        frame, line = frames[-1]
        path, function = frame.f_code.co_filename, frame.f_code.co_name
    info = (type(error), error, error.__traceback__)
    name, text, trace = type(error).__name__, text_of(error), vars(error).get(_HOOKS_VERSION)
    if trace is not None:
        text = trace.rpartition(f"{name}: ")[2] if f"{name}: " in trace else ""
    title = f"uncaught {name}" if level == logging.CRITICAL else name
    message = ": ".join(filter(None, [title, text.strip().partition("\n")[0]]))
    record = logging.root.makeRecord(LOGGER, level, path, line, message, (), info, function)
    stamp_of(record).setdefault("exception", (name, ""))  # A record factory may have taken the exception away.
    if trace is not None:
        record.exc_info, record.exc_text = None, trace
        if trace.endswith(f"\n{name}"):
            record.withheld = ["exc_message"]
        else:
            record.as_shown = True
    return record


def is_filed(error: BaseException) -> bool:
    return vars(error).get(_FILED_BY) == os.getpid()


def is_shown(error: BaseException) -> bool:
    return vars(error).get(_SHOWN_BY) == os.getpid()


def log(error: BaseException, level: int, files_only: bool = False) -> None:
    """Write the exception to the rank's file and then to the console, unless it is there already."""
    try:
        if not is_filed(error):
            # A DataLoader's signal handler raises when a worker dies, which is now.
            with signal_handlers_postponed(), suppress(Exception):
                _thread.unshown = error, _record_of(error, level)
                gate.submit(_thread.unshown[1], to_others=False, captured=True)
                vars(error)[_FILED_BY] = os.getpid()
            for action in after_filing:
                action(error)
    except Exception:  # From a signal handler. That is news only to a program that may go on.
        if level < logging.CRITICAL:
            raise
    finally:
        unshown, record = getattr(_thread, "unshown", (None, None))
        if record and unshown is error and not files_only:
            forget()
            with suppress(Exception):  # Someone's handler failed. The exception is then printed as usual.
                if gate.submit(record, to_files=False, captured=True):
                    vars(error)[_SHOWN_BY] = os.getpid()


def forget() -> None:
    """The last record would keep its exception's frames alive, and with them their tensors."""
    vars(_thread).pop("unshown", None)


def fields_for_a_note(error: BaseException, was_caught: bool) -> dict[str, Any]:
    """Its `exc_type`, `exc_message` and `exc_info`, as the program's masks allow, and the marks that say so.

    Python prints an exception that nobody caught. One that was caught may have been meant for any logger's masks.
    """
    record = _record_of(error, logging.CRITICAL)
    masks = Masks(record, stamp_of(record))
    named = [own for own in list(logging.root.manager.loggerDict.values()) if isinstance(own, logging.Logger)]
    loggers = [logging.root, *named] if was_caught else []
    masks.is_blind = any(own_code.in_filter(rule) for logger in loggers for rule in logger.filters)
    for handler in {*destinations.root_handlers(), *(handler for logger in loggers for handler in logger.handlers)}:
        masks.is_blind |= masks.consult(handler, record) and was_caught
    masked = masks.masked()
    _, _, fields = fields_of(masked, uncounted_stamp_of(masked), logging.Formatter(), {})
    fields |= {name: value for name, value in vars(masked).items() if name in ("as_shown", "withheld")}
    if masks.is_blind:
        fields["withheld"] = ["exc_message"]
    return fields


def behind_torchs_hook(hook: Any) -> Any:
    """torch's hook only puts `[rank3]: ` before each line of the one that it has replaced."""
    if getattr(hook, "__name__", "") == "_distributed_excepthook":
        return behind_torchs_hook(inspect.getclosurevars(hook).nonlocals.get("old_hook"))
    return hook


def is_plain(hook: Any) -> bool:
    return hook is not None and own_code.library_of(behind_torchs_hook(hook)) in _PLAIN_HOOKS


def print_without_saving(error: BaseException, call: Callable[[], object]) -> None:
    """Run a plain hook. If the rank's file has the exception, what that prints is not saved as a print too."""
    with listening.listen(None) if is_filed(error) else nullcontext():
        call()


def run_hook(error: BaseException, call: Callable[[], object], show_instead: Callable[[], bool] | None = None) -> None:
    """Run a hook of the program's own, and file the exception as that shows it.

    With `show_instead`, its output is held back as long as it is just Python's traceback. That is then called.
    """
    if is_filed(error) and show_instead is None:
        call()
        return
    logged = Texts(own_record(logging.CRITICAL, "", exc_info=(type(error), error, error.__traceback__)))
    heard: list[str] = []
    held: list[str] = []
    has_masked = False

    def hear(stream: Any, text: str) -> bool:
        nonlocal show_instead
        heard.append(text)
        if show_instead and stream is sys.stderr:
            held.append(text)
            so_far, standard = "".join(held), logged.trace + "\n"
            if so_far == standard and show_instead():
                held.clear()
                show_instead = None
            elif so_far == standard or not standard.startswith(so_far):
                show_instead = None
                release()
            return False
        has_reached_the_end = logged.trace[-100:] in "".join(heard[-50:])  # This spares most writes the full check.
        if has_reached_the_end and line().holds(logged.trace):
            file()
        return True

    def release() -> None:
        if held:
            sys.stderr.write("".join(held))
            held.clear()

    def note_logged(record: Any) -> None:
        nonlocal has_masked
        texts = Texts(record)
        heard.append(f"{texts.message}\n{texts.trace}\n")
        has_masked |= hasattr(record, "as_shown") or hasattr(record, "withheld")

    def line() -> Line:
        return Line(None, logged, re.sub(r"(?m)^\[rank\d+\]: ", "", "".join(heard)))

    def file() -> None:
        release()
        if not is_filed(error) and not (shown := line()).holds(logged.trace):
            vars(error)[_HOOKS_VERSION] = shown.trace(logged) or (frames_and_type(logged) if has_masked else None)
        log(error, logging.CRITICAL, files_only=True)

    if not is_filed(error):
        with suppress(Exception):
            _note_the_frames(error, frames_and_type(logged))
    try:
        listener = listening.Listener(hear, file, note_logged)
        with listening.listen(listener, own_code.audible_streams()):
            call()
    finally:
        is_silent = not heard
        file()
        if show_instead and is_silent:
            show_instead()


def _note_the_frames(error: BaseException, frames: str) -> None:
    note = own_record(logging.INFO, f"rank is crashing with {type(error).__name__}", lifecycle="crash")
    note.exc_text, note.withheld = frames, ["exc_message"]
    stamp_of(note)["exception"] = (type(error).__name__, "")
    for handler in filter(destinations.is_rank_file, destinations.rank_files()):
        handler.emit(note)


@contextmanager
def signal_handlers_postponed() -> Iterator[None]:
    """Inside the block, no Python handler runs but Ctrl-C's. Those that were due run after it."""
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGINT}}
    swapped: dict[int, Any] = {}
    due: dict[int, object] = {}
    with suppress(ValueError):  # Handlers run on the main thread only, and only that may set them.
        for number, handler in handlers.items():
            if callable(handler):
                signal.signal(number, due.__setitem__)
                swapped[number] = handler
    try:
        yield
    finally:
        for number, handler in swapped.items():
            signal.signal(number, handler)
        for number, frame in due.items():
            swapped[number](number, frame)
