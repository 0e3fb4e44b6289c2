"""The rank's side: points its descriptors at pipes, keeps a relay running, and tells that who the rank is."""

import fcntl
import json
import os
import select
import subprocess
import sys
import threading
import time
import tty
from contextlib import suppress
from typing import Any, NamedTuple

from rankfilter.identity import ray
from rankfilter.process import lifetime, marks
from rankfilter.process.descriptors import copy_window_size, moved_high
from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches
from rankfilter.process.pipe import READER_PATIENCE
from rankfilter.schema import STDERR_LOGGER, STDIO_LOGGER, STDOUT_LOGGER
from rankfilter.signs import secrets
from rankfilter.startup.capture.audience import Audience, audience
from rankfilter.startup.run import SETTINGS, helper_programs
from rankfilter.write.handlers import rank_file
from rankfilter.write.monitor import threads, watch

# Through a shell that leaves at once, the relay is no child of the rank's, which may wait for any child. A scheduler
# signals every process of a job, and the relay must outlast that.
_SHELL = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU URG; \"$@\" &", "sh"]
_RELAY = "rankfilter.startup.run.stdio.relay"
_PATH = [os.path.abspath(entry) for entry in sys.path if entry]  # Before the program's own folder is on it.
_PIPE_BYTES = 1 << 18
_MOST_RELAYS = 5


class _Stream(NamedTuple):
    """Descriptor 1 or 2, or both where they lead to the same place: their order must then be kept."""

    logger: str
    numbers: list[int]
    console: int  # Where they led.
    reader: int  # The relay's end of the pipe. While we hold it too, a write never fails for lack of a relay.
    name: str | None  # Of the end at which they now point.

    def diverted(self) -> list[int]:
        return [number for number in self.numbers if marks.name_of(number) == self.name]


class _Diversion:
    def __init__(self, who: dict[str, Any]) -> None:
        self._who = who
        self._relays_started = 0
        self._answers = -1  # The descriptor on which the relay answers each FLUSH with one byte.
        self.streams: list[_Stream] = []
        is_one = marks.name_of(1) == marks.name_of(2)
        _flush()
        try:
            if is_one:
                self.streams.append(_divert(STDIO_LOGGER, [1, 2]))
            else:
                self.streams.append(_divert(STDOUT_LOGGER, [1]))
                self.streams.append(_divert(STDERR_LOGGER, [2]))
            self._start_a_relay()
        except BaseException:
            self.end()
            raise
        marks.relayed.update(stream.name for stream in self.streams if stream.name)
        with suppress(AttributeError, ValueError):  # Or a subprocess's line would overtake an earlier print.
            sys.__stdout__.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        self.wait_for_the_relay()  # Until it has started, a container could end before last words are saved.

    def needs_care(self) -> bool:
        return any(map(_has_no_writers, [self._answers, *(stream.reader for stream in self.streams)]))

    def take_care(self) -> None:
        """Let go of a console that the program has closed, and replace a relay that was killed."""
        for stream in [stream for stream in self.streams if _has_no_writers(stream.reader)]:
            self.streams.remove(stream)
            _close(stream.console, stream.reader)
        if self.streams and _has_no_writers(self._answers):
            self._start_a_relay()

    def introduce(self, who: dict[str, Any]) -> None:
        if who != self._who:
            self._who = who
            self._send(marks.introduction(who))

    def wait_for_the_relay(self) -> None:
        """A scheduler may kill it as soon as the rank has ended, and a shell would show its prompt too early."""
        _flush()
        unanswered, deadline = self._send(marks.FLUSH), time.monotonic() + READER_PATIENCE
        while unanswered > 0 and _events(self._answers, deadline - time.monotonic()) & select.POLLIN:
            answers = os.read(self._answers, 16)
            if not answers:  # The relay is gone.
                break
            unanswered -= len(answers)

    def end(self) -> None:
        """Give the descriptors back."""
        for stream in self.streams:
            for number in stream.diverted():
                os.dup2(stream.console, number)
        self.let_go()

    def let_go(self) -> None:
        _close(self._answers, *(fd for stream in self.streams for fd in (stream.console, stream.reader)))
        self.streams, self._answers = [], -1

    def _send(self, mark: bytes) -> int:
        """Returns how many streams took it."""
        numbers = [diverted[0] for stream in self.streams if (diverted := stream.diverted())]
        for number in numbers:
            os.write(number, mark)
        return len(numbers)

    def _start_a_relay(self) -> None:
        self._relays_started += 1
        if self._relays_started > _MOST_RELAYS:
            raise OSError("the process that saves it keeps dying")
        _close(self._answers)
        self._answers, theirs = map(moved_high, os.pipe())  # It has no writers once the relay is gone.
        descriptors = {stream.logger: [stream.reader, stream.console] for stream in self.streams}
        variables = {name: value for name, value in os.environ.items() if name != SETTINGS}
        try:
            subprocess.run(
                [*_SHELL, sys.executable, "-m", _RELAY, str(theirs), json.dumps(descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs, *(fd for pair in descriptors.values() for fd in pair)],
                env=variables | {"PYTHONPATH": os.pathsep.join(_PATH), marks.WHO: json.dumps(self._who)},
                cwd="/",
                start_new_session=True,  # A launcher kills a rank's whole process group.
                check=True,
            )
        finally:
            os.close(theirs)


def _divert(logger: str, numbers: list[int]) -> _Stream:
    console = moved_high(os.dup(numbers[0]))
    if os.isatty(console):  # Programs colour their text and draw bars only on a terminal.
        reader, inlet = os.openpty()
        tty.setraw(inlet)
        copy_window_size(console, inlet)
    else:
        reader, inlet = os.pipe()
        with suppress(AttributeError, OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    stream = _Stream(logger, numbers, console, moved_high(reader), marks.name_of(inlet))
    for number in numbers:
        os.dup2(inlet, number)
    os.close(inlet)
    return stream


def _events(fd: int, seconds: float) -> int:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return next((events for _, events in poll.poll(max(0, seconds) * 1000)), 0)


def _has_no_writers(fd: int) -> bool:
    return bool(_events(fd, 0) & select.POLLHUP)


def _close(*descriptors: int) -> None:
    for fd in descriptors:
        with suppress(OSError):
            os.close(fd)


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()  # type: ignore[union-attr]


_diversion: _Diversion | None = None
_is_on = _has_failed = False
_busy = threading.Lock()


def start(patches: Patches) -> None:
    """Divert this process's output as soon as it is a rank's own process, or one that may become that."""
    global _is_on
    _is_on = True
    patches.add("descriptors 1 and 2", _stop)
    patches.wrap(type(os.environ), "__setitem__", _set_a_variable)
    _update()


def _set_a_variable(set_it: Any, *args: Any) -> None:
    """It may be a secret, which the relay must know before a subprocess prints it."""
    set_it(*args)
    if _diversion:
        _update()


def _who(now: Audience) -> dict[str, Any]:
    patterns = [[pattern.pattern, pattern.flags] for pattern in secrets.user_patterns()]
    file = now.keeper.files[0]._settings(now.keeper.origin)
    who = {"stamps": now.keeper.origin["stamps"], "file": file, "least_level": now.least_level}
    return who | {"mask": patterns, "secrets": secrets.values()}


def _update() -> None:
    global _diversion, _has_failed
    if not _is_on or _has_failed or ray.is_starting() or not _busy.acquire(blocking=False):
        return
    try:
        if (now := audience()).keeper.origin["child"] or not now.keeper.files:
            return
        if _diversion:
            _diversion.take_care()
            _diversion.introduce(_who(now))
        else:
            _diversion = _Diversion(_who(now))
            os.environ[marks.VARIABLE] = " ".join(marks.relayed)
            helper_programs.note_own_outputs()
    except (OSError, subprocess.SubprocessError) as error:
        _has_failed = True
        _end()
        warn(f"--stdio: output from C++ and subprocesses is shown, but not saved: {error}")
    finally:
        _busy.release()


def _look() -> None:
    if (diversion := _diversion) and diversion.streams and not _busy.locked() and diversion.needs_care():
        threads.spawn(_update)


def _wait() -> None:
    if _diversion and _diversion.streams:
        _update()
    if _diversion and _diversion.streams:
        with suppress(OSError):
            _diversion.wait_for_the_relay()


def _end() -> None:
    global _diversion
    diversion, _diversion = _diversion, None
    if diversion:
        with suppress(OSError):
            diversion.end()


def _stop() -> None:
    global _is_on
    _wait()
    _is_on = False
    _end()


def _after_fork() -> None:
    """A daemon that closes its own streams must not hold the console through ours."""
    global _busy, _diversion, _has_failed
    if _diversion:
        _diversion.let_go()
    _busy, _diversion, _has_failed = threading.Lock(), None, False


rank_file.after_check.append(_update)
watch.at_each_look.append(_look)
lifetime.at_exit[lifetime.Stage.OUTPUT].append(_wait)
lifetime.after_fork_in_child.append(_after_fork)
