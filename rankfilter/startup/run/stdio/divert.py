"""The rank's side: points its descriptors at spools, starts the relay, and tells that who the rank is."""

import fcntl
import json
import os
import select
import subprocess
import sys
import termios
import time
import traceback
import tty
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rankfilter.identity import programs, ray
from rankfilter.identity.current import whoami
from rankfilter.process import lifetime, marks
from rankfilter.process.descriptors import moved_high
from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches
from rankfilter.process.streams import write_line
from rankfilter.schema import STDERR_LOGGER, STDIO_LOGGER, STDOUT_LOGGER
from rankfilter.startup.capture.progress import is_quiet
from rankfilter.startup.run import helper_programs
from rankfilter.write import routing
from rankfilter.write.handlers import lifecycle, rank_file
from rankfilter.write.stamps import own_origin

# Through a shell that leaves at once, the relay is no child of the rank's, which may wait for any child. A scheduler
# signals every process of a job, and the relay must outlast that.
_SHELL = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU URG; \"$@\" &", "sh"]
_RELAY = "rankfilter.startup.run.stdio.relay"
_STALLED, _LONGEST_WAIT = 3.0, 30.0  # Seconds at exit: without progress, and in all.


@dataclass
class _Stream:
    """Descriptor 1 or 2, or both where they lead to the same place: their order must then be kept."""

    numbers: list[int]
    console: int  # Where they led.
    inlet: int  # Where they lead now: the spool, or a pseudo-terminal in front of it.
    reader: int  # The spool again. The relay shares this one, and keeps its offset at what it has passed on.
    for_relay: list[int]  # The pseudo-terminal's other end and the spool, where there is one.


class _Diversion:
    def __init__(self) -> None:
        self.pid, self._who = os.getpid(), b""
        is_one = os.path.samestat(os.fstat(1), os.fstat(2))
        names = {STDIO_LOGGER: [1, 2]} if is_one else {STDOUT_LOGGER: [1], STDERR_LOGGER: [2]}
        streams = {logger: _new_stream(numbers) for logger, numbers in names.items()}
        self._answers, theirs = map(moved_high, os.pipe())  # It reads as ended once the relay is gone.
        _start_relay(streams, theirs)
        self._streams = list(streams.values())
        self._names = {marks.name_of(stream.inlet) for stream in self._streams}
        marks.relayed |= self._names
        _flush()
        for stream in self._streams:
            for number in stream.numbers:
                os.dup2(stream.inlet, number)
            os.close(stream.inlet)
        with suppress(AttributeError, ValueError):  # Or a line would get its time late, and be lost in an abort.
            sys.__stdout__.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def introduce(self, who: object) -> None:
        if (mark := marks.introduction(who)) != self._who:
            is_first, self._who = not self._who, mark
            self._send(mark)
            if is_first:  # Until it has started, it can't save last words.
                self.wait_for_the_relay()

    def has_lost_its_relay(self) -> bool:
        return self._answer(0) == b""

    def wait_for_the_relay(self) -> None:
        """A scheduler may kill it as soon as the rank has ended, and a shell would show its prompt too early."""
        _flush()
        unanswered, deadline = self._send(marks.FLUSH), time.monotonic() + _LONGEST_WAIT
        while unanswered > 0 and time.monotonic() < deadline:
            before = self._offsets()
            answer = self._answer(_STALLED)
            if answer == b"" or (answer is None and self._offsets() == before):
                break
            unanswered -= len(answer or b"")

    def end(self) -> None:
        """Give the descriptors back. If the relay has died, what it had not passed on is shown as it is."""
        _flush()
        is_lost = self.has_lost_its_relay()
        for stream in self._streams:
            for number in filter(self._is_ours, stream.numbers):
                os.dup2(stream.console, number)
            with open(stream.console, "wb") as console, open(stream.reader, "rb") as rest:
                console.write(marks.MARK.sub(b"", rest.read()).lstrip(b"\0") if is_lost else b"")
        os.close(self._answers)

    def _is_ours(self, number: int) -> bool:
        with suppress(OSError):
            return marks.name_of(number) in self._names
        return False

    def _send(self, mark: bytes) -> int:
        """Returns how many streams took it."""
        numbers = [own[0] for stream in self._streams if (own := list(filter(self._is_ours, stream.numbers)))]
        for number in numbers:
            os.write(number, mark)
        return len(numbers)

    def _answer(self, timeout: float) -> bytes | None:
        poll = select.poll()
        poll.register(self._answers, select.POLLIN)
        return os.read(self._answers, 16) if poll.poll(timeout * 1000) else None

    def _offsets(self) -> list[int]:
        return [os.lseek(stream.reader, 0, os.SEEK_CUR) for stream in self._streams]


def _new_stream(numbers: list[int]) -> _Stream:
    console, first = moved_high(os.dup(numbers[0])), os.memfd_create("rankfilter-stdio")
    # The kernel tells the relay of a write at once, but only of one through a descriptor that was opened by name.
    spool = moved_high(os.open(f"/proc/self/fd/{first}", os.O_WRONLY | os.O_APPEND))
    os.close(first)
    # This lock lasts until the last process has closed its copy of the descriptor, and so tells the relay when to end.
    fcntl.flock(spool, fcntl.LOCK_SH)
    reader = moved_high(os.open(f"/proc/self/fd/{spool}", os.O_RDWR))
    if not os.isatty(console):
        return _Stream(numbers, console, spool, reader, [])
    outer, inner = os.openpty()  # Programs colour their text and draw bars only on a terminal.
    tty.setraw(inner)
    with suppress(OSError):
        fcntl.ioctl(inner, termios.TIOCSWINSZ, fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8)))
    return _Stream(numbers, console, inner, reader, [moved_high(outer), spool])


def _start_relay(streams: dict[str, _Stream], answers: int) -> None:
    descriptors = {logger: [stream.console, stream.reader, *stream.for_relay] for logger, stream in streams.items()}
    variables = {name: value for name, value in os.environ.items() if name != "RANKFILTER_RUN"}
    variables["PYTHONPATH"] = os.pathsep.join(_PATH)
    try:
        subprocess.run(
            [*_SHELL, sys.executable, "-m", _RELAY, str(answers), json.dumps(descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[answers, *(fd for own in descriptors.values() for fd in own)],
            env=variables,
            cwd="/",
            start_new_session=True,  # A launcher kills a rank's whole process group.
            check=True,
        )
    finally:
        for fd in (answers, *(fd for stream in streams.values() for fd in stream.for_relay)):
            os.close(fd)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()  # type: ignore[union-attr]


_PATH = [os.path.abspath(entry) for entry in sys.path if entry]  # Before the program's own folder is on it.
_diversion: _Diversion | None = None
_failed_in = 0  # The pid of the process in which it didn't work.


def start(patches: Patches) -> None:
    """Divert this process's output as soon as it is a rank's own process, or one that may become that."""
    rank_file.after_check.append(_update)
    patches.add("descriptors 1 and 2", _stop)
    patches.wrap(traceback, "print_exception", _print_as_one_error)
    _update()


def _print_as_one_error(print_exception: Any, *args: Any, **kwargs: Any) -> None:
    """The relay couldn't tell the later lines of an exception's text from the next print."""
    with marks.between(marks.BEGIN_ERROR, marks.END_ERROR):
        print_exception(*args, **kwargs)


def _show_the_text_of_exit() -> None:
    """Python has printed it, but it doesn't look like an error."""
    for code in lifecycle.exit_code[:1] if _diversion and _diversion.pid == os.getpid() and is_quiet() else ():
        if isinstance(code, str):
            with suppress(OSError, ValueError):
                write_line(sys.stderr, "".join(f"[rank{whoami().rank}]:{line}\n" for line in code.splitlines()))


def _update() -> None:
    global _diversion, _failed_in
    origin, files = own_origin(), [h for h in routing.root_handlers() if isinstance(h, rank_file.RankFileHandler)]
    if origin["child"] or programs.is_launcher() or ray.is_starting() or not files or _failed_in == os.getpid():
        return
    try:
        if not (_diversion and _diversion.pid == os.getpid()):
            _diversion = _Diversion()
            os.environ[marks.VARIABLE] = " ".join(marks.relayed)
            helper_programs.note_own_outputs()
        elif _diversion.has_lost_its_relay():
            raise OSError("the process that saved it has died")
        _diversion.introduce({"stamps": origin["stamps"], "file": files[0]._settings(origin), "is_quiet": is_quiet()})
    except (OSError, subprocess.SubprocessError) as error:
        _failed_in = os.getpid()
        _end()
        warn(f"--stdio: this process's output is shown, but not kept: {getattr(error, 'strerror', None) or error}")


def _end() -> None:
    global _diversion
    diversion, _diversion = _diversion, None
    if diversion and diversion.pid == os.getpid():
        with suppress(OSError):
            diversion.end()


def _wait() -> None:
    if _diversion and _diversion.pid == os.getpid():
        with suppress(OSError):
            _diversion.wait_for_the_relay()
            if _diversion.has_lost_its_relay():
                _end()


def _stop() -> None:
    rank_file.after_check.remove(_update)
    _wait()
    _end()


lifetime.at_exit[lifetime.Stage.OUTPUT] += [_show_the_text_of_exit, _wait]
