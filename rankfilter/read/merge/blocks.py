"""The copies of a block's further lines. Each is looked for just after a copy of the line before it.

So a `}` that stands twice in each copy of a block is shown twice. `block` always holds the copies of the line before.
"""

import bisect
import itertools
from operator import itemgetter

from rankfilter.read.merge.repeats import SLOWEST, Places, Repeats

_MISSES = 8  # A line that so many more copies of a block lack than have is no part of it.
_FEW = 4  # More lines of one form in each copy, each with its own numbers, are a series of measurements.


def next_in_block(repeats: Repeats, block: Places, place: int) -> Places:
    """Empty unless most copies of the block have that line."""
    alike = repeats.of[place]
    if len(alike) > len(block):
        group = _after_each_copy(repeats, block, place, alike)
    elif len(alike) == len(block):
        group = alike if alike[0] == place and _follow(repeats, block, alike) else []
    else:
        group = _with_other_numbers(repeats, block, place) if repeats.may_vary(place) else []
    return group if 2 * len(group) > len(block) and repeats.are_within(place, group[-1], SLOWEST) else []


def _follow(repeats: Repeats, block: Places, places: Places) -> bool:
    if not (all(map(int.__gt__, places, block)) and repeats.are_free(places)):
        return False
    is_under_way = places[0] < block[-1]
    return is_under_way or all(itertools.starmap(repeats.are_close, itertools.pairwise(places)))


def _after_each_copy(repeats: Repeats, block: Places, place: int, alike: Places) -> Places:
    """From each copy of the block, the one of `alike` that comes next in it. Some copies may lack one."""
    group, sure = [place], _next_sure_line(repeats, block, place)
    for copy, last in enumerate(block[1:], 1):
        start = max(last, group[-1])
        is_bounded = bool(sure) and last < sure[copy]
        candidates = repeats.free(alike, start + 1)
        found = next(candidates, None)
        if found is not None and is_bounded:
            if found >= sure[copy]:
                found = None
            elif found > sure[0] and last < sure[copy - 1]:  # It may be a later line of a copy that is further on.
                found = max(itertools.takewhile(sure[copy].__gt__, candidates), default=found)
        if found is not None and ((is_bounded and sure[0] < block[-1]) or repeats.are_close(start, found)):
            group.append(found)
        elif copy - len(group) > len(group) + _MISSES:
            break
    return group


def _next_sure_line(repeats: Repeats, block: Places, place: int) -> Places:
    """The next line that stands just once in each copy of the block, if there is one."""
    candidates = repeats.by_count.get(len(block), [])
    found = bisect.bisect(candidates, place, key=itemgetter(0))
    return candidates[found] if found < len(candidates) else []


def _with_other_numbers(repeats: Repeats, block: Places, place: int) -> Places:
    """Such lines may as well be one process's list. So each copy of the block must have just one in this place."""
    of_its_form = repeats.of_its_form(place)
    sure = _next_sure_line(repeats, block, place) or [len(repeats.records)]
    start, end = bisect.bisect(of_its_form, block[0]), bisect.bisect(of_its_form, sure[-1])
    group: Places = []
    if end - start == len(block) and of_its_form[start] == place:
        group = of_its_form[start:end] if _follow(repeats, block, of_its_form[start:end]) else []
    elif len(block) < end - start <= _FEW * len(block) and place < block[1]:
        group = _after_each_copy(repeats, block, place, of_its_form)
    return group if len(group) == len(block) and group[-1] <= repeats.reach_of(place) else []
