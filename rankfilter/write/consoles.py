"""Says a record once, though both the program and rankfilter have a console.

A console of the program's decides what is shown, and on which stream. If it has no code of its own it is given the
format of our main console. Either way, ours then stands back.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankfilter.process.streams import write_line
from rankfilter.write import destinations
from rankfilter.write.destinations import CapturedConsole, Handlers, managed
from rankfilter.write.handlers.base import OwnHandler
from rankfilter.write.lines import Texts
from rankfilter.write.masking import Masks
from rankfilter.write.stamps import copy_of


class Consoles:
    """What the consoles do with one record."""

    def __init__(self) -> None:
        self._showing: list[logging.Handler] = []
        self._refusing: list[logging.Handler] = []
        self._too_high: list[logging.Handler] = []  # Those whose level is above the record's.
        self._to_reformat: dict[int, tuple[Any, bool, Texts | None]] = {}  # By stream.
        self._main: list[logging.Handler] | None = None

    def _main_consoles(self) -> list[logging.Handler]:
        if self._main is None:
            self._main = destinations.main_consoles()
        return self._main

    def is_main(self, handler: logging.Handler) -> bool:
        return handler in self._main_consoles()

    def note_refusal(self, handler: logging.Handler, *, by_filter: bool = False) -> bool:
        """The handler's level or a filter has refused the record. Returns whether it is a console."""
        if is_console := destinations.is_console(handler):
            self._refusing.append(handler)
            if not by_filter:
                self._too_high.append(handler)
        return is_console

    def note_shown(self, handler: logging.Handler, *, is_known_as_console: bool = False) -> bool:
        """The handler has written the record. Returns whether it is a console."""
        if is_console := is_known_as_console or destinations.is_console(handler):
            self._showing.append(handler)
        return is_console

    def reformat_later(self, handler: Any, line: str | None, met: Handlers, texts: Callable[[], Any]) -> Handlers:
        """The consoles whose format it is to take, if any. `line` is what a formatter of its own has made."""
        is_captured = isinstance(handler, CapturedConsole)
        stream = destinations.console_stream(handler) if line is None or is_captured else None
        if stream is None or destinations.takes_all_ranks(handler) or destinations.prints(handler, stream):
            return ()
        main = [console for console in self._main_consoles() if not destinations.stands_beside(handler, console)]
        if not main:
            return ()
        if not (is_captured or managed.libraries or any(destinations.is_among(console, met) for console in main)):
            return ()
        self._showing.append(handler)
        self._to_reformat.setdefault(id(stream), (stream, is_captured, texts()))
        return main

    def write_reformatted(self, accepting: Handlers, masks: Masks) -> bool:
        """Their own levels have decided, but the main console's filters count too. Returns whether any was written."""
        if not self._to_reformat:
            return False
        to_reformat, self._to_reformat = self._to_reformat, {}
        main = self._main_consoles()
        unasked = [console for console in main if console in self._too_high or console not in self._refusing]
        format_source = next((console for console in [*accepting, *unasked] if console in main), None)
        if format_source is None:
            return False
        for stream, is_captured, texts in to_reformat.values():
            record = copy_of(masks.masked()) if is_captured else masks.as_on_its_console(texts)
            if isinstance(format_source, OwnHandler):
                OwnHandler.emit(format_source, record, stream=stream)
            else:
                with suppress(Exception):
                    write_line(stream, format_source.format(record) + "\n")
        return True

    def still_needs(self, console: logging.Handler) -> bool:
        """Whether our console is to write the record, which it isn't if one of the program's has shown that.

        If the program knows nothing of ours, a refusal by the program's console counts too.
        """
        is_hidden = managed.is_hidden and console in managed.handlers
        others = self._showing + self._refusing if is_hidden else self._showing
        if not (others and destinations.is_console(console)):
            return True
        return all(destinations.stands_beside(other, console) for other in others)
