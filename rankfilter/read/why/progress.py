"""Whether a record shows that training goes on, and at which step."""

import re

from rankfilter.read.record import STEP_FIELDS, Record

_STEP = re.compile(
    r"(?:(?<![a-z_-])|(?<=global_))(?<!job )(?:[Ss]tep|[Ii]ter(?:ation)?)['\"]?[ :=\[#]{1,12}(\d{1,18})\b", re.ASCII
)
_PROGRESS = re.compile(r"(?<![a-z])(?:[Ee]poch|[Ll]oss|[Bb]atch)['\"]?[ :=\[#]{1,12}\d|\d%\|", re.ASCII)
_LOOKED_AT = 500  # Characters.


def step_in_fields(record: Record) -> int | None:
    for name, value in record.fields:
        if name in STEP_FIELDS and type(value) is int and abs(value) < 1 << 63:
            return value
    return None


def step_of(record: Record) -> int | None:
    """From a field, or else from the text."""
    if (step := step_in_fields(record)) is not None:
        return step
    match = _STEP.search(record.message, 0, _LOOKED_AT)
    return int(match[1]) if match else None


def is_progress(record: Record) -> bool:
    if record.message.startswith("wandb:"):  # It sums the run up when the process ends.
        return False
    return step_of(record) is not None or bool(_PROGRESS.search(record.message, 0, _LOOKED_AT))
