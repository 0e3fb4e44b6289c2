"""What Python code writes to stdout and stderr is saved in the rank's file. A quiet rank shows only its errors.

Nothing is hidden unless it is saved. In saving a plain line only the system's errors are caught, since any other
exception may come from the program's signal handler. A traceback or a long line goes through the file's handler, which
catches all.
"""

import logging
import os
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

from rankfilter.process import lifetime, listening, marks, streams, taps
from rankfilter.process.patches import Patches
from rankfilter.schema import STDERR_LOGGER, STDIO_LOGGER, STDOUT_LOGGER
from rankfilter.startup.capture import dialogues
from rankfilter.startup.capture.audience import audience
from rankfilter.startup.printed.keeper import Bars, record_of
from rankfilter.startup.printed.sorter import Entry, Sorter
from rankfilter.write import destinations, gate
from rankfilter.write.handlers import rank_file
from rankfilter.write.monitor import threads, watch
from rankfilter.write.own_records import for_any_format
from rankfilter.write.stamps import in_flight

AS_RECORDS_LOGGER = "py.stdout"

# What these modules write is a record already. Ray's driver passes its workers' consoles on.
_LOGGING_MODULES = {"logging", "ray._private.worker"}
_BARS_MODULE = "tqdm.utils"
_LOOKS_TO_WAIT = 2  # Of the monitor's, before a line without an end is saved as it is.

_streams: list["_Stream"] = []
_bars = Bars()
_printing_a_traceback: set[int] = set()  # Threads.


def start(patches: Patches, as_records: bool) -> None:
    """With `as_records`, the lines on stdout go through the filter to the console's handler, as logged ones do."""
    for tap in taps.use(patches, go_below_others=True):
        _streams.append(stream := _Stream(tap, as_records and tap.number == 1))
        tap.take, tap.before_a_flush = stream.write, stream.flush
    patches.add("the saving of prints", _stop)
    patches.wrap(traceback, "print_exception", _print_as_one_error)
    dialogues.start(patches, _show_the_question, _end_the_question)


class _Writer(Sorter):
    """One thread's text on one stream. Who gets a line is settled when it begins."""

    def __init__(self, logger: str) -> None:
        super().__init__(logger, sees_each_write=True)
        self.audience = audience()
        self.is_held_back = False  # Otherwise the text goes out as it is.
        self.least_level = logging.ERROR  # From which a line that was held back is shown after all.
        self.idle_looks = 0
        lifetime.watch_childs_exit()


class _Stream:
    def __init__(self, tap: taps.Tap, as_records: bool) -> None:
        self.tap, self._as_records = tap, as_records
        self.writers: dict[int, _Writer] = {}  # By thread. Whoever uses one takes it out, which spares a lock.
        self._logger = STDOUT_LOGGER if tap.number == 1 else STDERR_LOGGER
        self._last_hidden: list[Entry] = []
        self._place = marks.name_of(tap.number)
        self._may_be_data = tap.number == 1 and not os.isatty(1) and self._place != marks.name_of(2)

    def write(self, text: str) -> int:
        thread = get_ident()
        if not isinstance(text, str) or in_flight.trip or thread in listening.listeners:
            return self.pass_on(text)
        if streams.writing and streams.is_writing_on(thread):
            return self.pass_on(text)
        writer = self.writers.pop(thread, None) or _Writer(self._logger)
        try:
            if writer.is_held_back and writer.unfinished and text != "\n" and self._has_moved(writer):
                self.keep(writer.finish(), writer)
            is_a_print = writer.unfinished or self._begin_a_line(writer)
            if is_a_print and (entries := writer.take(text, thread in _printing_a_traceback)):
                self.keep(entries, writer)
        finally:
            writer.idle_looks, self.writers[thread] = 0, writer
        if is_a_print and writer.is_held_back:
            return len(text)
        return self.pass_on(text) if marks.relayed else self.tap.pass_on(text)

    def flush(self) -> None:
        if not (writer := self.writers.pop(get_ident(), None)):
            return
        try:
            if writer.unfinished and (entries := writer.flush()):
                self.keep(entries, writer)
        finally:
            self.writers[get_ident()] = writer
        if not (writer.unfinished and writer.is_held_back):
            return
        if writer.logger != AS_RECORDS_LOGGER and writer.has_begun_an_error():
            self.show_the_unfinished_line(writer.audience.keeper.label)
        elif writer.logger == AS_RECORDS_LOGGER and os.isatty(0) and os.isatty(1):  # It may be a question.
            self.show_the_unfinished_line()

    def pass_on(self, text: str) -> int:
        if not (marks.relayed and isinstance(text, str) and marks.is_relayed(self.tap.number)):
            return self.tap.pass_on(text)
        self.tap.pass_on(f"{marks.BEGIN_TEXT}{text}{marks.END_TEXT}")
        return len(text)

    def keep(self, entries: list[Entry], writer: _Writer) -> None:
        """Save the entries, and show those that the console needs."""
        entries, keeper = _bars.thinned(entries), writer.audience.keeper
        if writer.logger == AS_RECORDS_LOGGER:
            _submit(entries)
            return
        is_saved = keeper.save(entries)
        if not (writer.is_held_back and entries):
            return
        text = keeper.labelled(entries, writer.least_level if is_saved else logging.INFO)
        self._last_hidden = [] if text else entries[-1:]
        if text:
            self._show(text)

    def _show(self, text: str) -> None:
        with suppress(BrokenPipeError, ValueError):  # The print itself might not have reached the descriptor.
            self.pass_on(text)
            self.tap.flush()

    def show_the_last_line(self) -> None:
        entries, self._last_hidden = self._last_hidden, []
        self._show(audience().keeper.labelled(entries, logging.INFO))

    def finish(self, thread: int) -> None:
        if writer := self.writers.pop(thread, None):
            self.keep(writer.finish(), writer)

    def show_the_unfinished_line(self, label: str = "") -> None:
        """Its rest then goes out as it comes."""
        if (writer := self.writers.get(get_ident())) and writer.is_held_back and writer.unfinished:
            self._show(label + writer.unfinished)
            writer.is_held_back, self._last_hidden = False, []
            if writer.logger == AS_RECORDS_LOGGER:
                writer.unfinished = ""

    def _begin_a_line(self, writer: _Writer) -> bool:
        """Settle who gets it. Returns False if it is no print."""
        try:
            module = sys._getframe(3).f_globals.get("__name__")  # Above the tap.
        except ValueError:  # Python itself is writing.
            module = None
        if module in _LOGGING_MODULES:
            return False
        writer.audience = now = audience()
        writer.logger = STDIO_LOGGER if marks.relayed and _are_one_relayed_stream() else self._logger
        writer.is_held_back = False
        if not (now.least_level or self._as_records) or now.is_launcher or dialogues.is_under_way():
            return True
        if self._as_records and module != _BARS_MODULE:
            writer.logger = AS_RECORDS_LOGGER
            writer.is_held_back = destinations.has_console(logging.INFO)
        elif now.least_level and self._is_the_console():
            is_last_word = self.tap.number == 2 and _is_at_the_exit(module)
            writer.is_held_back, writer.least_level = True, logging.INFO if is_last_word else now.least_level
        return True

    def _is_the_console(self) -> bool:
        if marks.relayed and marks.is_relayed(self.tap.number):
            return True
        return not self._may_be_data and marks.name_of(self.tap.number) == self._place

    def _has_moved(self, writer: _Writer) -> bool:
        """The program may point the descriptor at a file of its own, even in the middle of a line, as pytest does."""
        return writer.logger != AS_RECORDS_LOGGER and not self._is_the_console()


def save_unshown(sorter: Sorter, text: str) -> None:
    """For a bar on a quiet rank, which draws on no stream."""
    if _streams:
        audience().keeper.save(_bars.thinned(sorter.take(text) + sorter.flush()))


def _submit(entries: list[Entry]) -> None:
    """Past the logger's level: at WARNING, a program still means its prints to be seen."""
    for entry in entries:
        if entry[0] == AS_RECORDS_LOGGER:
            gate.submit(for_any_format(record_of(entry)), captured=True)
        else:
            audience().keeper.save([entry])


def _are_one_relayed_stream() -> bool:
    return marks.is_relayed(1) and marks.name_of(1) == marks.name_of(2)


def _is_at_the_exit(module: object) -> bool:
    """The text of `sys.exit("...")` needn't look like an error. It is written when the program's code has returned."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    is_running = frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return module == "multiprocessing.process" or (not is_running and get_ident() == threading.main_thread().ident)


def _print_as_one_error(print_exception: Any, *args: Any, **kwargs: Any) -> None:
    """It writes line by line, and a chain of exceptions would fall apart."""
    _printing_a_traceback.add(thread := get_ident())
    try:
        print_exception(*args, **kwargs)
    finally:
        _printing_a_traceback.discard(thread)
        for stream in _streams:
            if thread in stream.writers and not stream.writers[thread].unfinished:
                stream.finish(thread)


def _show_the_question(has_a_prompt: bool) -> None:
    for stream in _streams:
        stream.show_the_unfinished_line()
        if not has_a_prompt and stream.tap.number == 1 and os.isatty(0):
            stream.show_the_last_line()


def _end_the_question() -> None:
    """The answer's newline has ended its line."""
    for stream in _streams:
        stream.finish(get_ident())


def _save_what_waits() -> None:
    """The monitor calls this, so that the file of a rank that hangs has its last words and its bar."""
    for stream in _streams:
        for thread, writer in list(stream.writers.items()):
            writer.idle_looks += 1
            if writer.idle_looks > _LOOKS_TO_WAIT and writer.is_waiting():
                threads.spawn(partial(stream.finish, thread))
            elif writer.idle_looks > _LOOKS_TO_WAIT:
                stream.writers.pop(thread, None)
    if _bars.is_due():
        threads.spawn(partial(_submit, _bars.release()))


def _finish() -> None:
    for stream in _streams:
        for thread in list(stream.writers):
            stream.finish(thread)
    _save_the_bar()


def _save_the_bar() -> None:
    _submit(_bars.release())


def _stop() -> None:
    _finish()
    while _streams:
        _streams.pop().tap.let_all_pass()


def _after_fork() -> None:
    """What waits is the parent's to save."""
    _bars.held.clear()
    for stream in _streams:
        stream.writers.clear()


rank_file.before_an_error.append(_save_the_bar)  # After the error, it would look like work that went on.
watch.at_each_look.append(_save_what_waits)
watch.before_an_abort.insert(0, _finish)
lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_finish)
lifetime.at_exit[lifetime.Stage.OUTPUT].append(_stop)
lifetime.after_fork_in_child.append(_after_fork)
