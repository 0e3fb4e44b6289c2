"""Remembers how a file begins. If those lines come again after a launch has ended, the job was started again."""

import re

from rankfilter.read.parse.heads import split_head
from rankfilter.read.progress import has_loss, step_in_text
from rankfilter.signs.numbers import masked
from rankfilter.signs.table import signs_in

_LINES = 3  # Fewer won't do: a job's script often prints the date before and after its command.
_AMONG_THE_FIRST = 8
# Such lines also recur while a job winds down.
_TELLS_NOTHING = re.compile(r"^\s|^\W*$|(?i:warn|error|traceback)")
_LSF_SUMMARY = "Sender: LSF System"  # It follows each job's output, which may be empty.


class Opening:
    def __init__(self, first_line: int) -> None:
        self._first_line = first_line
        self._lines: list[str] = []  # The gist of each.
        self._repeated = 0  # So many of them have just come again.
        self._is_learning = True

    def learn(self, text: str, number: int) -> None:
        if not self._is_learning:
            return
        is_work = step_in_text(text) is not None or has_loss(text)
        if number - self._first_line >= _AMONG_THE_FIRST or len(self._lines) == _LINES or text.startswith(_LSF_SUMMARY):
            self._is_learning = False
        elif not (is_work or _TELLS_NOTHING.search(text) or any(signs_in(text))):
            self._lines.append(_gist(text))

    def is_completed_by(self, text: str) -> bool:
        """Whether the whole opening has come again with this line. Ranks may each say a line before the next."""
        if len(self._lines) < _LINES or _gist(text) != self._lines[self._repeated]:
            return False
        self._repeated = (self._repeated + 1) % _LINES
        return not self._repeated


def _gist(text: str) -> str:
    """Its first words without their numbers. The rest often names the run."""
    return " ".join(masked(split_head(text[:1000])[1]).split()[:4])
