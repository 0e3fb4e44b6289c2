"""One record's way through handlers that run the program's code.

The program's handlers run as they would without us: in order, and each filter once. We note what they show, and write
our own lines as soon as no handler is left that may mask the record, since a later one may end the process.
"""

import io
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from rankfilter.process import marks
from rankfilter.process.guesses import changes_a_record
from rankfilter.process.overhear import overhear
from rankfilter.process.streams import is_standard_stream, write_line
from rankfilter.write import kinds, queues, routing
from rankfilter.write.filter.backlog import Entries
from rankfilter.write.frames import as_logging_frame
from rankfilter.write.handlers.base import OwnHandler
from rankfilter.write.masks import Masks, text_by
from rankfilter.write.stamps import STAMP, copy_of, flat_values, in_flight, stamp_of


class Delivery:
    """`kept` is the filter's answer. `bystanders` don't get the record, but their masks count."""

    def __init__(
        self,
        record: logging.LogRecord,
        handlers: Sequence[logging.Handler],
        kept: bool,
        bystanders: Sequence[logging.Handler] = (),
        levels_count: bool = True,
    ) -> None:
        self.record, self.stamp = record, stamp_of(record)
        self.shown = False  # On some console.
        self.running: logging.Handler | None = None
        self._handlers, self._kept, self._bystanders, self._levels_count = handlers, kept, bystanders, levels_count
        self._consoles = routing.consoles()
        self._ours = [handler for handler in handlers if kinds.is_ours(handler) or handler in self._consoles]
        self._unwritten = sorted(self._ours, key=kinds.is_exempt, reverse=True)  # Files first: a console may block.
        self._unheard = list(filter(kinds.may_mask, handlers))
        self.masks = Masks(record, self.stamp, expected=bool(self._unheard or bystanders))
        self.masks.traceback_is_public = bool(bystanders)  # Without us, Python itself would have printed it.
        self.was_filtered_out = False  # By a filter of the program's, on a console.
        self._answers: dict[int, logging.LogRecord | None] = {}  # By handler: the record that its filters let through.
        self._streams: list[Any] = []  # Those that have the line already.
        self._was_refused = False  # By a console of the program's.
        self._backlog: dict[str, object] = {}

    @as_logging_frame
    def run(self) -> logging.LogRecord:
        """Returns the record with the program's masks on it."""
        attributes = vars(self.record)  # The program's formatters may print them all.
        attributes.pop(STAMP, None)
        if routing.managed.under_run and isinstance(attributes.get("backlog"), Entries):
            self._backlog["backlog"] = attributes.pop("backlog")
        outer, in_flight.delivery = in_flight.delivery, self
        try:
            for handler in self._bystanders:
                self.masks.rehearse(handler)
            self._write_ours()
            for handler in self._handlers:
                if self.speaks(handler) or handler in self._unheard:
                    self.running = handler
                    self._visit(handler)
                    self._note_heard(handler, has_returned=True)
        finally:
            in_flight.delivery = outer
            self._write_ours(is_last_chance=True)
            attributes.update(self._backlog)
        return self.masks.masked()

    def speaks(self, handler: logging.Handler) -> bool:
        """A queue that we can follow takes every record, and the filter's answer counts behind it."""
        return self._kept or kinds.is_exempt(handler) or queues.can_follow(handler)

    @as_logging_frame
    def _visit(self, handler: logging.Handler) -> None:
        if (record := self._filtered(handler)) is None:
            if handler not in self._ours and kinds.writes_to_the_console(handler):
                self._was_refused = True
                self.was_filtered_out |= self.record.levelno >= handler.level
            return
        self.masks.traceback_is_public |= bool(record.exc_info) and isinstance(handler, logging.FileHandler)
        if handler in self._ours:
            self.masks.read(handler, record)
        elif (stream := kinds.console_stream(handler)) is not None and self._takes_our_format():
            self.write(handler, record, stream)
        elif queues.can_follow(handler):
            self._enqueue(handler, record)
        elif kinds.can_be_muted(handler) or (isinstance(handler, logging.StreamHandler) and self.speaks(handler)):
            self._emit(handler, record)
        elif kinds.forwards(handler):
            handler.emit(record)
        else:  # We won't see its text.
            self.masks.rehearse(handler, record, with_filters=kinds.has_own_handle(handler))
            self._note_heard(handler)
            if self.speaks(handler):
                given = vars(copy := self._copy_for(handler, record)).copy()
                self._emit(handler, copy)
                # The next handler sees what this one has set, as it would on the record itself.
                vars(record).update({k: v for k, v in vars(copy).items() if k not in given or given[k] is not v})

    def _filtered(self, handler: logging.Handler) -> logging.LogRecord | None:
        """The record as the handler's level and filters let it through, or None. They are asked only once."""
        if id(handler) not in self._answers:
            record, is_too_low = self.record, self._levels_count and self.record.levelno < handler.level
            answer: object = not is_too_low
            if answer and not kinds.has_own_handle(handler):
                answer = handler.filter(record)
                record = answer if isinstance(answer, logging.LogRecord) else record
            if not answer and handler in self._unheard:  # Our file still gets the record, so its masks must be known.
                self.masks.rehearse(handler, record, with_filters=is_too_low or len(handler.filters) > 1)
            self._answers[id(handler)] = record if answer else None
        return self._answers[id(handler)]

    def _copy_for(self, handler: logging.Handler, record: logging.LogRecord) -> logging.LogRecord:
        """One that passes records on gets the stamp. Any other, such as an exporter, gets flat and plain values."""
        if kinds.carries_records(handler):
            return copy_of(record, {STAMP: self.stamp, **self._backlog})
        values = {**flat_values(self.stamp), **vars(record)}
        if isinstance(backlog := self._backlog.get("backlog") or values.get("backlog"), Entries):
            values["backlog"] = "\n".join(backlog.as_lines())
        return copy_of(record, values)

    @as_logging_frame
    def _emit(self, handler: logging.Handler, record: logging.LogRecord) -> None:
        """Run one of the program's handlers. If the record is dropped, what it writes is held back."""
        heard: list[str] = []
        names = set(vars(record))

        def listen(stream: Any, text: str) -> bool:
            heard.append(text)
            # A StreamHandler that formats nothing and writes elsewhere only tells of the record.
            is_the_line = stream is getattr(handler, "stream", stream) or "message" in vars(record)
            if is_the_line and is_standard_stream(stream) and self._takes_our_format():
                self._streams.append(stream)
                self.shown = True
            if handler in self._unheard and self.masks.hides_nothing(text):
                self._note_heard(handler)
            return self.speaks(handler)

        listens = kinds.writes_by_itself(handler) and (handler in self._unheard or self._takes_our_format())
        with self._marked(handler), overhear(listen, vars(handler).get("stream")) if listens else nullcontext():
            if kinds.has_own_handle(handler):
                handler.handle(record)
            else:
                with handler.lock or nullcontext():
                    handler.emit(record)
        self.shown |= self.speaks(handler) and kinds.is_console(handler)
        self.masks.layout |= vars(record).keys() - names
        if handler in self._unheard:
            self.masks.read(handler, record)
            self.masks.overheard("".join(heard))

    def write(self, handler: Any, record: logging.LogRecord, stream: Any) -> None:
        """Do the work of `StreamHandler.emit`, for the running handler or for one that it has called."""
        assert self.running
        # A MemoryHandler writes its other records outside any delivery, and its lines should look alike.
        speaks, is_buffered = self.speaks(self.running), hasattr(self.running, "target")
        in_our_format = is_standard_stream(stream) and self._takes_our_format() and not is_buffered
        in_our_format = in_our_format and not isinstance(stream, io.StringIO)
        try:
            names = set(vars(record))
            text = handler.format(record) if kinds.has_own_format(handler) or not in_our_format else None
            self.masks.layout |= vars(record).keys() - names
            self.masks.read(handler, record, text)
            with overhear(None):
                self._note_heard(self.running)
                if speaks and in_our_format:
                    self.say(stream)
                elif speaks:
                    with self._marked(handler):
                        stream.write(f"{text}{handler.terminator}")
                        handler.flush()
                    self.shown |= is_standard_stream(stream)
        except Exception:
            if speaks and not (in_our_format and self.say(stream)):
                handler.handleError(record)

    def _marked(self, handler: logging.Handler) -> AbstractContextManager[None]:
        """Under `run --stdio`, a console's line isn't stored again. Our own handler marks its lines itself."""
        writes = marks.relayed and not isinstance(handler, OwnHandler) and kinds.writes_to_the_console(handler)
        return marks.logging_to_the_console() if writes and self.speaks(self.running or handler) else nullcontext()

    def _takes_our_format(self) -> bool:
        return bool(self._consoles and self.running and routing.takes_our_format(self.running))

    def say(self, stream: Any) -> bool:
        """Write the line to `stream` as our console would, unless it is there already. False if we have no console."""
        if not any(stream is other for other in self._streams):
            self._streams.append(stream)
            if console := next(filter(self._filtered, self._consoles), None):
                self.masks.read(console, self._filtered(console) or self.record)
                self.shown = True
                if isinstance(console, OwnHandler):
                    OwnHandler.emit(console, self.masks.masked(), stream)
                else:
                    with suppress(Exception):
                        write_line(stream, console.format(self.masks.masked()) + "\n")
        return bool(self._consoles)

    def _enqueue(self, handler: Any, record: logging.LogRecord) -> None:
        """Ask the filters behind the queue now, for their masks. The listener's thread does the rest."""
        listener = queues.listener_of(handler)
        try:
            queued = handler.prepare(self._copy_for(handler, record))
            kept = self._kept or kinds.is_exempt(handler)
            rest = Delivery(copy_of(queued), listener.handlers, kept, levels_count=listener.respect_handler_level)
            self.masks.read(handler, record)
            for other in rest._unheard[:]:
                if not any(map(changes_a_record, kinds.filters_of(other))):  # Those can wait for the listener.
                    self.masks.read(other, record, text_by(other, queued) if kinds.has_own_format(other) else None)
                elif passed := rest._filtered(other):
                    rest._answers[id(other)] = copy_of(passed, without=STAMP)  # Before the next one's filters.
                    self.masks.read(other, record, text_by(other, passed))
                else:
                    self.masks.rehearse(other, record)
            self._note_heard(handler)
            self.shown |= kept and kinds.is_console(handler)
            queues.enqueue(handler, queued, self.stamp, rest.run)
        except Exception:
            handler.handleError(record)

    def _note_heard(self, handler: logging.Handler, has_returned: bool = False) -> None:
        """We know what this handler shows. After a CRITICAL record it may never return, as absl's doesn't."""
        self._unheard = [other for other in self._unheard if other is not handler]
        if not has_returned and self.record.levelno >= logging.CRITICAL and kinds.has_own_emit(handler):
            while self._unheard:
                self.masks.rehearse(self._unheard.pop(0))
        self._write_ours()

    def _write_ours(self, is_last_chance: bool = False) -> None:
        running, self.running = self.running, None
        for handler in self._unwritten[:] if is_last_chance or not self._unheard else ():
            if handler in self._consoles and not is_last_chance and routing.may_stand_back(handler, self._handlers):
                continue
            self._unwritten.remove(handler)
            if self.speaks(handler) and not self._is_spare(handler) and self._filtered(handler):
                self.shown |= kinds.is_console(handler)
                lock = None if isinstance(handler, OwnHandler) else handler.lock
                with lock or nullcontext(), self._marked(handler):
                    handler.emit(self.masks.masked())
        self.running = running

    def _is_spare(self, handler: logging.Handler) -> bool:
        """Whether this is our console, and the program's own consoles have settled what is shown."""
        if handler not in self._consoles:
            return False
        refused = self._was_refused and handler not in logging.root.handlers
        return bool(self._streams) or refused or self.record.levelno < routing.least_console_level()
