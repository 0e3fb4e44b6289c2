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
_LOOKS_LIKE_A_METRIC = re.compile(r"loss|norm|ppl|perplexity|reward|acc|entropy|^kl$|[_/]", re.IGNORECASE)
_IS_A_BOUND = re.compile(r"best|(?<![a-z])(?:min|max)|limit|timeout|threshold|clip", re.IGNORECASE)


def values_of(record: Record) -> dict[str, float]:
    """The record's named numbers. A field overrides a number of the same name in the text.

    In "found nan" the word is no name. So a NaN in the text needs `=`, `:` or a word that looks like a metric.
    """
    found = {}
    for match in NAMED_NUMBER.finditer(record.message, 0, _LOOKED_AT):
        is_named = not {":", "="}.isdisjoint(match[0]) or _LOOKS_LIKE_A_METRIC.search(match[1])
        if is_named or match[2] not in NOT_FINITE_TEXTS:
            found[match[1]] = float(match[2])
    for name, value in record.fields:
        if type(value) is float or value in NOT_FINITE_TEXTS or (type(value) is int and abs(value) < 1 << 63):
            found[name] = float(value)
    return {name: value for name, value in found.items() if name not in STEP_FIELDS}


def may_have_a_bad_value(record: Record) -> bool:
    """A quick test that saves calling `values_of`. In a record's fields, a number that isn't finite is text."""
    text = record.message
    in_text = "nan" in text or "NaN" in text or "inf" in text or "Infinity" in text
    return in_text or any(value in NOT_FINITE_TEXTS for _, value in record.fields)


def is_bad(name: str, value: float, record: Record) -> bool:
    """Infinity is an ordinary value for a setting, and for the best loss so far."""
    return math.isnan(value) or (math.isinf(value) and step_of(record) is not None and not _IS_A_BOUND.search(name))
