"""Where each line of a console stands again before the work has gone on, and which have been taken as copies."""

import bisect
import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from rankfilter.read.merge.likeness import FIRST_OF_EACH_PROCESS, likenesses, own_time
from rankfilter.read.progress import is_progress
from rankfilter.read.record import Record

SLOWEST = 600.0  # Seconds from the first copy of a line to the last, at most.

_SAMPLE = 20  # Of the lines between two others, about so many are looked at.
_OTHERS = 0.1  # That share of them may be said only there.
_INSIDE = (" ", "\t", ")", "]", "}")  # A line that begins so belongs to those above it.

Places = list[int]  # Positions among the lines, rising.


class Repeats:
    """Takes a console's records in order. Their `forms` are equal if they differ only in numbers.

    A record whose form is None never folds, but it does stand between the others.
    """

    def __init__(self, records: Sequence[Record], forms: Sequence[Hashable], exact: bool) -> None:
        self.records, self._forms, self._exact = records, forms, exact
        self.is_taken = bytearray(len(records))
        self.named_sizes: set[int] = set()  # So many processes have each named themselves in some line.
        self._by_form = _places_by(forms, range(len(forms)))
        self._forms_of_steps: set[Hashable] = set()
        self._measurements: set[Hashable] = set()
        steps, others = self._alike()
        # The steps of one epoch must be parted from those of the next before they can part anything.
        steps = _parted(steps, _reach(steps, len(records)))
        self._reach = _reach(steps, len(records))
        self.all = sorted(places for places in _parted(steps + others, self._reach) if len(places) > 1)
        self.of = [[place] for place in range(len(records))]  # For each line: itself and those that are like it.
        self.by_count: dict[int, list[Places]] = collections.defaultdict(list)
        for places in self.all:
            self.by_count[len(places)].append(places)
            for place in places:
                self.of[place] = places

    def _alike(self) -> tuple[list[Places], list[Places]]:
        """The lines that are like each other: those that show a step, and the others."""
        steps = [[place] for place in self._by_form.pop(None, []) if is_progress(self.records[place])]
        others: list[Places] = []
        for form, places in self._by_form.items():
            own = [self.records[place] for place in places]
            alike = _places_by(likenesses(own, self._exact) if len(own) > 1 else [None], places)
            if is_progress(own[0]):
                self._forms_of_steps.add(form)
                steps += alike.values()
            else:
                others += alike.values()
            if 2 * len(alike) > len(places):
                self._measurements.add(form)
            if len(alike.get(FIRST_OF_EACH_PROCESS, ())) > 1:
                self.named_sizes.add(len(alike[FIRST_OF_EACH_PROCESS]))
        return steps, others

    def take(self, copies: Places) -> None:
        """Lines with other numbers that have turned out to be copies count as repeated from now on."""
        for place in copies:
            self.is_taken[place] = True
            if len(self.of[place]) == 1:
                self.of[place] = copies

    def free(self, places: Places, start: int) -> Iterator[int]:
        """Those from `start` on that are not taken."""
        later = map(places.__getitem__, range(bisect.bisect_left(places, start), len(places)))
        return itertools.filterfalse(self.is_taken.__getitem__, later)

    def are_free(self, places: Places) -> bool:
        return not any(map(self.is_taken.__getitem__, places))

    def are_close(self, first: int, second: int) -> bool:
        """Whether nearly all the lines between these two are also said before or after them."""
        if second == first + 1:
            return True
        between = self.of[first + 1 : second : 1 + (second - first) // _SAMPLE]
        return sum(first < places[0] and places[-1] < second for places in between) <= _OTHERS * len(between)

    def are_within(self, first: int, last: int, seconds: float) -> bool:
        """Whether the two lines were written within so many seconds, or don't tell their times."""
        began = own_time(self.records[first], self.records[first - 1] if first else None)
        ended = None if began is None else own_time(self.records[last], None)
        return began is None or ended is None or abs(ended - began) <= seconds

    def is_heading(self, place: int) -> bool:
        return not self.records[place].message.startswith(_INSIDE)

    def may_vary(self, place: int) -> bool:
        """Whether its copies may have other numbers. In a step's line, those would be another step's."""
        form = self._forms[place]
        return not self._exact and form is not None and form not in self._forms_of_steps

    def is_a_measurement(self, place: int) -> bool:
        """Whether most lines of its form have numbers of their own."""
        return self._forms[place] in self._measurements

    def of_its_form(self, place: int) -> Places:
        return self._by_form[self._forms[place]]

    def reach_of(self, place: int) -> int:
        """The last place where a copy of it may stand."""
        return self._reach[place]


def _places_by(keys: Iterable[Hashable], places: Iterable[int]) -> dict[Hashable, Places]:
    found: dict[Hashable, Places] = collections.defaultdict(list)
    for key, place in zip(keys, places, strict=True):
        found[key].append(place)
    return found


def _reach(steps: list[Places], count: int) -> list[int]:
    """For each line, the place by which a later step has been printed with all its copies."""
    ends = [count] * count
    for places in steps:
        if places[0]:
            ends[places[0] - 1] = places[-1]
    return list(itertools.accumulate(reversed(ends), min))[::-1]


def _parted(repeats: list[Places], reach: list[int]) -> list[Places]:
    """Split each group of like lines wherever a later step has come between them."""
    parts = []
    for places in repeats:
        if places[-1] <= reach[places[0]]:
            parts.append(places)
            continue
        start = 0
        while start < len(places):
            end = bisect.bisect(places, reach[places[start]], start + 1)
            parts.append(places[start:end])
            start = end
    return parts
