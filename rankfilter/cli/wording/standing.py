"""The sentences about a job that is still running, for `status` and `why`."""

import os
import statistics
from collections.abc import Iterable

from rankfilter.cli.output import shortened
from rankfilter.identity.ranks import named
from rankfilter.read.status.standing import Standing, last_words
from rankfilter.read.why.job import Rank
from rankfilter.read.why.notes import JobNote
from rankfilter.read.why.verdict import numbers_of

ASK_FOR_STACKS = "`rankfilter stacks` on the job's nodes shows what each rank is doing."


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def who(ranks: Iterable[Rank]) -> str:
    """As in `rank 3` or `actor ranks 0-1 and critic rank 2`."""
    by_role: dict[str, list[Rank]] = {}
    for rank in ranks:
        by_role.setdefault("" if rank.role == "default" else f"{rank.role} ", []).append(rank)
    parts = [role + (shortened(named(numbers_of(own)), 50) or "a process") for role, own in by_role.items()]
    return " and ".join(parts)


def place_of(rank: Rank) -> str | None:
    """The innermost line of the program's own that it was at, and the collective if it was in one."""
    frame = (rank.collective and rank.collective.caller) or next(
        (frame for frame in reversed(rank.frames) if frame.is_users), next(reversed(rank.frames), None)
    )
    waits = f", in {rank.collective.op}" if rank.collective else ""
    return frame and f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}{waits}"


def sentences_of(standing: Standing) -> list[str]:
    """The most important comes first."""
    running, said = standing.ranks_that_are("running"), []
    if failed := standing.ranks_that_are("failed"):
        said.append(f"{who(failed)} failed.")
    if gone := standing.ranks_that_are("gone"):
        said.append(f"{who(gone)} {_is(gone)} gone, and logged no exit.")
    if standing.has_stopped:
        said += _all_stopped(standing)
    elif silent := list(standing.silent):
        age, has = duration(min(standing.silent.values())), "have" if len(silent) > 1 else "has"
        said.append(f"{who(silent)}{_on(silent)} {has} been silent for {age}{_step(silent, 'since')}.")
    if behind := [rank for rank in standing.behind if rank not in standing.different]:
        lags = sorted(standing.behind[rank] for rank in behind)
        lag = f"{lags[0]} to {lags[-1]}" if lags[0] != lags[-1] else lags[0]
        said.append(f"{who(behind)}{_on(behind)} {_is(behind)} {lag} steps behind.")
    if running and not said:
        said.append(f"The job is running{_step(running, 'at')}.")
    if waiting := standing.waiting:
        said.append(f"{who(waiting)} {_is(waiting)} waiting in run_once for {who(standing.primaries) or 'a primary'}.")
    if standing.missing:
        said.append(f"There is no file of {who(standing.missing)} here.")
    ended = f"The job has ended{_step(list(standing.states), 'after')}."
    return [text[0].upper() + text[1:] for text in (said if running or standing.is_alarming else [ended, *said])]


def _all_stopped(standing: Standing) -> list[str]:
    usual = [rank for rank in standing.silent if rank not in standing.different] or list(standing.silent)
    ages = list(standing.silent.values())
    is_whole = len(standing.ranks_that_are("running")) == len(standing.states)
    roles = {rank.role for rank in standing.states} - {rank.role for rank in standing.silent}
    subject = "All ranks" if is_whole and not roles and len(standing.states) > 1 else who(standing.silent)
    at_once = " at once," if len(ages) > 1 and statistics.median(ages) - min(ages) < min(ages) / 2 else ""
    said = [f"{subject} stopped{at_once} {duration(min(ages))} ago{_step(usual, 'after')}."]
    if different := standing.different:
        first, verb = different[0], "differ" if len(different) > 1 else "differs"
        line = last_words(first)
        if first.answered_frames:
            how = f"at {place_of(first)}"
        elif first.step is not None and first.step != usual[0].step:
            how = f"at step {first.step}"
        else:
            how = f"last said: {shortened(line.message.splitlines()[0] if line and line.message else '', 80)}"
        said.append(f"{who(different)}{_on(different)} {verb}, {how}.")
    return said


def note_line(note: JobNote) -> str:
    step = f" at step {note.step}" if note.step is not None else ""
    if note.kind == "not_finite":
        later = " It was finite again later." if note.has_recovered else ""
        when = f"{step}, first" if step else ""
        return f"The value {note.field} stopped being finite{when} on {who(note.ranks)}.{later}"
    first_line = note.message.strip().partition("\n")[0]
    return f"Only {who(note.ranks)} logged this{step}: {first_line}"


def _is(ranks: list[Rank]) -> str:
    return "are" if len(ranks) > 1 else "is"


def _on(ranks: list[Rank]) -> str:
    nodes = {rank.host for rank in ranks}
    return f" on {shortened(node, 40)}" if len(nodes) == 1 and (node := nodes.pop()) else ""


def _step(ranks: list[Rank], word: str) -> str:
    steps = [rank.step for rank in ranks if rank.step is not None]
    return f", {word} step {statistics.median_high(steps)}" if steps else ""
