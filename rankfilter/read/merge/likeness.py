"""Says which lines without a rank read like copies of each other, wherever they stand."""

import collections
import re
from collections.abc import Hashable, Sequence

from rankfilter.read.progress import step_in_text, step_of
from rankfilter.read.record import Record, seconds
from rankfilter.signs.numbers import masked

_CLOCK = re.compile(r"(?<![\d:])(\d\d):(\d\d):(\d\d)(?:[.,]\d+)?", re.ASCII)
_TIME_OR_ADDRESS = re.compile(rf"{_CLOCK.pattern}|0x[0-9a-f]{{6,}}", re.ASCII)
_MEASURE = re.compile(r"-?(?:\d+\.\d+(?:[eE][-+]?\d+)?|\b(?:nan|NaN|inf)\b)", re.ASCII)
_PROCESS = re.compile(
    r"""
    (?<![a-z])(?:(?:local)?rank|pid|(?:sub)?process)(?:_?(?:id|index))?['"]?[\ :=\#\[(]{0,3}\d+(?:,\ \d+(?=\)))?
    | cuda:\d+
    | ^[\w.-]+:\d+(?=:\d+\ \[\d+\]\ )  # NCCL's host and pid.
    | ^\[[\w.-]+:\d+\]  # Open MPI's.
    | ^(?:srun|slurmstepd).*  # These speak of one task or node in each line.
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
FIRST_OF_EACH_PROCESS = (None, 1)  # A likeness: a line without a step, from each process for the first time.
_LOOKED_AT = 500  # Characters.
_SETTINGS = 20_000  # Characters. A rank may stand anywhere among settings that are printed in one line.
_STEPS_APART = 2  # Processes that print their own losses are within so many steps of each other.


def likenesses(records: Sequence[Record], exact: bool) -> Sequence[Hashable]:
    """For records that differ only in numbers: a value for each, which is equal for those that may be copies.

    Unless `exact`, copies may differ in times and addresses. They may differ in any number if they name different
    processes or are tracebacks, and in their fractions if they are of one step.
    """
    texts = [record.message for record in records]
    if exact or any(record.fields for record in records):
        return [_with_fields(record, exact) for record in records]
    if texts.count(texts[0]) == len(texts):
        return texts
    has_steps = step_in_text(texts[0][:_LOOKED_AT]) is not None
    if _PROCESS.search(texts[0], 0, _SETTINGS):
        names = [tuple(_PROCESS.findall(text, 0, _SETTINGS)) for text in texts]
        if names.count(names[0]) < len(names):
            return _by_occurrence(names, [step_in_text(text[:_LOOKED_AT]) if has_steps else None for text in texts])
    if _TIME_OR_ADDRESS.search(texts[0]):
        texts = [_TIME_OR_ADDRESS.sub("", text) for text in texts]
    return _by_step(texts) if has_steps else texts


def _with_fields(record: Record, exact: bool) -> Hashable:
    if not exact and (traceback := record.field("exc_info")):
        return masked(str(traceback)), step_of(record)
    return record.message, str(record.fields)


def _by_occurrence(names: Sequence[Hashable], steps: list[int | None]) -> list[Hashable]:
    """The first such line of each process goes with the first of the others, and so on."""
    seen: collections.Counter[Hashable] = collections.Counter()
    found: list[Hashable] = []
    for name, step in zip(names, steps, strict=True):
        seen[name, step] += 1
        found.append((step, seen[name, step]))
    return found


def _by_step(texts: list[str]) -> list[Hashable]:
    """Steps may begin again in each epoch, so lines with other fractions are alike only if they come together."""
    known: dict[str, Hashable] = {}
    recent: dict[str, int] = {}
    for place, text in enumerate(texts):
        if text not in known:
            known[text] = recent.setdefault(_MEASURE.sub("", text), place)
            if len(recent) > _STEPS_APART:
                del recent[next(iter(recent))]
    return [known[text] for text in texts]


def with_clocks_of(first: str, text: str) -> str:
    """The text with the times of day that another copy has."""
    clocks = (match[0] for match in _CLOCK.finditer(first))
    return _CLOCK.sub(lambda match: next(clocks, match[0]), text)


def own_time(record: Record, before: Record | None) -> float | None:
    """When the line itself says that it was written, in seconds. One that doesn't say so has the time `before` it."""
    if clock := _CLOCK.search(record.message, 0, 60):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    is_borrowed = not record.time or (before is not None and before.time == record.time and not record.level)
    return None if is_borrowed or record.fields else seconds(record.time)
