"""What our own handlers may write of a record, given the lines that the program's handlers have made of it.

From outside, shortening a line and masking it are the same act. So nothing here asks what was changed, or why:

* If every line holds the message whole, we write the message. Otherwise we write that line, marked ``as_shown``.
* So too for a traceback. One that is merely left out is kept, unless the message was changed.
* Numbers stay. A field's texts stay if the lines show them, or the formatters would.
* Whatever we can't be sure of is left out, and named in ``withheld``.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

from rankfilter.write import destinations, emitting, listeners, own_code
from rankfilter.write.filter.backlog import Entries
from rankfilter.write.format.fields import add_without_clash
from rankfilter.write.lines import Line, Texts, frames_and_type, holds, line_of, texts_in
from rankfilter.write.own_code import Code
from rankfilter.write.stamps import RECORD_ATTRIBUTES, STAMP, Stamp, copy_of

Record = logging.LogRecord

_MAY_HOLD_TEXT = (str, list, dict)
_WITHHELD = object()  # In place of a field's value. A field that a filter has removed is withheld too.
_FILTERER = logging.Filterer()  # A copy of it asks one filter, just as this Python's logging would.


class Masks:
    """The lines that the program's code has made of one record."""

    def __init__(self, record: Record, stamp: Stamp) -> None:
        self.is_blind = False  # There is a line that we can't see.
        self.has_skipped_code = False  # A handler that refused the record has code that never ran.
        self.is_too_low = False  # The same, where the record is below that handler's level.
        self.is_taken = False  # By a handler of the program's.
        self.lines: list[Line] = []
        self._record = copy_of(record, {STAMP: stamp})
        self._logged: Texts | None = None
        self._lines_for_files: list[Line] = []
        self._masked: tuple[object, Record] = None, self._record  # What `masked` last went by, and its answer.
        self._set_aside: dict[logging.Handler, tuple[Record, str | None]] = {}
        # Formatters may print every attribute, and a program that knows nothing of us hasn't asked for a backlog.
        is_hidden = isinstance(backlog := vars(record).get("backlog"), Entries) and destinations.managed.is_hidden
        self.hidden = {"backlog": backlog} if is_hidden else {}

    def conceal(self, record: Record) -> None:
        for name in (STAMP, *self.hidden):
            vars(record).pop(name, None)

    def restore(self, record: Record) -> None:
        vars(record).update(self.hidden)

    @property
    def logged(self) -> Texts:
        self._logged = self._logged or Texts(self._record)
        return self._logged

    def texts_of(self, record: Record) -> Texts:
        """What the record says now. Until the program's code has run, that is what was logged."""
        return self.logged if self._logged is None else Texts(record, self._logged)

    def texts_if_touched(self, record: Record) -> Texts | None:
        return self._logged and Texts(record, self._logged)

    def freeze(self) -> None:
        """The record is written later, and by then the program may have changed its arguments."""
        logged = self.logged  # This takes the texts now, also those of the fields.
        if self._record.args:
            self._record.msg, self._record.args = logged.message, ()

    def ask_filters(self, handler: logging.Handler, code: Code, record: Record) -> Record | None:
        """The record as the handler's filters let it through, or None."""
        if code.in_handle:  # That asks them itself. Only its line can then tell what they did.
            self.is_blind |= code.in_filters and not code.writes_its_own_line
            return record
        if not code.in_filters:
            return record if not handler.filters or handler.filter(record) else None
        given = self.texts_of(record)
        was_blind, self.is_blind = self.is_blind, True  # In case a filter raises.
        rules = list(handler.filters) if own_code.is_known(handler.filter) else [handler]
        answer: object = True
        while rules and answer:
            last = rules.pop(0)
            answer = copy_of(_FILTERER, {"filters": [last]}).filter(record)
            record = answer if isinstance(answer, Record) else record
        filtered = Texts(record, self.logged)
        self.is_blind = was_blind
        self._note_filtered(handler, given, filtered)
        if answer:
            return record
        has_more_code = self.consult(handler, record, filters_were_asked=True) or any(map(own_code.in_filter, rules))
        if has_more_code and type(last) is not logging.Filter:  # That one only says that it is another logger's.
            self.has_skipped_code = True
        return None

    def _note_filtered(self, handler: logging.Handler, given: Texts, filtered: Texts) -> None:
        """Code that changes the record makes no line, so the record's new texts stand for one."""
        self.lines.append(Line(handler, given, f"{filtered.message}\n{filtered.trace}", filtered=filtered))

    def ask_formatter(self, handler: logging.Handler, code: Code, record: Record) -> str | None:
        """Take the line of a formatter of the program's own. Returns that if `emit` is to write it."""
        text, given = None, self.texts_of(record)
        if code.is_standard or emitting.is_ours(handler):  # Any other may yet change the record.
            try:
                with handler.lock or nullcontext():
                    text = handler.format(record)
            except Exception:  # It fails again in `emit`, which reports that as usual.
                pass
        if line := line_of(handler, record, given, text):
            self.lines.append(line)
        if not given.is_only_a_message and (after := Texts(record, self.logged)).fields != given.fields:
            after.message, after.trace = given.message, given.trace  # It has changed a field, as a filter might.
            self._note_filtered(handler, given, after)
        return text

    def ask_preparers(self, handler: Any, record: Record) -> None:
        """A queue's handler and its listener each have a `prepare`, in which the program may mask. They get a copy."""
        steps = [owner.prepare for owner in (handler, listeners.listener_of(handler)) if owner]
        if not all(map(own_code.is_known, steps)):
            given, record = self.texts_of(record), copy_of(record)
            try:
                for prepare in steps:
                    record = prepare(record)
                self._note_filtered(handler, given, Texts(record, self.logged))
            except Exception:
                self.is_blind = True

    def ask_those_behind(self, handler: logging.Handler, record: Record) -> None:
        """It passes the record on at a time when we no longer follow it, so only their formatters can be asked."""
        for other in listeners.behind(handler):
            self.is_blind |= self.consult(other, record)

    def overheard(
        self, handler: logging.Handler, code: Code, record: Record, given: Texts, text: str, has_formatted: bool
    ) -> None:
        """Take in what a handler wrote while we listened. If it made a line and we heard none, that went elsewhere."""
        if text.strip() and code.writes_its_own_line:  # Asked about another text, it would write that too.
            self.lines.append(Line(handler, given, text))
        elif text.strip() and code.in_emit:
            self.lines.append(line_of(handler, record, given, text) or Line(handler, given, text))
        elif code.writes_its_own_line:
            self.is_blind |= has_formatted or any(map(own_code.in_stream, (code.stream, own_code.stream_of(handler))))
            self.consult(handler, record)

    def note_too_low(self, handler: logging.Handler, record: Record) -> None:
        """A file for errors that has only an `emit` or a stream of its own says nothing about other records."""
        has_more_code = self.consult(handler, record)
        self.is_too_low |= has_more_code and (Code(handler).in_filters or not isinstance(handler, logging.FileHandler))

    def consult(
        self,
        handler: logging.Handler,
        record: Record,
        *,
        filters_were_asked: bool = False,
        only_for_files: bool = False,
    ) -> bool:
        """Ask the formatter of a handler that doesn't run now. Returns whether it has other code of its own."""
        code = Code(handler)
        if code.in_format and (line := line_of(handler, record, self.texts_of(record), None)):
            lines = self._lines_for_files if only_for_files else self.lines
            lines.append(line)
        others = destinations.without_rank_files(listeners.behind(handler))
        behind = [self.consult(other, record, only_for_files=only_for_files) for other in others]
        writes = code.writes_its_own_line and not emitting.is_ours(handler)
        return writes or any(behind) or (code.in_filters and not filters_were_asked)

    def set_aside(self, handler: logging.Handler, record: Record, line: str | None) -> None:
        """Keep the record as logging would give it to a handler that is written last."""
        self._set_aside[handler] = copy_of(record, {STAMP: vars(self._record)[STAMP], **self.hidden}), line

    def is_wanted(self) -> bool:
        """A record that no filter of the program's got to see is kept only where someone has asked for it."""
        return not self.is_too_low or self.is_taken or destinations.was_asked_for(self._record.levelno)

    def version_for(self, handler: Any) -> tuple[Record, str | None]:
        """The record for one of our handlers, and its line if that is made already."""
        for_files = destinations.takes_all_ranks(handler)
        if (as_logging_has_it := self._set_aside.get(handler)) is None:
            return self.masked(for_files), None
        if not getattr(handler, "follow_masks", False):
            return as_logging_has_it
        lines = self._lines(for_files)
        of_the_others = [line for line in lines if line.handler is not handler]
        if (masked := self._follow(of_the_others)) is self._record:
            return as_logging_has_it
        with_its_filters = [line for line in lines if line.handler is not handler or line.filtered]
        if with_its_filters != of_the_others:
            masked = self._follow(with_its_filters)
        return masked, None

    def masked(self, for_files: bool = False) -> Record:
        """The record as the lines allow it. The file, the console and the backlog share it until a line is added."""
        lines = self._lines(for_files)
        grounds, masked = self._masked
        if (now := (lines, self._cannot_see())) != grounds:
            masked = self._follow(lines)
            self._masked = now, masked
        return masked

    def as_on_its_console(self, own: Texts | None) -> Record:
        """For a console of the program's that takes our format. It shows the message and traceback that it would."""
        if not (own or self.lines or self._cannot_see()):
            return self._record
        own = own or self.logged
        is_changed = self._cannot_see() or _allowed_message(self.logged, self.lines) != self.logged.message
        fields = _allowed_fields(self.logged, self.lines, is_changed)
        return _with_texts(self._record, self.logged, own.message, own.trace, fields)

    def _lines(self, for_files: bool) -> list[Line]:
        """A new list, so that a line which is added later makes it differ."""
        return self.lines + self._lines_for_files if for_files else self.lines.copy()

    def _cannot_see(self) -> bool:
        return self.is_blind or (self.has_skipped_code and not self.is_taken)

    def _follow(self, lines: list[Line]) -> Record:
        if self._cannot_see():
            fields = _allowed_fields(self.logged, lines, message_is_changed=True)
            return _with_texts(self._record, self.logged, message=None, trace=None, fields=fields)
        if not lines:
            return self._record
        logged = self.logged
        if logged.is_only_a_message and all(line.holds_its_message and not line.filtered for line in lines):
            return self._record
        message = _allowed_message(logged, lines)
        is_changed = message != logged.message
        trace = _allowed_trace(logged, lines, is_changed) if logged.trace else ""
        return _with_texts(self._record, logged, message, trace, _allowed_fields(logged, lines, is_changed))


class _Version(NamedTuple):
    """What one piece of the program's code made of a text, and how to ask it about another."""

    given: str
    shown: str
    ask: Callable[[str], str | None] | None


def _agreed(logged: str, versions: Iterable[_Version]) -> str | None:
    """A text that shows nothing which any version hides; None if there is none to be had."""
    text = logged
    for given, shown, ask in sorted(versions, key=lambda version: version.ask is not None):
        if holds(shown, text):
            continue
        if text is logged or text == given or holds(text, shown):
            text = shown
        elif ask is None or (again := ask(text)) is None:
            return None
        elif not holds(again, text):
            text = again
    return text


def _allowed_message(logged: Texts, lines: list[Line]) -> str | None:
    if not (changed := [line for line in lines if not line.holds_its_message]):
        return logged.message
    return _agreed(logged.message, (_Version(line.given.message, line.message, line.ask) for line in changed))


def _allowed_trace(logged: Texts, lines: list[Line], message_is_changed: bool) -> str | None:
    versions = []
    for line in lines:
        if line.given.trace and line.holds(line.given.trace):
            continue
        if theirs := line.trace(logged):
            given = logged.trace if line.given.exc_info else line.given.trace  # From the exception, it may start anew.
            versions.append(_Version(given, theirs, line.ask_about_a_trace if line.ask else None))
        elif message_is_changed:
            return None
        elif line.ask and (again := line.ask_about_a_trace(logged.trace)):
            versions.append(_Version(logged.trace, again, line.ask_about_a_trace))
    return _agreed(logged.trace, versions)


def _filtered_fields(logged: Texts, lines: list[Line]) -> dict[Any, Any]:
    """Each field as the filters left it. One that two filters have changed, each on its own, is `_WITHHELD`."""
    fields = dict(logged.fields)
    for line in lines:
        if not line.filtered:
            continue
        before, after = line.given.fields, line.filtered.fields
        for name in {**before, **after}:
            old, new = before.get(name, _WITHHELD), after.get(name, _WITHHELD)
            if new != old:
                is_in_turn = fields.get(name, _WITHHELD) in (old, after.get(name))
                fields[name] = new if is_in_turn else _WITHHELD
    return fields


def _allowed_fields(logged: Texts, lines: list[Line], message_is_changed: bool) -> dict[Any, Any]:
    """The filtered fields, with `_WITHHELD` for each whose texts may be masked."""
    fields = _filtered_fields(logged, lines)
    texts = {}
    for name, value in fields.items():
        if type(value) in _MAY_HOLD_TEXT and (found := texts_in(value, name)):
            texts[name] = found
    if not texts:
        return fields
    if message_is_changed:
        return fields | dict.fromkeys(texts, _WITHHELD)
    for line in lines:
        if not line.filtered:
            fields |= dict.fromkeys(_not_vouched_for(texts, line, logged), _WITHHELD)
    return fields


def _not_vouched_for(texts: dict[Any, list[tuple[Any, str]]], line: Line, logged: Texts) -> list[Any]:
    """The fields whose texts the line doesn't show, and that don't come back whole from one more call."""
    unshown = [name for name, found in texts.items() if not all(line.holds(text) for _, text in found)]
    if not unshown or line.is_json or line.ask is None or line.reads(unshown):
        return unshown
    questions = {
        name: " ".join(f"{key}={text}" for key, text in texts[name])
        for name in unshown
        if name not in logged.fields_of_the_message
    }
    answer = (line.ask(" ".join(questions.values())) or "") if questions else ""
    return [name for name in unshown if name not in questions or not holds(answer, questions[name])]


def _with_texts(
    record: Record, logged: Texts, message: str | None, trace: str | None, fields: dict[Any, Any]
) -> Record:
    """The record with these texts in place of its own, and with marks that say so. None stands for withheld."""
    if (message, trace, fields) == (logged.message, logged.trace, logged.fields):
        return record
    record = copy_of(record, {"msg": message or "", "args": (), "stack_info": None})
    for name in (*logged.fields.keys() - RECORD_ATTRIBUTES, "_logger"):  # The last marks a record of structlog's.
        vars(record).pop(name, None)
    record.exc_info = logged.exc_info if trace == logged.trace else None
    record.exc_text = None
    if logged.trace:
        record.exc_text = frames_and_type(logged) if trace is None else trace

    withheld = ["message"] if message is None else []
    if trace is None and logged.trace:
        withheld.append("exc_message")
    withheld += [str(name) for name, value in fields.items() if value is _WITHHELD]
    kept = {name: value for name, value in fields.items() if value is not _WITHHELD}
    as_shown = message not in (None, logged.message) or trace not in (None, logged.trace)
    as_shown = as_shown or any(value != logged.fields.get(name, value) for name, value in kept.items())
    record.stack_info = kept.pop("stack_info", None)
    if as_shown:
        record.as_shown = True
    if withheld:
        record.withheld = withheld
    add_without_clash(vars(record), kept, RECORD_ATTRIBUTES)
    return record
