"""Finds the copies among the lines of a console that several processes wrote without saying who they are.

The lines are taken in order. Each either goes on with the block of the line before it, or may begin one.
"""

import collections
import itertools

from rankfilter.read.merge.beginnings import first_in_block, sizes_shown
from rankfilter.read.merge.blocks import next_in_block
from rankfilter.read.merge.repeats import Places, Repeats

_GAP = 3  # So many lines in a row without copies end a block.


class Copies:
    """`sizes` are the numbers of processes that are known to write here. Those that it finds are added."""

    def __init__(self, repeats: Repeats, sizes: set[int]) -> None:
        sizes |= sizes_shown(repeats)
        self._repeats, self._sizes = repeats, sizes
        self._block: Places = []  # The copies of the latest line that had any.
        self._led_by: dict[int, Places] = {}  # The groups so far, by their first line.
        self._short: dict[tuple[int, int], list[Places]] = collections.defaultdict(list)  # By text and block's size.

    def groups(self) -> list[Places]:
        """Each line that has copies, with them."""
        if not (self._repeats.all or self._sizes):
            return []
        for place, is_taken in enumerate(self._repeats.is_taken):
            if not is_taken:
                self._add(self._group_of(place) or [place])
        filled = (group for (_, size), groups in self._short.items() for group in _filled(groups, size))
        return [*self._led_by.values(), *(group for group in filled if len(group) > 1)]

    def _group_of(self, place: int) -> Places:
        """While the copies of a block are under way, they decide. After them, a line may have more copies."""
        repeats = self._repeats
        if len(above := self._led_by.get(place - 1, [])) == len(repeats.of[place]):
            self._block = above  # Lines of another block may have come between.
        is_under_way = self._is_under_way(place)
        may_go_on = is_under_way or (self._block and any(repeats.is_taken[max(0, place - _GAP) : place]))
        in_block = next_in_block(repeats, self._block, place) if may_go_on else []
        if in_block and is_under_way and (len(self._block) in self._sizes or not self._sizes):
            return in_block
        return max(in_block, first_in_block(repeats, self._sizes, place), key=len)

    def _add(self, group: Places) -> None:
        place = group[0]
        if self._lacks_copies(group):
            self._short[self._repeats.of[place][0], len(self._block)].append(group)
            self._repeats.take(group)
        elif len(group) > 1:
            self._led_by[place] = group
            self._repeats.take(group)
            if len(group) >= len(self._block) or not self._is_under_way(place):
                self._block = group  # What only some copies have doesn't end a block.

    def _is_under_way(self, place: int) -> bool:
        return bool(self._block) and place < self._block[-1]

    def _lacks_copies(self, group: Places) -> bool:
        """Whether it is of a line that the block has several times, and was not found in each of its copies."""
        place, size = group[0], len(self._block)
        alike = self._repeats.of[place]
        if not len(group) < size < len(alike):
            return False
        if len(alike) % size != 0 or not self._repeats.is_taken[place - 1]:
            return False
        return self._is_under_way(place) or (alike[0], size) in self._short


def _filled(groups: list[Places], size: int) -> list[Places]:
    """Where copies are interleaved, a `}` may be taken for another's. Those that are left over then fill the gaps."""
    count = max(sum(map(len, groups)) // size, sum(len(group) > 1 for group in groups))
    groups = sorted(groups, key=len, reverse=True)
    spare = itertools.chain.from_iterable(groups[count:])
    return [[*group, *itertools.islice(spare, size - len(group))] for group in groups[:count]]
