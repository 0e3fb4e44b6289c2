"""Whether a record shows that training goes on, and at which step."""

import re

from rankfilter.read.parse.prefixes import without_colours
from rankfilter.read.record import STEP_FIELDS, Record

_STEP = re.compile(
    r"(?:(?<![a-z_/-])|(?<=global_))(?<!job )(?<!per )(?:[Ss]tep|[Ii]ter(?:ation)?)['\"]?[ :=\[#]{1,12}"
    r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,18})\b(?!\.\d| ?m?s\b)",
    re.ASCII,
)
# A bar that names other work, such as loading, counts no steps.
_BAR = re.compile(r"(?:(?:Epoch|Train|Step)[^|]{0,40}?)? *\d+%\|[^|]*\| *(\d{1,18})/", re.ASCII)
_EPOCH = re.compile(r"[Ee]poch['\"]?[ :=\[#]{1,12}(\d{1,9})\b(?!\.\d)", re.ASCII)
_PROGRESS = re.compile(r"(?<![a-z])(?:[Ee]poch|[Ll]oss|[Bb]atch)['\"]?[ :=\[#]{1,12}\d|\d%\|", re.ASCII)
_LOOKED_AT = 500  # Characters.


def _beginning_of(record: Record) -> str:
    return without_colours(record.message[:_LOOKED_AT])


def step_in_fields(record: Record) -> int | None:
    for name, value in record.fields:
        if name in STEP_FIELDS and (number := _whole_number(value)) is not None:
            return number
    return None


def step_of(record: Record) -> int | None:
    """From a field, or else from the text."""
    if (step := step_in_fields(record)) is not None:
        return step
    text = _beginning_of(record)
    match = _STEP.search(text) or _BAR.match(text)
    return int(match[1].replace(",", "")) if match else None


def epoch_of(record: Record) -> int | None:
    match = _EPOCH.search(_beginning_of(record))
    return int(match[1]) if match else _whole_number(record.field("epoch"))


def _whole_number(value: object) -> int | None:
    if type(value) is int:
        return value if abs(value) < 1 << 63 else None
    digits = str(value).removesuffix(".0")
    return int(digits) if digits.isascii() and digits.isdecimal() and len(digits) < 19 else None


def is_progress(record: Record) -> bool:
    if record.message.startswith("wandb:"):  # It sums the run up when the process ends.
        return False
    return step_of(record) is not None or bool(_PROGRESS.search(_beginning_of(record)))
