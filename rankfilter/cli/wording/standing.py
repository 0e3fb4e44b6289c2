"""The sentences about a job that is still running, for `status` and `why`."""

import statistics
from collections.abc import Iterable

from rankfilter.cli.output import shortened
from rankfilter.cli.wording.summary import summary_of
from rankfilter.frames import place_in
from rankfilter.identity.ranks import named
from rankfilter.read.status.standing import Standing, last_words
from rankfilter.read.why.job import Rank
from rankfilter.read.why.notes import JobNote
from rankfilter.read.why.verdict import numbers_of

_MOST_PAUSES = 3

ASK_FOR_STACKS = "`rankfilter stacks` shows what each rank is doing."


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
    was_last_seen_pausing = rank.is_stalled or (rank.saved_frames and rank.frames is rank.saved_frames)
    if rank.pause and was_last_seen_pausing:
        place, call = rank.pause.place, rank.pause.waits_in
    else:
        place, call = place_in(rank.frames), rank.collective.op if rank.collective else None
    if call:
        return f"{place}, in {call}"
    return place or None


def sentences_of(standing: Standing) -> list[str]:
    """The most important comes first."""
    running, sentences = standing.ranks_that_are("running"), _troubles(standing)
    if running and not sentences:
        sentences = [f"The job is running{_step(running, 'at')}.", *_pauses(standing)]
    if not (running or standing.is_alarming):
        sentences.insert(0, f"The job has ended{_step(list(standing.states), 'after')}.")
    if waiting := standing.waiting:
        primaries = who(standing.primaries) or "a primary"
        sentences.append(f"{who(waiting)} {_is(waiting)} waiting in run_once for {primaries}.")
    if standing.missing:
        sentences.append(f"There is no {'line' if standing.job.nodes else 'file'} of {who(standing.missing)} here.")
    return [text[0].upper() + text[1:] for text in sentences]


def _troubles(standing: Standing) -> list[str]:
    sentences = []
    if standing.failure and not standing.has_stopped:
        sentences.append(summary_of(standing.job, standing.failure).removesuffix(".") + ".")
    if failed := standing.ranks_that_are("failed"):
        sentences.append(f"{who(failed)} failed.")
    if gone := standing.ranks_that_are("gone"):
        sentences.append(f"{who(gone)} {_is(gone)} gone, and logged no exit.")
    if standing.has_stopped:
        sentences += _all_stopped(standing)
    elif silent := list(standing.silent):
        age = duration(min(standing.silent.values()))
        has = "have" if len(silent) > 1 else "has"
        sentences.append(f"{who(silent)}{_on(silent)} {has} been silent for {age}{_step(silent, 'since')}.")
    if behind := [rank for rank in standing.behind if rank not in standing.different]:
        lags = sorted(standing.behind[rank] for rank in behind)
        lag = f"{lags[0]} to {lags[-1]}" if lags[0] != lags[-1] else lags[0]
        sentences.append(f"{who(behind)}{_on(behind)} {_is(behind)} {lag} {'step' if lag == 1 else 'steps'} behind.")
    return sentences


def _pauses(standing: Standing) -> list[str]:
    """What the monitors saw, and no more: a pause may be a long step, a checkpoint or a hang."""
    groups: dict[tuple[str, str | None], list[Rank]] = {}
    for rank in standing.pausing:
        if rank.saved_frames and rank.pause and rank.pause.state != "run_once":
            groups.setdefault((rank.pause.state, place_of(rank)), []).append(rank)
    sentences = []
    for (state, place), ranks in sorted(groups.items(), key=lambda group: len(group[1]))[:_MOST_PAUSES]:
        seen = {"idle": "idle", "debugger": "in a debugger"}.get(state, "last seen")
        sentences.append(f"{who(ranks)} {'were' if len(ranks) > 1 else 'was'} {seen} at {place}.")
    return sentences


def _all_stopped(standing: Standing) -> list[str]:
    usual = [rank for rank in standing.silent if rank not in standing.different] or list(standing.silent)
    ages = list(standing.silent.values())
    subject = "All ranks" if _is_the_whole_job_silent(standing) else who(standing.silent)
    at_once = " at once," if len(ages) > 1 and statistics.median(ages) - min(ages) < min(ages) / 2 else ""
    has_quiet_ranks = any(rank.state.is_quiet for rank in usual)  # A console has no steps of those.
    step = _step(list(standing.states) if has_quiet_ranks else usual, "after")
    sentences = [f"{subject} stopped{at_once} {duration(min(ages))} ago{step}."]
    if different := standing.different:
        verb = "differ" if len(different) > 1 else "differs"
        sentences.append(f"{who(different)}{_on(different)} {verb}, {_how_it_differs(different[0], usual[0])}.")
    return sentences


def _is_the_whole_job_silent(standing: Standing) -> bool:
    if len(standing.states) < 2 or set(standing.states.values()) != {"running"}:
        return False
    has_every_role = {rank.role for rank in standing.states} <= {rank.role for rank in standing.silent}
    return has_every_role and all(rank in standing.silent for rank in standing.states if rank.state.is_quiet)


def _how_it_differs(rank: Rank, usual: Rank) -> str:
    if rank.saved_frames or rank.is_stalled:
        return f"at {place_of(rank)}"
    if rank.pause and rank.pause.place:
        return f"last seen at {rank.pause.place}"
    if rank.step is not None and rank.step != usual.step:
        return f"at step {rank.step}"
    line = last_words(rank)
    said = line.message.splitlines()[0] if line and line.message else ""
    return f"last said: {shortened(said, 80)}"


def note_line(note: JobNote) -> str:
    step = f" at step {note.step}" if note.step is not None else ""
    if note.kind == "not_finite":
        later = " It was finite again later." if note.has_recovered else ""
        return f"The value {note.field} stopped being finite{step}{_where_it_began(note)}.{later}"
    if note.kind == "differs":
        return f"Only {who(note.ranks)}{_on(note.ranks)} started with {note.message}."
    first_line = note.message.strip().partition("\n")[0]
    return f"Only {who(note.ranks)} logged this{step}: {first_line}"


def _where_it_began(note: JobNote) -> str:
    if not numbers_of(note.ranks):
        return ""
    if not note.was_first:
        return f"; only {who(note.ranks)} logs it" if len(note.ranks) == 1 else f" on {who(note.ranks)}"
    return f" on {who(note.ranks)}" if note.step is None else f", first on {who(note.ranks)}"


def _is(ranks: list[Rank]) -> str:
    return "are" if len(ranks) > 1 else "is"


def _on(ranks: list[Rank]) -> str:
    nodes = {rank.host for rank in ranks}
    return f" on {shortened(node, 40)}" if len(nodes) == 1 and (node := nodes.pop()) else ""


def _step(ranks: list[Rank], word: str) -> str:
    steps = [rank.step for rank in ranks if rank.step is not None]
    return f", {word} step {statistics.median_high(steps)}" if steps else ""
