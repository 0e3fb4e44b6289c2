"""The named numbers in a record, such as its loss, from its fields or its text."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rankfilter.read.parse.prefixes import without_colours
from rankfilter.read.record import STEP_FIELDS, Record
from rankfilter.read.why.progress import epoch_of, step_of

NOT_FINITE_TEXTS = ("nan", "NaN", "NAN", "inf", "Infinity", "INF", "-inf", "-Infinity", "-INF")

_NAMED_NUMBER = re.compile(
    r"""
    (?<![\w/.-])
    (?P<name>
        (?<=\|\ )[A-Za-z]+(?:\ [A-Za-z]+){1,3}(?=:\ {1,12}\S{1,30}\ \|)  # Several words, as in "| lm loss: 2.5 |".
        | [A-Za-z][\w/.-]{0,40}
    )
    ['"]?(?:\ ?[:=]\ {0,12}|\ is\ |\ {1,12})
    (?:['"]|(?:tensor|array|np\.float\d\d)\(\[?)?
    (?P<value>-?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|nan|NaN|NAN|inf|Infinity|INF))
    (?:(?<=nan|inf)\.0)?  # Lightning's progress bar adds this.
    (?![\w/:-]|\.\d)
    """,
    re.ASCII | re.VERBOSE,
)
_LOOKED_AT = 1000  # Characters.
_LOOKS_LIKE_A_METRIC = re.compile(r"loss|norm|ppl|perplexity|reward|acc|auc|f1|score|entropy|^kl$", re.IGNORECASE)
_IS_A_BOUND = re.compile(r"best|(?<![a-z])(?:min(?!i[-_]?batch)|max)|limit|timeout|threshold|clip", re.IGNORECASE)
_MAY_BE_BAD = re.compile(r"nan|NaN|NAN|inf|Infinity|INF\b")


def named_numbers_in(text: str) -> Iterator[re.Match[str]]:
    """The matches have the groups `name` and `value`. The text must be without colours."""
    return _NAMED_NUMBER.finditer(text, 0, _LOOKED_AT)


def flattened(fields: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The fields, with each entry of a dict as a field of its own, as in `metrics.loss`."""
    for name, value in fields:
        if type(value) is dict:
            yield from flattened((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def values_of(record: Record) -> dict[str, float]:
    """The record's named numbers. A field overrides a number of the same name in the text."""
    found = {
        match["name"]: float(match["value"].replace(",", ""))
        for match in named_numbers_in(without_colours(record.message))
        if match["value"] not in NOT_FINITE_TEXTS or _is_a_measurement(match, record)
    }
    for name, value in flattened(record.fields):
        if type(value) is float or value in NOT_FINITE_TEXTS or (type(value) is int and abs(value) < 1 << 63):
            found[name] = float(value)
    return {name: value for name, value in found.items() if name not in STEP_FIELDS}


def _is_a_measurement(match: re.Match[str], record: Record) -> bool:
    """In "found nan" the word is no name, and "fill_value=nan" outside of any step is a setting."""
    looks_like_a_name = not {":", "=", "_", "/"}.isdisjoint(match[0])
    return bool(_LOOKS_LIKE_A_METRIC.search(match["name"])) or (looks_like_a_name and _is_of_a_step_or_epoch(record))


def _is_of_a_step_or_epoch(record: Record) -> bool:
    return step_of(record) is not None or epoch_of(record) is not None


def may_have_a_bad_value(record: Record) -> bool:
    """A quick test that saves calling `values_of`. In a record's fields, a number that isn't finite is text."""
    in_text = _MAY_BE_BAD.search(record.message) is not None
    return in_text or any(value in NOT_FINITE_TEXTS for _, value in flattened(record.fields))


def is_bad(name: str, value: float, record: Record) -> bool:
    """Infinity is an ordinary value for a setting, and for the best loss so far."""
    return math.isnan(value) or (math.isinf(value) and _is_of_a_step_or_epoch(record) and not _IS_A_BOUND.search(name))
