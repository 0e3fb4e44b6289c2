"""Finds where a value first stopped being finite, and blames that rank if the job then failed of it."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from rankfilter.read.record import Record
from rankfilter.read.why.evidence import Error, proof_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.progress import epoch_of, step_of
from rankfilter.read.why.sign import Cause
from rankfilter.read.why.values import values_of
from rankfilter.read.why.verdict import Reason, Verdict, finding

_SPEAKS_OF_NAN = re.compile(
    r"(?<![a-z])(?:is_?)?(?:nans?|inf|infinity|(?:non-?|(?<=is )in)?finite)(?![a-z])|\bdiverg(?:e[ds]?|ing|ence)\b"
    r"|elements of input should be between 0 and 1",  # This is how binary cross entropy refuses a NaN.
    re.IGNORECASE,
)
_PATH = re.compile(r"(?<!\S)\S{0,200}?/(?:\S{0,200}?/|\S{0,200}?\.\w)\S*")  # "NaN/Inf" is none.
_IS_TRAINED_ON = re.compile(r"loss|grad|norm(?!al)", re.IGNORECASE)


class Onset(NamedTuple):
    field: str
    ranks: list[Rank]  # Those that had it first.
    record: Record

    @property
    def step(self) -> int | None:
        return step_of(self.record)


def onsets_in(job: Job, lasting: bool = False) -> list[Onset]:
    """For each field, earliest first. With `lasting`, only values that never became finite again count.

    Clocks differ, so only epochs and steps tell which rank was first. Without them, all ranks that had it are named.
    """
    by_field: dict[str, dict[Rank, Record]] = {}
    for rank in job.ranks or job.others:
        for name, not_finite in rank.state.not_finite.items():
            if record := rank.state.lasting_onset(name) if lasting else not_finite.first:
                by_field.setdefault(name, {})[rank] = record
    onsets = []
    for name, records in by_field.items():
        positions = dict(zip(records, _positions(list(records.values())), strict=True))
        earliest = min(positions.values())
        ranks = [rank for rank, position in positions.items() if position == earliest]
        onsets.append(Onset(name, ranks, min((records[rank] for rank in ranks), key=lambda record: record.time)))
    by_name = dict(zip(by_field, _positions([onset.record for onset in onsets]), strict=True))
    return sorted(onsets, key=lambda onset: (by_name[onset.field], len(onset.ranks), onset.record.time))


def _positions(records: list[Record]) -> list[tuple[float, float]]:
    """Each record's epoch and step. Steps may begin again with each epoch, which counts if all records give one."""
    epochs = [epoch for record in records if (epoch := values_of(record).get("epoch", epoch_of(record))) is not None]
    if len(epochs) < len(records) or not all(map(math.isfinite, epochs)):
        epochs = [0] * len(records)
    steps = (math.inf if (step := step_of(record)) is None else step for record in records)
    return list(zip(epochs, steps, strict=True))


def traced_to_its_onset(job: Job, verdict: Verdict) -> Verdict:
    """An all-reduce spreads a NaN, so the rank that raises needn't be the one where it began."""
    error = verdict.error
    if not (error and verdict.verdict in ("error", "all_failed") and verdict.cause in (Cause.NUMERICS, Cause.PROGRAM)):
        return verdict
    complaint = _complaint_of(error)
    if not (verdict.cause is Cause.NUMERICS or _SPEAKS_OF_NAN.search(complaint)):
        return verdict
    onset = _fatal_onset(job, verdict.culprits or job.ranks, complaint)
    if not onset:  # The rank may have raised before it logged the value.
        return replace(verdict, cause=Cause.NUMERICS) if _IS_TRAINED_ON.search(complaint) else verdict
    peers = [rank for rank in job.ranks if rank.role == onset.ranks[0].role]
    found = finding(Reason.NOT_FINITE, onset.ranks, [proof_of(onset.record)], field=onset.field, step=onset.step)
    # Where only one rank logs its values, the logs don't show that it began there.
    if len(onset.ranks) >= sum(_logs(rank, onset.field) for rank in peers):
        return Verdict(verdict.verdict, [*verdict.findings, found], verdict.culprits, error, Cause.NUMERICS)
    victims = [rank for rank in job.ranks if rank.raised]
    return Verdict("error", [found], onset.ranks, error, Cause.NUMERICS, victims=victims)


def _complaint_of(error: Error) -> str:
    """The error's text without paths, and the `assert` that raised it. Other code may use infinity as it likes."""
    asserts = [line for line in error.trace.strip().splitlines()[-3:] if line.lstrip().startswith("assert")]
    return "\n".join([*asserts, _PATH.sub("", error.text[:10_000])])


def _fatal_onset(job: Job, raisers: list[Rank], complaint: str) -> Onset | None:
    """The earliest that can explain the error. A metric such as a class's accuracy may be NaN and do no harm."""
    onsets = onsets_in(job, lasting=True)
    words = set(re.findall(r"\w+", complaint.lower()))
    named = [onset for onset in onsets if re.split(r"[/. ]", onset.field.lower())[-1] in words]
    trained_on = [onset for onset in onsets if _IS_TRAINED_ON.search(onset.field)]
    reached = [onset for onset in onsets if all(onset.field in rank.state.not_finite for rank in raisers)]
    likely = [onset for onset in onsets if onset in named or (onset in trained_on and onset in reached)]
    return next(iter(likely or trained_on or reached), None)


def _logs(rank: Rank, name: str) -> bool:
    return name in rank.state.not_finite or any(name in values_of(record) for record in rank.state.progress)
