"""Lives with the program's signal handlers: they displace no stack dump, and cut no crash's record short."""

import faulthandler
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rankfilter.process.patches import Patches
from rankfilter.write.handlers import answers, stacks


class _Interrupting:
    """The program's handler. faulthandler makes blocked calls restart, which would hold a later signal up."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> Any:
        signal.siginterrupt(number, True)
        return self.handler(number, frame)


@contextmanager
def handlers_postponed() -> Iterator[None]:
    """Inside the block, no Python handler runs but Ctrl-C's. Those that were due run after it."""
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGINT}}
    swapped: dict[int, Any] = {}
    due: dict[int, object] = {}
    with suppress(ValueError):  # Handlers run on the main thread only, and only that may set them.
        for number, handler in handlers.items():
            if callable(handler) and not isinstance(handler, answers.Answerer):
                signal.signal(number, due.__setitem__)
                swapped[number] = handler
    try:
        yield
    finally:
        for number, handler in swapped.items():
            signal.signal(number, handler)
        for number, frame in due.items():
            swapped[number](number, frame)


def keep_the_stack_dump(patches: Patches) -> None:
    """Lightning sets a SIGTERM handler, and torch's `record` enables faulthandler. Either would displace the dump."""
    if os.name != "posix":
        return
    patches.add("the SIGTERM handler, so that the stack is written before it runs", _hand_back)
    patches.wrap(signal, "signal", _set_handler)
    patches.wrap(signal, "getsignal", lambda getsignal, signalnum: _unwrapped(getsignal(signalnum)))
    patches.wrap(faulthandler, "enable", _enable)
    stacks.after_opening.append(_set_handler_again)
    _set_handler_again()


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Interrupting) else handler


def _set_handler(set_handler: Any, signalnum: int, handler: Any) -> Any:
    if signalnum != signal.SIGTERM or not stacks.is_open():
        return _unwrapped(set_handler(signalnum, handler))
    stacks.sigterm.undo()
    try:
        return _unwrapped(set_handler(signalnum, _Interrupting(handler) if callable(handler) else handler))
    finally:
        stacks.watch_sigterm()


def _set_handler_again() -> None:
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        with suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, _unwrapped(handler))


def _hand_back() -> None:
    stacks.after_opening.remove(_set_handler_again)
    if isinstance(signal.getsignal(signal.SIGTERM), _Interrupting):
        stacks.sigterm.undo()
        _set_handler_again()


def _enable(enable: Any, *args: Any, **kwargs: Any) -> None:
    """Only a file of the program's own choice takes the place of ours."""
    if args or "file" in kwargs or not (stacks.crashes and faulthandler.is_enabled()):
        stacks.crashes.undo()
        enable(*args, **kwargs)
