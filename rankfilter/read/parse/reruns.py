"""Finds the ends of launches after which torchrun was run again and printed no banner, as in a script's loop.

Each node's agent prints one table of failures in a launch. So a second table of the same node shows a second launch.
An agent that restarts its workers prints no table, but says again that a worker has failed.
"""

import re

from rankfilter.signs.sign import Meaning
from rankfilter.signs.table import SIGNS, signs_in

_STARTS = [sign for sign in SIGNS if sign.meaning is Meaning.START]
_TABLES_EDGE = "=" * 20
_AGENTS_REPORT = re.compile(r"E\d+ [\d:.]+ (?P<pid>\d+) \S+ failed \(exitcode: ")


class Reruns:
    def __init__(self) -> None:
        self._reruns: list[int] = []
        self._restarts: list[int] = []
        self._failures: dict[str, int] = {}  # By an agent's pid, the line of its last report without a table.
        self._nodes: set[int] = set()  # Those that have had a table in this launch, each by its first rank.
        self._last_end = 0
        self._is_in_a_table = False

    def ends(self, *, has_several_nodes: bool) -> list[int]:
        """The last line of each such launch. In containers, several nodes' agents may have the same pid."""
        return sorted(self._reruns if has_several_nodes else self._reruns + self._restarts)

    def take(self, text: str, number: int, first_rank: int | None) -> None:
        """`first_rank` is that of the node, if the line is a table's row for one of its ranks."""
        if match := _AGENTS_REPORT.match(text):
            if match["pid"] in self._failures:
                self._restarts.append(self._failures[match["pid"]])
            self._failures[match["pid"]] = number
        elif first_rank is not None and not self._is_in_a_table:
            self._failures.clear()
            if first_rank in self._nodes:
                self._reruns.append(self._last_end)
                self._nodes.clear()
            self._nodes.add(first_rank)
            self._is_in_a_table = True
        elif self._is_in_a_table and text.startswith(_TABLES_EDGE):
            self._is_in_a_table, self._last_end = False, number
        elif (self._nodes or self._failures) and any(signs_in(text, _STARTS)):
            self._failures.clear()
            self._nodes.clear()
            self._is_in_a_table = False
