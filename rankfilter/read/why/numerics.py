"""Finds where a value first stopped being finite, and blames that rank if the job then failed of it."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from rankfilter.read.evidence.kinds import Error, Proof, proof_of
from rankfilter.read.evidence.state import RankState
from rankfilter.read.progress import EVALUATION, step_of
from rankfilter.read.record import Record
from rankfilter.read.values import exact_epoch_of, flattened, name_of, named_numbers_in, values_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.verdict import Reason, Verdict, finding
from rankfilter.signs.colours import without_colours
from rankfilter.signs.sign import Cause

_SPEAKS_OF_NAN = re.compile(
    r"(?<![a-z])(?:is_?)?(?:nans?|inf|infinity|(?:non-?|(?<=is )in)?finite)(?![a-z])|\bdiverg(?:e[ds]?|ing|ence)\b"
    r"|elements of input should be between 0 and 1",  # This is how binary cross entropy refuses a NaN.
    re.IGNORECASE,
)
_PATH = re.compile(r"(?<!\S)\S{0,200}?/(?:\S{0,200}?/|\S{0,200}?\.\w)\S*")  # "NaN/Inf" is none.
_IS_TRAINED_ON = re.compile(r"loss|grad|norm(?!al)", re.IGNORECASE)
_LOSS = re.compile(r"loss(?![-_ ]?(?:scale|weight|coef))", re.IGNORECASE)
_EVALUATION = re.compile(rf"(?<![A-Za-z]){EVALUATION}")
_WHOLE_LINE = 120  # A proof quotes a line as it is if the value stands within so many characters.
_BEGINNING = 50  # Otherwise it quotes so many, and then the value.


class Onset(NamedTuple):
    field: str
    ranks: list[Rank]  # Those that had it first.
    record: Record
    was_first: bool  # Other ranks of their role log this value too, got as far, and had it later or never.

    @property
    def step(self) -> int | None:
        return step_of(self.record)

    @property
    def value(self) -> float:
        return values_of(self.record)[self.field]

    @property
    def proof(self) -> Proof:
        """It shows the value, also if that is in a field or far along the line."""
        text = without_colours(self.record.message)
        first_line = text.partition("\n")[0]
        if self.field in dict(flattened(self.record.fields)):
            return proof_of(self.record, f"{_beginning_of(first_line)} {self.field}={self.value}")
        *_, match = (match for match in named_numbers_in(text) if name_of(match) == self.field)
        if match.end() <= min(len(first_line), _WHOLE_LINE):
            return proof_of(self.record, first_line)
        return proof_of(self.record, f"{_beginning_of(first_line)} {match[0]}")


def _beginning_of(line: str) -> str:
    """No number is cut, which would change it."""
    return line if len(line) <= _BEGINNING else f"{line[:_BEGINNING].rpartition(' ')[0]} [...]"


def onsets_in(job: Job, *, lasting: bool = False) -> list[Onset]:
    """For each field, earliest first. With `lasting`, only values that never became finite again count.

    Clocks differ, so only epochs and steps tell which rank was first. Without them, all ranks that had it are named.
    """
    if lasting:
        return _onsets(job, lambda state, name: state.lasting_onset(name))
    return _onsets(job, lambda state, name: state.not_finite[name].first)


def loss_at_the_end(job: Job) -> Onset | None:
    """The onset of a training loss that was still not finite in the last step. The plainest name is preferred."""
    onsets = _onsets(job, _onset_that_reaches_the_end)
    losses = [onset for onset in onsets if _LOSS.search(onset.field) and not _EVALUATION.search(onset.field)]
    return min(losses, key=lambda onset: len(onset.field), default=None)


def _onset_that_reaches_the_end(state: RankState, name: str) -> Record | None:
    """Many lines without a step may follow the last one, as those of a final evaluation."""
    spell, steps = state.not_finite[name], [step for line in state.progress if (step := step_of(line)) is not None]
    # A single line may only tell of a batch that was skipped.
    is_in_the_last_step = step_of(spell.last) == steps[-1] if steps else spell.last is not spell.latest_onset
    return spell.latest_onset if is_in_the_last_step else state.lasting_onset(name)


def _onsets(job: Job, onset_of: Callable[[RankState, str], Record | None]) -> list[Onset]:
    by_field: dict[str, dict[Rank, Record]] = {}
    for rank in job.ranks or job.others:
        for name in rank.state.not_finite:
            if record := onset_of(rank.state, name):
                by_field.setdefault(name, {})[rank] = record
    onsets = [_earliest(job, name, records) for name, records in by_field.items()]
    by_name = dict(zip(by_field, _positions([onset.record for onset in onsets]), strict=True))
    return sorted(onsets, key=lambda onset: (by_name[onset.field], len(onset.ranks), onset.record.time))


def _earliest(job: Job, name: str, records: dict[Rank, Record]) -> Onset:
    positions = dict(zip(records, _positions(list(records.values())), strict=True))
    earliest = min(positions.values())
    first = {rank: records[rank] for rank, position in positions.items() if position == earliest}
    role = next(iter(first)).role
    others = [rank for rank in job.ranks if rank not in first and rank.role == role and _logs(rank, name)]
    record = min(first.values(), key=lambda record: record.time)
    return Onset(name, list(first), record, any(_got_as_far(rank, record) for rank in others))


def _got_as_far(rank: Rank, onset: Record) -> bool:
    """A rank whose log ends before that step doesn't show that its own value was finite there."""
    if not rank.steps or step_of(onset) is None:
        return True
    own, wanted = _positions([rank.steps[-1][1], onset])
    return own >= wanted


def _positions(records: list[Record]) -> list[tuple[float, float]]:
    """Each record's epoch and step. Steps may begin again with each epoch, which counts if all records give one."""
    epochs = [epoch for record in records if (epoch := exact_epoch_of(record)) is not None]
    if len(epochs) < len(records):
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
    # Where only one rank logs its values, the logs don't show that it began there.
    reason = Reason.NOT_FINITE if onset.was_first else Reason.SEEN_NOT_FINITE
    found = finding(reason, onset.ranks, [onset.proof], field=onset.field, step=onset.step)
    if not onset.was_first:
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
