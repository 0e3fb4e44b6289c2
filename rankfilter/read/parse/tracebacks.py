"""Puts a traceback in plain text back together, line by line."""

import re
from dataclasses import dataclass, field

HEADER = "Traceback (most recent call last):"
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")

_HEADER = re.compile(r" *(?:\+ Exception Group )?Traceback \(most recent call last\):")
_SYNTAX_ERRORS_PLACE = re.compile(r'  File ".*", line \d+')  # In the main file, Python prints no header before it.
_FRAME = re.compile(r' +File ".*", line \d+, in \S+')
_EXCEPTION = re.compile(r"((?:[A-Za-z_][\w.<>]*\.)?_?[A-Za-z]\w*)(\([\w.()]+\))?(?: ?: ?(.*))?")
_SURELY_AN_EXCEPTION = re.compile(r"[\w.]*\w(?:Error|Exception|Interrupt|Exit)|StopIteration")
# After these, an exception's text goes on with the traceback of another process.
_RAY_ERROR = re.compile(r"ray::\S+ \(pid=")
_RAY_HEADER = "ray.exceptions.RayTaskError("
_INNER_HEADER = re.compile(r"Original Traceback|-- Process \d+ terminated with the following")
_BEFORE_AN_INNER = re.compile(r"ray::\S+ \(pid=|failed to import on the worker")
_NCCL_DETAIL = re.compile(r"nccl\w+: |Last error:$")


def begins_traceback(text: str) -> bool:
    return bool(_HEADER.match(text) or _SYNTAX_ERRORS_PLACE.fullmatch(text) or text.startswith(_RAY_HEADER))


def exception_in(line: str, *, must_be_sure: bool = False) -> tuple[str, str] | None:
    """The type and text of the exception that the line shows. Outside a traceback, its name must say that it is one."""
    match = _EXCEPTION.fullmatch(line.lstrip("^~").replace("\xa0", " "))  # A log may be pasted from a web page.
    if not match:
        return None
    kind, text = match[1].rpartition(".")[2], match[3] or ""
    is_in_doubt = must_be_sure or (kind.islower() and "." not in match[1])
    if is_in_doubt and not _SURELY_AN_EXCEPTION.fullmatch(kind):
        return None
    # Python writes the type, the colon and the text separately, so ranks that share a pipe double each.
    if (single := _without_repeats(kind)) != kind:
        return single, _without_repeats(text.lstrip(": "))
    return kind, text


def _without_repeats(text: str) -> str:
    """`ab` for `ababab`. Written twice in a row, a text first shows itself again after one repeat."""
    return text[: (text + text).find(text, 1)]


def is_frame(line: str) -> bool:
    return _FRAME.fullmatch(line) is not None


def is_sure(line: str) -> bool:
    """Whether it shows an exception, and couldn't be an ordinary print."""
    return exception_in(line, must_be_sure=True) is not None


@dataclass
class Traceback:
    lines: list[str]
    indent: int = 0  # TextFormatter indents all lines of a record after the first.
    kind: str = ""  # The exception's type, once the traceback has got there.
    text: list[str] = field(default_factory=list)
    exception_line: int | None = None  # The number of the line that shows the innermost one.
    _awaits_inner: bool = False

    @classmethod
    def beginning_with(cls, line: str, number: int) -> "Traceback":
        if not line.startswith(_RAY_HEADER):
            return cls([line])
        traceback = cls([])
        traceback.take(line, number, from_hook=False)
        return traceback

    def with_lines(self, lines: list[str], last_number: int) -> "Traceback":
        """The same traceback, read anew from other lines."""
        traceback = Traceback.beginning_with(lines[0], last_number)
        for line in lines[1:]:
            traceback.take(line, last_number, from_hook=True)
        traceback.indent = self.indent
        return traceback

    @property
    def may_end_in_a_print(self) -> bool:
        """Whether its last line was taken for its exception, though neither a module nor the name says it is one."""
        last = self.lines[-1]
        return len(self.lines) > 1 and bool(self.kind) and last.partition(":")[0] == self.kind and not is_sure(last)

    def take(self, line: str, number: int, from_hook: bool) -> bool:
        """Add the line, if it belongs here. All lines through torch's hook do, up to the next traceback."""
        body = line[self.indent :] if line[: self.indent].isspace() else line
        last = self.lines[-1] if self.lines else ""
        if body.startswith('File "') or (last.startswith('File "') and not is_sure(body)):
            belongs = self._take_pasted_frame(body)
        elif self._awaits_inner or (self.kind and (_INNER_HEADER.match(body) or _RAY_ERROR.match(body))):
            belongs = self._take_of_inner(body, number, from_hook)
        elif self.lines and "Exception Group" in self.lines[0] and body.lstrip().startswith(("|", "+")):
            belongs = self._take_of_group(body.lstrip(" |"), number)
        elif _HEADER.match(body):
            belongs = last.startswith(CHAINED)
            if belongs:
                self.kind, self.text = "", []
        elif not self.kind:
            may_be_a_cut_name = from_hook and " " not in body
            belongs = self._take_frame_or_exception(body, number) or may_be_a_cut_name
        else:
            was_indented = body != line
            belongs = body.startswith(CHAINED) or self._take_more_text(body, surely_belongs=from_hook or was_indented)
        if belongs:
            self.lines.append(body)
        return belongs

    def _take_pasted_frame(self, body: str) -> bool:
        """A line of a frame that lost its indent when the log was pasted."""
        if self.kind and self._awaits_inner:
            self.text.append(body)
        return not self.kind or self._awaits_inner

    def _take_of_inner(self, body: str, number: int, from_hook: bool) -> bool:
        """A line of another process's traceback, which stands in the exception's text."""
        is_a_header = _HEADER.search(body) or _INNER_HEADER.match(body) or _RAY_ERROR.match(body)
        leads_on = bool(is_a_header) or body.startswith((" ", *CHAINED))
        if not (leads_on or from_hook or exception_in(body)):
            return False
        self._awaits_inner = leads_on or bool(_RAY_ERROR.search(body))
        self.text.append(body)
        if not leads_on:
            self.exception_line = number
        return True

    def _take_of_group(self, body: str, number: int) -> bool:
        if exception := exception_in(body, must_be_sure=True):
            kind, text = exception
            self.text.append(body if self.kind else text)
            self.kind, self.exception_line = self.kind or kind, self.exception_line or number
        return True

    def _take_frame_or_exception(self, body: str, number: int) -> bool:
        # In torchrun's table, all lines are indented by two more.
        exception = exception_in(body) or exception_in(body.removeprefix("  "), must_be_sure=True)
        if not exception:
            return body.startswith((" ", "|", "+"))
        self.kind, first = exception
        self.text, self.exception_line, self._awaits_inner = [first], number, bool(_BEFORE_AN_INNER.search(first))
        return True

    def _take_more_text(self, body: str, surely_belongs: bool) -> bool:
        """A line that ends in a colon announces the next."""
        is_announced = self.text[-1].endswith(":") and not (is_frame(body) or is_sure(body))
        belongs = surely_belongs or is_announced or bool(_NCCL_DETAIL.match(body))
        if belongs:
            self.text.append(body)
        return belongs

    def fields(self) -> tuple[tuple[str, str], ...]:
        """As our own records have them."""
        exception = (("exc_type", self.kind), ("exc_message", "\n".join(self.text).strip())) if self.kind else ()
        return (*exception, ("exc_info", "\n".join(self.lines)))

    def headline(self) -> str:
        return ": ".join(filter(None, [self.kind, *self.text[:1]])) or "a traceback that is cut short"
