"""Picks the lines that may be any process's out of a window, and finds the copies on each console."""

import bisect
import collections
import itertools
from collections.abc import Hashable, Mapping
from operator import attrgetter
from typing import Any

from rankfilter.read.merge.copies import Copies
from rankfilter.read.merge.repeats import Repeats
from rankfilter.read.progress import is_progress
from rankfilter.read.record import DRAWN_OVER, Origin, Record

_line = attrgetter("line")


def is_anyones(origin: Origin) -> bool:
    """Whether several processes may have written under it: it names a node at most."""
    names_a_process = origin.local_rank is not None or origin.pid is not None or "pid=" in (origin.node or "")
    return origin.rank is None and origin.text is not None and not names_a_process


class Consoles:
    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._sizes: dict[Origin, set[int]] = collections.defaultdict(set)

    def copies_in(self, said: Mapping[Any, list[Record]], origins: Mapping[Origin, int]) -> list[list[Record]]:
        """Each line that has copies, with them.

        `said` has the records by their form. `origins` are anyone's, each with the number of its launch's ranks.
        """
        consoles: dict[tuple[str, Origin], list[Record]] = collections.defaultdict(list)
        forms: dict[int, Hashable] = {}  # By the record's id.
        for form, records in enumerate(said.values()):
            for record in records:
                if record.origin in origins and record.logger != DRAWN_OVER and not _is_a_state(record):
                    consoles[record.file, record.origin].append(record)
                    forms[id(record)] = form
        others = _OtherLines(said, forms)
        found = []
        for (_, origin), records in consoles.items():
            records = others.among(sorted(records, key=_line))
            own_forms = [forms.get(id(record)) if record.origin == origin else None for record in records]
            if origins[origin] > 1:
                self._sizes[origin].add(origins[origin])
            copies = Copies(Repeats(records, own_forms, self._exact), self._sizes[origin])
            found += [[records[place] for place in group] for group in copies.groups()]
        return found


def _is_a_state(record: Record) -> bool:
    """A bar's states are thinned out, and not counted."""
    return record.bar is not None and record.bar.is_state


class _OtherLines:
    """The lines of ranks, bars and other nodes. They too show that the job went on between two equal lines."""

    def __init__(self, said: Mapping[Any, list[Record]], forms: Mapping[int, Hashable]) -> None:
        self._forms = forms
        self._steps: dict[str, list[Record]] = collections.defaultdict(list)  # By file.
        self._of_ranks: dict[str, list[Record]] = collections.defaultdict(list)
        for records in said.values():
            origin = records[0].origin
            if origin.rank is None and origin.node is None and id(records[0]) in forms:
                continue
            is_step = is_progress(records[0]) or is_progress(records[-1])
            if origin.rank is None and not is_step:
                continue
            by_file = self._steps if is_step else self._of_ranks
            for record in records:
                if record.origin == origin:  # One writer's are enough.
                    by_file[record.file].append(record)
        for lines in (*self._steps.values(), *self._of_ranks.values()):
            lines.sort(key=_line)

    def among(self, records: list[Record]) -> list[Record]:
        """One console's records, with one of the other lines wherever any stand between two of them."""
        file, own_forms = records[0].file, {self._forms[id(record)] for record in records}
        if not (self._steps[file] or self._of_ranks[file]):
            return records
        mixed = records[:1]
        for before, record in itertools.pairwise(records):
            if record.line > before.line + 1:
                other = _between(self._steps[file], before, record) or _between(self._of_ranks[file], before, record)
                if other and self._forms.get(id(other)) not in own_forms:
                    mixed.append(other)
            mixed.append(record)
        return mixed


def _between(records: list[Record], before: Record, after: Record) -> Record | None:
    place = bisect.bisect(records, before.line, key=_line)
    return records[place] if place < len(records) and records[place].line < after.line else None
