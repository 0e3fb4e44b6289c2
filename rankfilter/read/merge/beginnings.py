"""The copies of a block's first line. They follow it at once, or are as many as the job has processes."""

import itertools
from collections.abc import Iterable

from rankfilter.read.merge.repeats import SLOWEST, Places, Repeats

_AT_ONCE = 10.0  # Seconds from the first copy to the last.
_PROOF = 3  # So many lines that each come N times at once show that N processes write.


def sizes_shown(repeats: Repeats) -> set[int]:
    """How many processes write here. The job, a node and the launchers may each have their own number."""
    sizes = set(repeats.named_sizes)
    for count, alike in repeats.by_count.items():
        proofs = (places for places in alike if repeats.is_heading(places[0]) and _all_at_once(repeats, places))
        if len(list(itertools.islice(proofs, _PROOF))) == _PROOF:
            sizes.add(count)
    return sizes


def first_in_block(repeats: Repeats, sizes: set[int], place: int) -> Places:
    alike = repeats.of[place]
    if len(alike) == 1:
        return _one_of_each_process(repeats, sizes, place) if sizes and repeats.may_vary(place) else []
    if not repeats.is_heading(place):
        return _without_a_heading(repeats, sizes, place)
    if alike[0] == place and len(alike) in sizes and _may_stand_apart(repeats, sizes, alike):
        return alike
    return _at_once(repeats, repeats.free(alike, place))


def _at_once(repeats: Repeats, places: Iterable[int]) -> Places:
    """As many of them as follow the first within seconds, with little between them that isn't repeated too."""
    group: Places = []
    for place in places:
        if group and not (repeats.are_close(group[-1], place) and repeats.are_within(group[0], place, _AT_ONCE)):
            break
        group.append(place)
    return group


def _all_at_once(repeats: Repeats, places: Places) -> bool:
    return _at_once(repeats, places) == places and repeats.are_free(places)


def _may_stand_apart(repeats: Repeats, sizes: set[int], alike: Places) -> bool:
    """A rule of dashes is drawn anywhere, and a line may come again by chance, above all just twice."""
    has_words = any(map(str.isalpha, repeats.records[alike[0]].message))
    is_by_chance = (len(alike) == 2 and max(sizes) > 2) or repeats.is_a_measurement(alike[0])
    if is_by_chance or not has_words:
        return False
    return repeats.are_free(alike) and repeats.are_within(alike[0], alike[-1], SLOWEST)


def _one_of_each_process(repeats: Repeats, sizes: set[int], place: int) -> Places:
    """Lines that differ in numbers, if the console has just as many of them as it has processes."""
    places = repeats.of_its_form(place)
    if len(places) < 3 or len(places) not in sizes or places[0] != place or not repeats.is_heading(place):
        return []
    return places if places[-1] <= repeats.reach_of(place) and _all_at_once(repeats, places) else []


def _without_a_heading(repeats: Repeats, sizes: set[int], place: int) -> Places:
    """An indented line begins a block only where the headings differ, or came before the window."""
    alike = repeats.of[place]
    if alike[0] == place and all(repeats.is_heading(other - 1) for other in alike) and _all_at_once(repeats, alike):
        return alike
    adjacent: Places = []
    for other in itertools.islice(repeats.free(alike, place), max(sizes, default=0) + 1):
        if other != place + len(adjacent):
            break
        adjacent.append(other)
    return adjacent if len(adjacent) in sizes else []
