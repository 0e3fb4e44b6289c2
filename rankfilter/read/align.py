"""Pairs one rank's occurrences of something with another's, when some may be missing."""

import itertools
import statistics
from collections.abc import Sequence


def by_time(times: Sequence[float], reference: Sequence[float]) -> Sequence[int]:
    """For each of `times`, its position in `reference`, which is at least as long. The order is kept.

    Only as many positions are passed over as are missing, so equal counts pair up whatever the clocks say.
    Otherwise the clocks are taken to agree, unless that fits badly and an offset at either end fits much better.
    """
    if len(times) == len(reference) or not times:
        return range(len(times))
    best, least_cost = _nearest(times, reference, 0.0)
    mean_gap = (reference[-1] - reference[0]) / len(reference)
    if len(times) < 3 or least_cost / len(times) < mean_gap / 4:
        return best
    for offset in (times[0] - reference[0], times[-1] - reference[-1]):
        positions, cost = _nearest(times, reference, offset)
        if cost < least_cost / 2:
            best, least_cost = positions, cost
    return best


def in_bursts(times: list[list[float]]) -> list[list[tuple[int, int]]] | None:
    """Groups the occurrences that come close together in time, each as (rank, position). `times` has each rank's.

    This is for ranks that each miss different occurrences. It returns None if pairing them in order fits the times
    anyway, or if the groups aren't clear.
    """
    reference = max(times, key=len)
    close = statistics.median(later - time for time, later in itertools.pairwise(reference)) / 4
    offsets = ([time - other for time, other in zip(own, reference, strict=False)] for own in times)
    if all(max(own) - min(own) <= 2 * close for own in offsets):
        return None
    bursts: list[dict[int, int]] = []
    start = last = float("-inf")
    for time, rank, position in sorted((t, rank, n) for rank, own in enumerate(times) for n, t in enumerate(own)):
        if time - last > close:
            bursts.append({})
            start = time
        if rank in bursts[-1] or time - start > close:
            return None
        bursts[-1][rank], last = position, time
    return [list(burst.items()) for burst in bursts] if len(bursts) <= 1.5 * len(reference) else None


def _nearest(times: Sequence[float], reference: Sequence[float], offset: float) -> tuple[list[int], float]:
    """The nearest position for each time once `offset` is taken off it, and the sum of the distances."""
    positions, cost, position = [], 0.0, 0
    spare = len(reference) - len(times)  # So many positions may still be passed over.
    for time in times:
        time -= offset
        while spare and abs(reference[position + 1] - time) < abs(reference[position] - time):
            position, spare = position + 1, spare - 1
        positions.append(position)
        cost += abs(reference[position] - time)
        position += 1
    return positions, cost
