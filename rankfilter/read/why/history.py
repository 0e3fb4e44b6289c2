"""What the launches before a failed one add to its verdict: has this happened before, and did the job get on since?"""

import itertools
from typing import NamedTuple

from rankfilter.read.why.outcome import FROM_OUTSIDE, Outcome

LOOKED_BACK = 20  # Launches.
_SHORT = 3600.0  # Seconds. A longer launch that logs no step may well have made progress.
_ALIKE = 60.0  # Seconds by which the same failure may come sooner or later after the last step.


class History(NamedTuple):
    """Each list has launches' numbers, oldest first."""

    nodes: dict[str, list[int]]  # The blamed nodes that were blamed before, and when.
    is_the_machines: bool  # The message itself points to the machine.
    repeats: list[int]  # They failed in the same way, and the job has made no progress since.
    got_past: int | None  # It failed in the same way, and a rerun got further.
    fruitless: int  # So many launches in a row, this one included, failed without reaching a new step.


def history_of(now: Outcome, before: list[Outcome]) -> History:
    """`before` are the launches before a failed one, oldest first."""
    nodes = {node: [own.number for own in before if node in own.suspects] for node in sorted(now.suspects)}
    earlier = [own for own in reversed(before) if now.is_rerun_of(own)]
    alike = [own for own in earlier if now.failure and now.failure.is_like(own.failure)]
    passed = (own for own in earlier if own not in alike)
    last_pass = next((own.number for own in passed if own.is_ok or own.is_beyond(now)), 0)
    since = [own for own in alike if own.number > last_pass]
    first_as_far = min((own.number for own in since if not now.is_beyond(own)), default=now.number)
    repeats = [own for own in since if own.number >= first_as_far]
    return History(
        {node: numbers for node, numbers in nodes.items() if numbers},
        now.is_the_machines,
        [own.number for own in reversed(repeats)] if _is_stuck(now, repeats) else [],
        alike[0].number if alike and not repeats else None,
        _fruitless(now, earlier),
    )


def _is_stuck(now: Outcome, repeats: list[Outcome]) -> bool:
    """The same moment twice is no chance. A failure that comes at random may well come sooner the second time."""
    if not repeats or _may_have_got_on_unseen(now):
        return False
    if len(repeats) > 1:
        return True
    ours, theirs = now.reached, repeats[0].reached
    if ours is None or theirs is None:
        return ours is None and theirs is None
    # A job that seldom logs may fail at any time between two of its lines.
    delays = (now.ended - ours.time, repeats[0].ended - theirs.time) if ours.time and theirs.time else (0, 0)
    return not theirs.is_after(ours) and abs(delays[0] - delays[1]) < _ALIKE


def _may_have_got_on_unseen(launch: Outcome) -> bool:
    return launch.reached is None and launch.ended - launch.started > _SHORT


def _fruitless(now: Outcome, earlier: list[Outcome]) -> int:
    """`earlier` has the latest first. A stop from outside is no fault of the job's, and doesn't count."""
    failed = itertools.takewhile(lambda own: own.has_failed, [now, *earlier])
    count, best = 0, None
    for own in reversed(list(failed)):
        if own.reached and (best is None or own.is_beyond(best)):
            count, best = 0, own
        elif _may_have_got_on_unseen(own):
            count = 0
        elif own.cause not in FROM_OUTSIDE:
            count += 1
    return count
