"""Finds the ranks that trail the others."""

import statistics

from rankfilter.read.progress import epoch_of, source_of_step, step_in_fields
from rankfilter.read.status.pace import stride_of
from rankfilter.read.why.job import Rank
from rankfilter.signs.numbers import masked

# A lag counts only if it is more than each of these.
_LEAST_STEPS = 9
_LEAST_LINES = 3  # A rank that logs every 50 steps seems to be up to 50 behind.
_LEAST_SECONDS = 1.0  # The files aren't all read at the same moment.
_LEAST_SPREADS = 6  # Ranks that don't wait for each other drift apart.


def behind_among(peers: list[Rank]) -> dict[Rank, int]:
    """By how many steps. Where steps begin again with each epoch, a rank in an earlier one is behind by more."""
    kinds: dict[str, list[Rank]] = {}
    for rank in peers:
        if rank.steps and source_of_step(rank.steps[-1][1]) != "guess":
            kinds.setdefault(kind_of_step(rank), []).append(rank)
    return {rank: lag for ranks in kinds.values() for rank, lag in _lags(ranks).items()}


def kind_of_step(rank: Rank) -> str:
    """Equal for ranks whose last steps can be compared. One rank's evaluation may count steps of its own."""
    step, line = rank.steps[-1]
    if step_in_fields(line) is not None:
        return ""
    return "a bar's" if line.bar else masked(line.message.replace(",", "").partition(str(step))[0])


def _lags(ranks: list[Rank]) -> dict[Rank, int]:
    positions = {rank: (epoch_of(rank.steps[-1][1]) or 0, rank.steps[-1][0]) for rank in ranks}
    ordered = sorted(ranks, key=positions.__getitem__)
    half, three_quarters = len(ranks) // 2, (len(ranks) - 1) * 3 // 4
    middle, front = ordered[half], ordered[max(half, three_quarters)]  # Most ranks may be behind, and a few far ahead.
    spread = statistics.median_low(abs(step - positions[middle][1]) for _, step in positions.values())
    usual_stride, usual_seconds = stride_of(front) or (1, 0.0)
    lags = {}
    for rank in ordered[: ordered.index(front)]:
        step, front_step = positions[rank][1], positions[front][1]
        lag = front_step - step if step <= front_step else front_step + 1
        if lag > max(_LEAST_STEPS, _LEAST_SPREADS * spread) and not _has_begun_again(rank):
            stride, seconds = stride_of(rank) or (1, 0.0)
            is_brief = 0 < lag * max(seconds, usual_seconds) < _LEAST_SECONDS
            if lag > _LEAST_LINES * max(stride, usual_stride) and not is_brief:
                lags[rank] = lag
    return lags


def _has_begun_again(rank: Rank) -> bool:
    """Its low step then means that it is the first in a new epoch."""
    return rank.steps[-1][0] < rank.steps[0][0]
