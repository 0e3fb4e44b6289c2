"""Whether a record shows that training goes on, and at which step."""

import re

from rankfilter.read.bars import Bar
from rankfilter.read.record import STEP_FIELDS, Record
from rankfilter.schema import ANSWER_LOGGER
from rankfilter.signs.colours import without_colours

EVALUATION = r"(?i:val(?:id(?:ation|ating|ate)?)?|eval(?:uation|uating|uate)?|test(?:ing)?)(?![A-Za-z])"

_IS = r"['\"]?[ :=\[#]{1,12}['\"]?"  # What stands between a name and its number.
_WHOLE = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,18})\b(?!\.\d|%| ?m?s\b)"
_STEP = re.compile(
    rf"(?:(?<![a-z_/-])|(?<=global_))(?<!job )(?<!per )(?:[Ss]tep|[Ii]ter(?:ation)?){_IS}{_WHOLE}", re.ASCII
)
# These count only beside a loss: `Batch 20`, `Epoch: [3][20/500]` and `[640/60000]`, but not `Epoch [3/10]`.
_BATCH = re.compile(rf"(?<![\w/-])[Bb]atch(?:_idx)?{_IS}{_WHOLE}|(?<!poch)(?<!poch )(?<!poch: )\[ *(\d{{1,18}})/ *\d")
_EPOCH = re.compile(r"[Ee]poch['\"]?[ :=\[#]{1,12}(\d{1,9})\b(?!\.\d|%)", re.ASCII)
_LOSS = re.compile(
    rf"[Ll]oss(?:[_/](?:step|epoch|avg|mean|total|train))?{_IS}(?:[\w.]+\(\[?)?-?(?:\d|(?i:nan|inf))", re.ASCII
)
_ENDS_IN_EVALUATION = re.compile(rf"(?<![A-Za-z]){EVALUATION}[\w/.-]* ?$")
_PROGRESS = re.compile(rf"(?<![a-z])(?:[Ee]poch|[Ll]oss|[Bb]atch){_IS}\d", re.ASCII)
_SETTINGS = re.compile(
    r"""
    (?:\ \ +['"]?|\s*['"])[\w.-]+['"]?\ *[:=]\ *\S+$  # One entry of a printed dict, or of JSON or YAML.
    | [\w.]+\ =\ \S+(?:\ +\#.*)?$  # A line of a config in Python.
    | \W*(?:\w+\ )?\w*(?i:config(?:uration)?|cfg|args|arguments|namespace|hparams|hyperparameters)\ ?[:=({]
    """,
    re.VERBOSE,
)
_NAMES_TRAINING = re.compile(
    r"(?:\[[^]]*\]|\W)*(?:epoch\W*\d|(?:pre-?)?train|fine-?tun|step|iter|batch)", re.IGNORECASE
)
_NAMES_EVALUATION = re.compile(rf"(?<![A-Za-z]){EVALUATION}(?![_/ ]?[A-Za-z]\w*[:= ]+(?:\d*\.\d|nan))")
_UNITS_OF_STEPS = ("it", "iter", "step", "steps", "batch", "batches")
_LOOKED_AT = 500  # Characters.


def beginning_of(record: Record) -> str:
    return without_colours(record.message[:_LOOKED_AT])


def step_in_fields(record: Record) -> int | None:
    for name, value in record.fields:
        if name in STEP_FIELDS and (number := _whole_number(value)) is not None:
            return number
    return None


def step_in_text(text: str) -> int | None:
    match = _STEP.search(text) if "tep" in text or "ter" in text else None  # The plain words are quicker to find.
    if not match and ("atch" in text or "/" in text) and has_loss(text):
        match = _BATCH.search(text)
    if not match or _SETTINGS.match(text):
        return None
    return int((match[1] or match[2]).replace(",", ""))


def step_of(record: Record) -> int | None:
    """From a field, or else from the text or a bar. A launcher's answer only quotes a step."""
    if record.logger == ANSWER_LOGGER:
        return None
    if (step := step_in_fields(record)) is not None:
        return step
    return record.bar.step if record.bar else step_in_text(beginning_of(record))


def source_of_step(record: Record) -> str:
    """`field`, `text`, or `guess` for a bar that may count other work. Steps of one source can be compared."""
    if step_in_fields(record) is not None:
        return "field"
    return "guess" if record.bar and record.bar.is_a_guess else "text"


def epoch_of(record: Record) -> int | None:
    if record.bar and record.bar.epoch is not None:
        return record.bar.epoch
    match = _EPOCH.search(beginning_of(record))
    return int(match[1]) if match else _whole_number(record.field("epoch"))


def _whole_number(value: object) -> int | None:
    if type(value) is int:
        return value if abs(value) < 1 << 63 else None
    digits = str(value).removesuffix(".0")
    return int(digits) if digits.isascii() and digits.isdecimal() and len(digits) < 19 else None


def has_loss(text: str) -> bool:
    return "oss" in text and _LOSS.search(text) is not None


def has_training_loss(text: str) -> bool:
    names = (text[max(0, match.start() - 40) : match.start()] for match in _LOSS.finditer(text))
    return not all(map(_ENDS_IN_EVALUATION.search, names))


def is_a_loss_without_a_step(record: Record) -> bool:
    """Such as the Trainer's dicts where it draws no bar."""
    return (
        "oss" in record.message and has_loss(beginning_of(record)) and step_of(record) is None and is_progress(record)
    )


def is_training(bar: Bar, text: str) -> bool | None:
    """Whether a bar counts steps, as far as one state of it tells. None for a bar without a name or a loss."""
    if _NAMES_EVALUATION.search(bar.name) or bar.name.lower() in ("epoch", "epochs"):
        return False
    if has_training_loss(text) or _EPOCH.search(bar.name):
        return True
    if bar.unit not in _UNITS_OF_STEPS:
        return False
    return bool(_NAMES_TRAINING.match(bar.name)) if bar.name else None


def is_said_at_the_end(record: Record) -> bool:
    """W&B sums the run up when the process ends, also after an error."""
    return record.message.startswith("wandb:")


def is_progress(record: Record) -> bool:
    if is_said_at_the_end(record):
        return False
    if step_of(record) is not None:
        return True
    if record.bar:  # It counts other work.
        return False
    text = beginning_of(record)
    return bool(_PROGRESS.search(text) or has_loss(text)) and not _SETTINGS.match(text)
