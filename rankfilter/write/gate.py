"""One record's way through its handlers.

Each handler's level and filters are asked once, in order, as logging would ask them. Only `emit` is gated: on a quiet
rank it is left out, unless the handler is exempt. On the way, `Masks` collects the lines that the program's own code
makes. Our own handlers come last, and get what those lines allow.
"""

import logging
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from rankfilter.process import listening, streams
from rankfilter.process.dynamo import keep_out_of
from rankfilter.write import destinations, emitting, files, listeners, own_code
from rankfilter.write.consoles import Consoles
from rankfilter.write.destinations import Handlers
from rankfilter.write.format.message import message_of
from rankfilter.write.masking import Masks
from rankfilter.write.stamps import STAMP, copy_of, in_flight, is_own, stamp_of

Record = logging.LogRecord
# The gate runs most handlers itself. For one with an `emit` of its own it yields a step, whose `handle` must be called.
Steps = Iterable[Any]

# What a thread that still has the record may do with it.
_NOTHING, _MAY_SHOW, _MAY_MASK = range(3)

_PLAIN_HANDLER = logging.NullHandler()


def send(
    logger: logging.Logger,
    handlers: Handlers,
    ours: list[Any],
    others: Handlers,
    rank_filter: Any,
    record: Record,
    kept: object = None,
) -> Steps:
    """The way of a record that the program has logged.

    `ours` and `others` are the `handlers` as `destinations.split` parts them. `kept` is the filter's answer, if it has
    been asked.
    """
    if streams.writing and streams.is_our_own_output(message_of(record)):
        return ()
    if in_flight.trip and (trip := in_flight.trip_of(record)):  # A handler passes it on to another logger.
        return trip.add(handlers, record)  # type: ignore[no-any-return]
    trip = Trip(record, kept or rank_filter.filter(record), handlers)
    if rank_filter._backlog and not trip.kept and not destinations.reaches_only_files(logger):
        trip.remember = rank_filter._remember
    return trip.start(ours, others)


def is_harmless(handler: logging.Handler) -> bool:
    """Whether it is a console that runs none of the program's code."""
    return destinations.is_plain_console(handler) and not own_code.in_format(handler)


@keep_out_of
def send_plainly(
    logger: logging.Logger, handlers: Handlers, ours: list[Any], others: Handlers, rank_filter: Any, record: Record
) -> None:
    """As `send`, where all the `others` are harmless. Unless they have a line to show, there is no trip to make.

    This is the way of most records on a quiet rank, and a trip would add a third to their cost.
    """
    is_inside_another = streams.writing or listening.listeners or in_flight.trip
    needs_a_trip = is_inside_another or not own_code.is_loggings(logging.Formatter.format)
    kept = None if needs_a_trip else rank_filter.filter(record)
    if needs_a_trip or (kept and others):
        for step in send(logger, handlers, ours, others, rank_filter, record, kept):
            step.handle(record)
        return
    level = record.levelno
    for handler in ours:
        if level >= handler.level and (handler.all_ranks or (kept and level >= destinations.least_level_of(handler))):
            handler.emit(record)
    if rank_filter._backlog and not kept:
        rank_filter._remember(record)


@keep_out_of
def submit(
    record: Record, *, to_files: bool = True, to_others: bool = True, captured: bool = False, through: Handlers = ()
) -> bool:
    """Take in a record that passed through no logger, whatever its logger's level. Returns whether a console showed it.

    :param to_files: give it to the handlers that take every rank's records.
    :param to_others: give it to the rest.
    :param captured: the program didn't log it, so the handlers that it has added to root don't get it.
    :param through: consoles that it goes to as well.
    """
    handlers = [*through, *(destinations.handlers_of(logging.getLogger(record.name)) or ())]
    rank_filter = destinations.governing_filter() if to_others else None
    chosen: Handlers = handlers
    if not to_others:
        chosen = destinations.all_ranks_among(handlers)
    elif captured:
        chosen = destinations.without_the_programs(handlers)
    if not to_files:
        chosen = [handler for handler in chosen if not destinations.takes_all_ranks(handler)]
    trip = Trip(record, rank_filter is None or rank_filter.filter(record), chosen)
    trip.to_files = to_files
    if rank_filter and not trip.kept:
        trip.remember = rank_filter._remember
    if to_files:
        _, left_out = destinations.split([handler for handler in handlers if handler not in chosen])
        for handler in left_out:
            # Without us, Python would have printed it whole. So the console does, and only the files follow.
            trip.masks.consult(handler, record, only_for_files=True)
    for step in trip.start(*destinations.split(chosen)):
        step.handle(record)
    vars(record)[STAMP] = trip.stamp
    return trip.is_shown


def file_data(record: Record, field: str) -> bool:
    """Write a record whose `field` is data to the rank's files, uncut and at any level. False if there are none."""
    stamp_of(record)["data"] = field
    rank_files = destinations.rank_files()
    for handler in rank_files:
        handler.handle(record)
    return bool(rank_files)


def from_queue(listener: Any, record: Record) -> Steps | None:
    """The rest of the way of a record that a QueueListener has taken. None if it began in another process."""
    stamp = vars(record).get(STAMP)
    if type(stamp) is not dict or not is_own(stamp["origin"]):
        return None
    return _behind_the_queue(listener, record, (id(listener.queue), stamp["seq"]))


def _behind_the_queue(listener: Any, record: Record, key: tuple[int, int]) -> Steps:
    trip, _ = listeners.queued.get(key) or (Trip(record, kept=True, handlers=()), None)
    record.created = trip.record.created  # By this object we know the copies of a record, and pickling has replaced it.
    handlers = destinations.without_rank_files(listener.handlers)
    try:
        yield from trip.visit(handlers, listener.prepare(record), listener, listener.respect_handler_level)
    finally:
        listeners.queued.pop(key, None)  # Only now, so that an exit waits for it.


class Trip:
    """One record on its way through `handlers`. `kept` is the rank filter's answer."""

    def __init__(self, record: Record, kept: object, handlers: Handlers) -> None:
        self.record, self.kept, self.stamp = record, kept, stamp_of(record)
        self.masks, self.consoles = Masks(record, self.stamp), Consoles()
        self.remember: Any = None  # Takes the record for the backlog.
        self.to_files = True
        self.is_shown = False  # On some console.
        self.is_listening = False  # A handler's own `emit` is running.
        self._handlers, self._lock = handlers, threading.RLock()
        self._ahead: Handlers = ()  # Those that it has yet to visit.
        self._exempt: Handlers = ()  # Those behind a queue that takes every rank's records.
        self._our_files: list[Any] = []
        self._our_consoles: list[Any] = []
        self._awaited: dict[object, int] = {}  # By listener, or None for the caller's thread.

    def start(self, ours: Handlers, others: Handlers) -> Steps:
        """Ours run none of the program's code, and so have no place in the order."""
        for handler in ours:
            if self.record.levelno >= handler.level:
                self._write_later(handler)
        if not own_code.is_loggings(logging.Formatter.format):  # Without us, the program's lines would go through it.
            self.masks.consult(_PLAIN_HANDLER, self.record)
        self._awaited[None] = _MAY_MASK
        return self.visit(others, self.record)

    def add(self, handlers: Handlers, record: Record) -> Steps:
        """More handlers, in the middle of the way. Those that take every record once are not met twice."""
        met, self._handlers = self._handlers, [*self._handlers, *handlers]
        with listening.listen(None):
            for handler in handlers:
                if not (handler in met and (emitting.is_ours(handler) or destinations.takes_all_ranks(handler))):
                    yield from self._visit(handler, record)

    def _write_later(self, handler: Any) -> None:
        if destinations.takes_all_ranks(handler):
            self._our_files.append(handler)
        elif self.kept:
            self._our_consoles.append(handler)

    @keep_out_of
    def visit(self, handlers: Handlers, record: Record, listener: Any = None, levels_count: bool = True) -> Steps:
        """Take the record to each handler in turn, and then write ours."""
        outer, in_flight.trip = in_flight.trip, self
        ahead = self._ahead = list(handlers)
        try:
            # Whoever listens to this thread mustn't take this record's lines for those of its own.
            with listening.listen(None) if listening.listeners else nullcontext():
                try:
                    while ahead:
                        yield from self._visit(ahead.pop(0), record, levels_count)
                finally:
                    self._finish(ahead, listener)
        finally:
            in_flight.trip = outer
            if listener is None:
                self.masks.restore(record)
        if listening.listeners:
            listening.tell(self.masks.masked())

    def _visit(self, handler: Any, record: Record, levels_count: bool = True) -> Steps:
        if type(handler) is logging.NullHandler:
            return
        masks = self.masks
        masks.conceal(record)
        if levels_count and record.levelno < handler.level:
            masks.note_too_low(handler, record)
            self.consoles.note_refusal(handler)
            return
        code = own_code.Code(handler)
        if (passed := masks.ask_filters(handler, code, record)) is None:
            if self.consoles.note_refusal(handler, by_filter=True) and code.in_filters:
                self.remember = None  # The backlog would put it on the console after all.
            return
        record, listener = passed, None
        is_ours = emitting.is_ours(handler)
        may_emit = bool(self.kept) or handler in self._exempt or destinations.is_exempt(handler)
        if code.stream is None and listeners.is_queue(handler):
            if self.to_files:
                yield from self.add(destinations.rank_files_behind(handler), record)
            listener = listeners.to_follow(handler)
            masks.ask_preparers(handler, record)
        masks.is_taken |= not (is_ours or listener)  # Behind a queue, it is for the handlers there to take it.
        if code.writes_its_own_line and not is_ours:
            yield from self._listen_to(handler, code, record, may_emit)
        else:
            yield from self._deliver(handler, code, record, listener, is_ours, may_emit)

    def _deliver(
        self, handler: Any, code: own_code.Code, record: Record, listener: Any, is_ours: bool, may_emit: bool
    ) -> Steps:
        """For a handler whose filters have passed the record, and whose line is what its formatter returns."""
        masks = self.masks
        line = masks.ask_formatter(handler, code, record) if code.in_format else None
        if code.stream is None and not listener:
            masks.ask_those_behind(handler, record)
        if line is None and self._ahead and (listener or not may_emit or destinations.console_stream(handler)):
            emitting.format_for_the_next(handler, record)
        if listener:
            self._enqueue(handler, listener, record, line)
        elif is_ours or (self.kept and line is None and self.consoles.is_main(handler)):
            masks.set_aside(handler, record, line)
            self._write_later(handler)
        elif not may_emit:
            files.hold(handler, record, line)
        elif main := self.consoles.reformat_later(
            handler, line, self._handlers, partial(masks.texts_if_touched, record)
        ):
            if unmet := [console for console in main if console not in self._handlers]:
                return self.add(unmet, record)
        elif code.is_standard:
            emitting.emit(handler, self._copy_for(handler, record), line)
            self.is_shown |= self.consoles.note_shown(handler)
        else:
            return self._listen_to(handler, code, record, may_emit)
        return ()

    def _copy_for(self, handler: logging.Handler, record: Record) -> Record:
        return emitting.copy_for(handler, record, self.stamp, self.masks.hidden, self._handlers)

    def _listen_to(self, handler: logging.Handler, code: own_code.Code, record: Record, may_emit: bool) -> Steps:
        """Run a handler whose line is what it writes. On a quiet rank, that is held back."""
        heard: list[str] = []
        given = self.masks.texts_of(record)

        def hear(where: Any, text: str) -> bool:
            heard.append(text)
            if may_emit and text.strip() and streams.is_standard_stream(where):
                self.is_shown = self.consoles.note_shown(handler, is_known_as_console=True)
            return may_emit

        def take_its_line() -> None:
            has_formatted = vars(copy).get("message") is not unformatted
            self.masks.overheard(handler, code, record, given, "".join(heard), has_formatted)

        def before_the_end() -> None:
            take_its_line()
            self._finish(self._ahead[:], listener=None)

        listener = listening.Listener(hear, before_the_end)
        copy = self._copy_for(handler, record)
        if (unformatted := vars(copy).get("message")) is not None:  # A formatter sets it anew, which then shows.
            unformatted = copy.message = _DistinctText(unformatted)
        before = vars(copy).copy()
        was_listening, self.is_listening = self.is_listening, True
        try:
            with emitting.marked(handler, may_emit), listening.listen(listener, own_code.audible_streams(code.stream)):
                if isinstance(handler, logging.FileHandler):
                    listening.hear_what_it_opens(handler, lambda stream: not own_code.in_stream(stream))
                yield emitting.Step(handler, copy, code.in_handle)
        finally:
            self.is_listening = was_listening
            take_its_line()
            # The next handler sees what this one has set, as it would on the record itself.
            vars(record).update({name: value for name, value in vars(copy).items() if before.get(name) is not value})

    def _enqueue(self, handler: Any, listener: Any, record: Record, line: str | None) -> None:
        """The filter's answer counts behind the queue, where the listener's thread goes on with this trip."""
        behind = destinations.without_rank_files(listener.handlers)
        consoles = list(filter(destinations.is_console, behind))
        if destinations.takes_all_ranks(handler):
            self._exempt = [*self._exempt, *(other for other in behind if other not in consoles)]
        may_mask = any(map(own_code.Code, behind)) or any(map(listeners.is_queue, behind))
        if not (self.kept or may_mask or self._exempt or any(map(destinations.is_exempt, behind))):
            return
        key = id(handler.queue), self.stamp["seq"]
        try:
            with handler.lock, emitting.same_line(handler, record, line):
                queued = handler.prepare(copy_of(record, self.masks.hidden))
                vars(queued)[STAMP] = self.stamp
                self.masks.freeze()
                if may_mask:
                    self._awaited[listener] = _MAY_MASK
                else:
                    self._awaited[listener] = _MAY_SHOW if consoles else _NOTHING
                listeners.queued[key] = self, listener
                handler.enqueue(queued)
            self.is_shown |= bool(self.kept and consoles)
        except Exception:
            listeners.queued.pop(key, None)
            self._awaited.pop(listener, None)
            for other in behind:
                self.masks.is_blind |= self.masks.consult(other, record)
            handler.handleError(record)

    def finish_without(self, listener: Any) -> None:
        """The process is ending, and that listener hasn't got to the record."""
        self._finish(destinations.without_rank_files(listener.handlers), listener)

    def _finish(self, unvisited: Handlers, listener: Any) -> None:
        """A thread is done with the record. It leaves handlers unvisited if one raises, or ends the process."""
        for handler in unvisited:
            if emitting.is_ours(handler):
                list(self._visit(handler, self.record))  # It is a generator, and yields no step for ours.
            else:
                self.masks.is_blind |= self.masks.consult(handler, self.record)
        self._awaited.pop(listener, None)
        self._write()

    def _write(self) -> None:
        """Files come first, since a console may block. Two threads may be here at once."""
        awaited = max(self._awaited.values(), default=_NOTHING)
        if awaited == _MAY_MASK:
            return
        with self._lock:
            our_files, self._our_files = self._our_files, []
            if awaited == _NOTHING:
                consoles, self._our_consoles = self._our_consoles, []
                remember, self.remember = self.remember, None
        masks = self.masks
        if is_wanted := masks.is_wanted():
            for handler in our_files:
                emitting.emit(handler, *masks.version_for(handler))
        if awaited == _MAY_SHOW:
            return
        self.is_shown |= self.consoles.write_reformatted(consoles, masks)
        if not is_wanted:
            return
        for handler in consoles:
            if self.consoles.still_needs(handler) and self.record.levelno >= destinations.least_level_of(handler):
                emitting.emit(handler, *masks.version_for(handler))
                self.is_shown = True
        if remember:
            remember(masks.masked(for_files=True))


class _DistinctText(str):
    """Equal to another text, but never the same object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
