"""The named numbers in a record, such as its loss, from its fields or its text."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rankfilter.read.progress import EVALUATION, epoch_of, step_of
from rankfilter.read.record import STEP_FIELDS, Record
from rankfilter.signs.colours import without_colours

NOT_FINITE_TEXTS = ("nan", "NaN", "NAN", "inf", "Infinity", "INF", "-inf", "-Infinity", "-INF")

_NAMED_NUMBER = re.compile(
    r"""
    (?<![\w/.-])
    (?P<name>
        (?<=\|\ )[A-Za-z]+(?:\ [A-Za-z]+){1,3}(?=:\ {1,12}\S{1,30}\ \|)  # Several words, as in "| lm loss: 2.5 |".
        | (?:(?i:train(?:ing)?|val(?:id(?:ation)?)?|eval|test)\ (?=(?i:loss|acc|ppl|perplexity)))?  # "val loss 2.5"
          [A-Za-z][\w/.-]{0,40}
    )
    ['"]?(?:\ ?[:=]\ {0,12}|\ is\ |\ {1,12})
    (?:['"]|(?:tensor|array|np\.float\d\d)\(\[?)?
    (?P<value>-?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|nan|NaN|NAN|inf|Infinity|INF))
    (?:(?<=nan|inf)\.0)?  # Lightning's progress bar adds this.
    (?![\w/:-]|\.\d|%\|)
    """,
    re.ASCII | re.VERBOSE,
)
_LOOKED_AT = 10_000  # Characters. Some trainers print a hundred metrics in one line.
_EVALUATION_HEADING = re.compile(rf"\W{{0,4}}({EVALUATION})(?:[\]:|]| (?:set|results?|at|after|step|iter|[Ee]poch)\b)")
_NO_MEASUREMENTS = (*STEP_FIELDS, "v_num")  # `v_num` is the version of Lightning's logger.
_LOOKS_LIKE_A_METRIC = re.compile(r"loss|norm|ppl|perplexity|reward|acc|auc|f1|score|entropy|^kl$", re.IGNORECASE)
_IS_A_BOUND = re.compile(r"best|(?<![a-z])(?:min(?!i[-_]?batch)|max)|limit|timeout|threshold|clip", re.IGNORECASE)
_MAY_BE_BAD = re.compile(r"nan|NaN|NAN|inf|Infinity|INF\b")


def named_numbers_in(text: str) -> Iterator[re.Match[str]]:
    """The matches have the groups `name` and `value`. The text must be without colours."""
    return _NAMED_NUMBER.finditer(text, 0, _LOOKED_AT)


def name_of(match: re.Match[str]) -> str:
    """In a line such as `Validation: loss 2.5`, the name is `Validation loss`, so that it isn't the training's."""
    name, heading = match["name"], _EVALUATION_HEADING.match(match.string)
    if heading and _LOOKS_LIKE_A_METRIC.search(name) and not re.match(EVALUATION, name):
        return f"{heading[1]} {name}"
    return name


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
        name_of(match): float(match["value"].replace(",", ""))
        for match in named_numbers_in(without_colours(record.message))
        if match["value"] not in NOT_FINITE_TEXTS or _is_a_measurement(match, record)
    }
    for name, value in flattened(record.fields):
        if type(value) is float or value in NOT_FINITE_TEXTS or (type(value) is int and abs(value) < 1 << 63):
            found[name] = float(value)
    return {name: value for name, value in found.items() if name not in _NO_MEASUREMENTS}


def exact_epoch_of(record: Record) -> float | None:
    """The record's epoch, with its fraction if it has one."""
    epoch = values_of(record).get("epoch", epoch_of(record))
    return epoch if epoch is not None and math.isfinite(epoch) else None


def round_of(record: Record) -> int | None:
    """What tells equal steps apart where they begin again: the epoch, or else how far the bar had got before."""
    epoch = exact_epoch_of(record)
    if epoch is not None:
        return int(epoch)
    return record.bar.before if record.bar and record.bar.before else None


def _is_a_measurement(match: re.Match[str], record: Record) -> bool:
    """Whether a nan or inf in the text was measured.

    In "found nan", the word before it is not a name. And outside of any step, "fill_value=nan" is a setting.
    """
    if _LOOKS_LIKE_A_METRIC.search(match["name"]):
        return True
    is_a_level = match["name"].upper() in ("ERROR", "FATAL", "WARNING") and match.start() == 0  # "ERROR: nan loss"
    looks_like_a_name = not is_a_level and not {":", "=", "_", "/"}.isdisjoint(match[0])
    return looks_like_a_name and _is_of_a_step_or_epoch(record)


def _is_of_a_step_or_epoch(record: Record) -> bool:
    return step_of(record) is not None or epoch_of(record) is not None


def may_have_a_bad_value(record: Record) -> bool:
    """A quick test that saves calling `values_of`. In a record's fields, a number that isn't finite is text."""
    in_text = _MAY_BE_BAD.search(record.message) is not None
    return in_text or any(value in NOT_FINITE_TEXTS for _, value in flattened(record.fields))


def is_bad(name: str, value: float, record: Record) -> bool:
    """NaN is always bad. Infinity is an ordinary value for a setting, and for the best loss so far."""
    if math.isinf(value):
        return _is_of_a_step_or_epoch(record) and not _IS_A_BOUND.search(name)
    return math.isnan(value)
