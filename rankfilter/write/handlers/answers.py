"""Makes this process ready to answer `rankfilter stacks`, without a thread or a port.

The command sends a real-time signal, and the process writes its stacks to a file in memory, which the command reads
through /proc. That the file exists tells the command that the signal is safe to send.

A Python handler is always safe, but can't run while the process is blocked in C. faulthandler
can, but may crash a process that is in the middle of a Python call. So the command uses that only when the Python
handler has shown, by its silence, that no Python code is running.
"""

import faulthandler
import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from rankfilter.identity.owner import host_name
from rankfilter.process import dynamo, lifetime
from rankfilter.process.descriptors import file_in_memory
from rankfilter.process.patches import Patches
from rankfilter.schema import ANSWER_FILE, ASK_C, ASK_SIGNALS, ASK_WAITER, END_OF_ANSWER
from rankfilter.write.stamps import Origin


class _AnswerFile:
    def __init__(self) -> None:
        self.fd: int | None = file_in_memory(ANSWER_FILE)
        self._opened = os.fstat(self.fd)
        self.who: dict[str, Any] = {}

    def is_open(self) -> bool:
        """The program may have closed the descriptor."""
        with suppress(OSError):
            return self.fd is not None and os.path.samestat(os.fstat(self.fd), self._opened)
        return False

    def introduce(self, who: dict[str, Any]) -> None:
        """Start the file anew with a line on who this is. A child must not share its parent's, so it is a new file."""
        self.who = who
        if self.fd is not None and self.is_open():
            new = file_in_memory(ANSWER_FILE)
            os.write(new, json.dumps(who).encode() + b"\n")
            os.dup2(new, self.fd, inheritable=False)
            os.close(new)
            self._opened = os.fstat(self.fd)

    def close(self) -> None:
        if self.fd is not None and self.is_open():
            os.close(self.fd)
        self.fd = None


class Answerer:
    """The handler of one signal. If the program sets its own, this one is freed, and the process is no longer asked."""

    def __init__(self, file: _AnswerFile) -> None:
        self._file = file

    @dynamo.keep_out_of
    def __call__(self, number: int, frame: object) -> None:
        try:
            if (fd := self._file.fd) is not None:
                faulthandler.dump_traceback(fd, all_threads=False)
                faulthandler.dump_traceback(fd, all_threads=True)
                os.write(fd, END_OF_ANSWER)
        except OSError:
            pass

    def __del__(self) -> None:
        self._file.close()


_patches = Patches()
_file: _AnswerFile | None = None
_owner: object = None


def get_ready(path: str, stacks_path: str, origin: Origin, owner: object) -> None:
    """From now on, answer as a process of the rank whose file is at `path`."""
    global _file, _owner
    if sys.platform != "linux":
        return
    _owner = owner
    who = {
        "pid": os.getpid(),
        "host": host_name(),
        "file": path,
        "stacks_file": stacks_path,
        "is_child": origin["child"],
    }
    who |= {name: origin["stamps"][name] for name in ("rank", "role")}
    with suppress(AttributeError, OSError, ValueError):  # Only the main thread may set a handler.
        if _file is None and all(signal.getsignal(number) in (signal.SIG_DFL, signal.SIG_IGN) for number in _signals()):
            _file = _set_handlers()
        if _file and _file.who != who:
            _file.introduce(who)


def stop(owner: object) -> None:
    """Hand the signals back, if it is `owner` that wanted them."""
    if owner is _owner:
        _patches.undo()


def _signals() -> list[int]:
    return [signal.SIGRTMIN + own for own in ASK_SIGNALS]


def _set_handlers() -> _AnswerFile:
    file = _AnswerFile()
    for number in _signals():
        signal.signal(number, Answerer(file))
        signal.siginterrupt(number, number == signal.SIGRTMIN + ASK_WAITER)  # Otherwise a blocked call just goes on.
    assert file.fd is not None
    faulthandler.register(signal.SIGRTMIN + ASK_C, file.fd, all_threads=False)
    _patches.add("three real-time signals, for `rankfilter stacks`", _remove_handlers)
    return file


def _remove_handlers(then: signal.Handlers = signal.SIG_DFL) -> None:
    global _file
    if _file:
        _file.close()
        _file = None
    with suppress(ValueError):
        if isinstance(signal.getsignal(signal.SIGRTMIN + ASK_C), Answerer):
            faulthandler.unregister(signal.SIGRTMIN + ASK_C)
        for number in _signals():
            if isinstance(signal.getsignal(number), Answerer):
                signal.signal(number, then)


def _at_exit() -> None:
    """Python is about to remove all handlers, and a question that is on its way would then kill the process."""
    if _file:
        _remove_handlers(signal.SIG_IGN)


def _after_fork() -> None:
    if _file:
        with suppress(OSError):
            _file.introduce({**_file.who, "pid": os.getpid(), "is_child": True})


lifetime.at_exit[lifetime.Stage.LOSSES].append(_at_exit)
lifetime.after_fork_in_child.append(_after_fork)
