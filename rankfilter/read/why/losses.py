"""Adds up what failures have cost over many launches."""

import collections
import itertools
from typing import NamedTuple

from rankfilter.read.why.history import LOOKED_BACK
from rankfilter.read.why.outcome import Outcome, Step

_LONGEST_WAIT = 3600.0  # Seconds. A rerun that comes later, and isn't the same job requeued, waited for a person.


class Totals(NamedTuple):
    running_s: float
    lost_s: float
    steps_redone: int
    by_cause: dict[str, int]  # The commonest first.
    nodes: dict[str, int]  # Those that were blamed more than once for a fault that may be theirs.


def totals_of(outcomes: list[Outcome]) -> Totals:
    """`outcomes` are oldest first."""
    waiting: dict[str, list[Outcome]] = collections.defaultdict(list)  # By place, failed launches without a rerun.
    highest: dict[int, Step] = {}  # By failed launch, the furthest step of it and of those that it is a rerun of.
    lost, redone = 0.0, 0
    for now in outcomes:
        before = None
        if failed := _launch_that_is_rerun_by(now, waiting):
            waiting[failed.place].remove(failed)
            lost += _lost_between(failed, now)
            before = highest.get(failed.number)
        redone += _steps_redone(now, before)
        if now.has_failed:
            waiting[now.place].append(now)
            furthest = now.last if now.last and now.last.is_after(before) else before
            if furthest:
                highest[now.number] = furthest
    for failed in itertools.chain(*waiting.values()):
        lost += _since(failed.last.time if failed.last else failed.started, failed.ended)
    causes = collections.Counter(own.cause.value if own.cause else "unknown" for own in outcomes if own.has_failed)
    nodes = collections.Counter(node for own in outcomes for node in sorted(own.suspects))
    return Totals(
        round(sum(_since(own.started, own.ended) for own in outcomes), 3),
        round(lost, 3),
        redone,
        dict(causes.most_common()),
        {node: count for node, count in nodes.most_common() if count > 1},
    )


def _launch_that_is_rerun_by(now: Outcome, waiting: dict[str, list[Outcome]]) -> Outcome | None:
    """Of several, the latest that had the same command, or else the latest."""
    candidates = [own for there in waiting.values() for own in there[-LOOKED_BACK:] if now.is_rerun_of(own)]
    return max(candidates, key=lambda own: (own.command == now.command, own.number), default=None)


def _steps_redone(now: Outcome, before: Step | None) -> int:
    """`before` is the furthest step of the launches that it is a rerun of."""
    if not (before and now.first and now.last) or now.first.is_after(before):
        return 0
    last_redone = before if now.last.is_after(before) else now.last
    return max(0, last_redone.number - now.first.number + 1)


def _lost_between(failed: Outcome, rerun: Outcome) -> float:
    """From when the failed launch had done the step at which the rerun begins, until the rerun has done that."""
    kept_until = failed.started
    if failed.first and failed.last:
        share = _share_before(rerun.first or failed.last, failed.first, failed.last)
        began, last = failed.first.time or failed.started, failed.last.time  # A printed step may have no time.
        kept_until = began + (last - began) * share if began and last else 0.0
    wait, is_requeued = _since(failed.ended, rerun.started), failed.run_id and failed.run_id == rerun.run_id
    start_up = _since(rerun.started, rerun.first.time) if rerun.first else 0.0
    return _since(kept_until, failed.ended) + (wait if is_requeued or wait < _LONGEST_WAIT else 0) + start_up


def _share_before(step: Step, first: Step, last: Step) -> float:
    """How much of the way from `first` to `last` lies before it. Where steps begin again, the epochs tell."""
    shares = [0.0, (step.number - first.number) / max(1, last.number - first.number)]
    if step.epoch is not None and first.epoch is not None and last.epoch is not None:
        shares.append((step.epoch - first.epoch) / max(1, last.epoch - first.epoch + 1))
    return 1.0 if step.is_after(last) else min(1.0, max(shares))


def _since(earlier: float, later: float) -> float:
    """0 if a time is unknown."""
    return max(0.0, later - earlier) if earlier else 0.0
