"""Finds the ranks that the others waited for, where no line tells how far each had got in its collectives."""

from rankfilter.read.why import ends, positions
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.nodes import LARGEST_JOB
from rankfilter.read.why.timeline import ABORTED
from rankfilter.read.why.verdict import numbers_of
from rankfilter.signs.sign import Meaning


def by_rank_files(job: Job, waiting: list[Rank]) -> list[Rank] | None:
    """None if the ranks that are missing had died or left, which is for other rules."""
    if _had_a_rank_died(job, waiting):
        return None
    waited_at = {rank.frames[-1] for rank in waiting if rank.frames}

    def was_waiting_too(rank: Rank) -> bool:
        is_at_their_line = bool(rank.frames) and rank.frames[-1] in waited_at
        return bool(rank.lost_a_peer or rank.was_raising or rank.collective or is_at_their_line)

    victims = set(waiting)
    rest = [rank for rank in job.ranks if rank not in victims and not was_waiting_too(rank)]
    if any(rank.state.end and not (rank.got_sigterm or rank.secondary_error) for rank in rest):
        return None
    if rest:
        return rest
    # The watchdog may also end the rank that slept, once the others have told it of their timeout.
    elsewhere = [rank for rank in ends.aborted_by_watchdog(job) if not (rank.collective or rank.secondary_error)]
    return elsewhere if len(elsewhere) < len(waiting) / 2 else []


def _had_a_rank_died(job: Job, waiting: list[Rank]) -> bool:
    gone = ends.silent(job)
    if any(not rank.state.start for rank in gone):
        return True
    # A file of stacks that is empty shows that a rank got no SIGTERM, so it was dead. But after the watchdog's aborts,
    # nobody may have ended a rank that sleeps beside the others on their node.
    waiting_nodes = {rank.state.origin.node for rank in waiting}
    may_sleep = ends.aborted_by_watchdog(job) and all(rank.state.origin.node in waiting_nodes for rank in gone)
    return any(rank.state.stack for rank in gone) and not may_sleep


def by_console(job: Job, waiting: list[Rank]) -> list[Rank]:
    """The ranks of which no timeout is seen, unless the console may simply lack their lines."""
    victims = {*waiting, *(rank for rank in job.ranks if rank.secondary_error), *positions.arrived(job)}
    # A dump would have shown it if others waited for its rank.
    cleared = {*victims, *filter(positions.has_a_dump, job.ranks)}
    rest = set(range(min(job.least_size, LARGEST_JOB))).difference(numbers_of(cleared))
    if not (waiting and _are_few(job, rest, len(victims))) or _were_out_of_step(waiting):
        return []
    suspects = ends.ranks_numbered(job, rest)
    return [] if any(_may_be_filtered(rank, job, victims) for rank in suspects) else suspects


def _were_out_of_step(waiting: list[Rank]) -> bool:
    """Then they may have waited for each other, and the silent ranks were ended before they could say so too."""
    ops = {rank.collective.op for rank in waiting if rank.collective}
    return sum(bool(positions.NEEDS_EVERYONE.search(op)) for op in ops) > 1


def _are_few(job: Job, suspects: set[int], victims: int) -> bool:
    is_size_known = job.size or job.reports(Meaning.TOLD_TO_END, Meaning.WORKER)
    if is_size_known and job.least_size == 2:
        return True
    were_ended = suspects.issubset(numbers_of(rank for rank in job.ranks if rank.state.told_to_end))
    if were_ended and len(suspects) < victims:
        return True
    are_in_a_row = len(suspects) > 1 and max(suspects) - min(suspects) == len(suspects) - 1
    may_be_a_missing_node = are_in_a_row and suspects.isdisjoint(numbers_of(job.ranks))
    return len(suspects) <= victims / 2 and not may_be_a_missing_node


def _may_be_filtered(rank: Rank, job: Job, victims: set[Rank]) -> bool:
    """Launchers can hide the output of all ranks but the first. And no watchdog aborts a rank without a word."""
    if rank.last_line or job.nodes:  # A node's own line shows that rankfilter runs there, and that hides no error.
        return False
    return numbers_of(victims) == [0] or rank.status == ABORTED
