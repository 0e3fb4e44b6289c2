"""Finds where a value first stopped being finite, and blames that rank if the job then failed of it."""

import re
from typing import NamedTuple

from rankfilter.read.record import Record
from rankfilter.read.why.evidence import proof_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.progress import step_of
from rankfilter.read.why.sign import Cause
from rankfilter.read.why.values import values_of
from rankfilter.read.why.verdict import Reason, Verdict, finding

_TELLS_OF_IT = re.compile(r"(?i)(?<![a-z])(?:is_?)?(?:nans?|inf|infinity|(?:non-?|(?<=is )in)?finite)(?![a-z])|diverge")


class Onset(NamedTuple):
    field: str
    ranks: list[Rank]  # Those that had it first.
    record: Record

    @property
    def step(self) -> int | None:
        return step_of(self.record)


def onsets_in(job: Job, lasting: bool = False) -> list[Onset]:
    """For each field, earliest first. With `lasting`, only values that never became finite again count."""
    by_field: dict[str, dict[Rank, Record]] = {}
    for rank in job.ranks or job.others:
        for name, not_finite in rank.state.not_finite.items():
            if record := rank.state.lasting_onset(name) if lasting else not_finite.first:
                by_field.setdefault(name, {})[rank] = record
    onsets = []
    for name, records in by_field.items():
        first = min(records.values(), key=_order)
        step = step_of(first)
        ranks = [rank for rank, own in records.items() if own is first or (step is not None and step_of(own) == step)]
        onsets.append(Onset(name, ranks, first))
    return sorted(onsets, key=lambda onset: (_order(onset.record)[0], len(onset.ranks), onset.record.time))


def _order(record: Record) -> tuple[float, str]:
    """By step, since clocks differ."""
    step = step_of(record)
    return float("inf") if step is None else step, record.time


def _logs(rank: Rank, name: str) -> bool:
    return name in rank.state.not_finite or any(name in values_of(record) for record in rank.state.progress)


def traced_to_its_onset(job: Job, verdict: Verdict) -> Verdict:
    """An all-reduce spreads a NaN, so the rank that raises needn't be the one where it began."""
    error = verdict.error
    if not (error and verdict.verdict in ("error", "all_failed") and verdict.cause in (Cause.NUMERICS, Cause.PROGRAM)):
        return verdict
    last_lines = "\n".join([*error.trace.strip().splitlines()[-3:], error.text])
    is_about_it = verdict.cause is Cause.NUMERICS or _TELLS_OF_IT.search(re.sub(r'File ".*', "", last_lines))
    if not (is_about_it and (onsets := onsets_in(job, lasting=True))):
        return verdict
    onset, peers = onsets[0], [rank for rank in job.ranks if rank.role == onsets[0].ranks[0].role]
    found = finding(Reason.NOT_FINITE, onset.ranks, [proof_of(onset.record)], field=onset.field, step=onset.step)
    # Where only one rank logs its values, the logs don't show that it began there.
    if len(onset.ranks) >= sum(_logs(rank, onset.field) for rank in peers):
        return Verdict(verdict.verdict, [*verdict.findings, found], verdict.culprits, error, Cause.NUMERICS)
    victims = [rank for rank in job.ranks if rank.raised]
    return Verdict("error", [found], onset.ranks, error, Cause.NUMERICS, victims=victims)
