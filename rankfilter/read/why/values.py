"""The named numbers in a record, such as its loss, from its fields or its text."""

import math
import re

from rankfilter.read.record import STEP_FIELDS, Record
from rankfilter.read.why.progress import step_of

NAMED_NUMBER = re.compile(
    r"(?<![\w/.-])([A-Za-z][\w/.-]{0,40})['\"]?(?: ?[:=] ?| is | )(?:tensor\()?"
    r"(-?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|nan|NaN|inf|Infinity))(?![\w/:-]|\.\d)",
    re.ASCII,
)
NOT_FINITE_TEXTS = ("nan", "NaN", "inf", "Infinity", "-inf", "-Infinity")
_LOOKED_AT = 1000  # Characters.
_IS_A_BOUND = re.compile(r"best|(?<![a-z])(?:min|max)|limit|timeout|threshold|clip", re.IGNORECASE)


def values_of(record: Record) -> dict[str, float]:
    """A field beats the text. Words like "found" may stand before a NaN too, so there it needs `=` or a step."""
    found = {}
    for match in NAMED_NUMBER.finditer(record.message, 0, _LOOKED_AT):
        is_named = not {":", "="}.isdisjoint(match[0]) or "loss" in match[1].lower() or step_of(record) is not None
        if is_named or match[2] not in NOT_FINITE_TEXTS:
            found[match[1]] = float(match[2])
    for name, value in record.fields:
        if type(value) is float or value in NOT_FINITE_TEXTS or (type(value) is int and abs(value) < 1 << 63):
            found[name] = float(value)
    return {name: value for name, value in found.items() if name not in STEP_FIELDS}


def may_have_a_bad_value(record: Record) -> bool:
    """Quick, and true of all records of which `is_bad` is true for some value."""
    text = record.message
    in_text = "nan" in text or "NaN" in text or "inf" in text or "Infinity" in text
    return in_text or any(value in NOT_FINITE_TEXTS for _, value in record.fields)


def is_bad(name: str, value: float, record: Record) -> bool:
    """Infinity is an ordinary value for a setting, and for the best loss so far."""
    return math.isnan(value) or (math.isinf(value) and step_of(record) is not None and not _IS_A_BOUND.search(name))
