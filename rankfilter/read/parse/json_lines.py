"""Makes records of JSON: of our own lines many at a time, and of any logger's one by one."""

import functools
import json
import re
from collections.abc import Sequence
from itertools import islice, repeat
from operator import itemgetter
from typing import Any

import orjson

from rankfilter.read.record import Origin, Record, parse_time, timestamp
from rankfilter.schema import CLASH_PREFIX, MESSAGE_WITHHELD, PRESETS, PROCESS_STAMPS, STAMPS
from rankfilter.signs.numbers import ZEROS

MAX_DEPTH = 200

_STAMP_SET = frozenset(STAMPS)
# The presets' names for our fields, and those of other JSON loggers.
_ALIASES = {new: old for preset in PRESETS.values() for old, new in preset.renames.items()} | {
    **dict.fromkeys(("time", "asctime", "ts"), "timestamp"),
    "levelname": "level",
    "name": "logger",
    "msg": "message",
    "event": "message",
}
_PRESET_EXTRAS = {name for preset in PRESETS.values() for name in preset.constants}
# A preset moves a user's field to another name where the aggregator takes only an object. These are the old names.
_MOVED = {CLASH_PREFIX + name: name for preset in PRESETS.values() for name in preset.objects}
_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)  # Only a pair is valid.
_TIME_IN_ZEROS = b"0000-00-00T00:00:00.000000Z"


def own_records(lines: list[bytes], file: str, numbers: Sequence[int]) -> list[Record] | None:
    """The records of lines that are all our own JSON in the default names; otherwise None.

    It works by columns, so that the loops over the lines run in C.
    """
    try:
        if _may_be_too_deep(lines):
            return None
        objects = list(map(orjson.loads, lines))
        times, levels, loggers, messages, seqs = (
            list(map(itemgetter(name), objects)) for name in ("timestamp", "level", "logger", "message", "seq")
        )
        for texts in (levels, loggers, messages):
            "".join(texts)  # This raises unless all are text.
        are_our_times = "".join(times).encode().translate(ZEROS) == _TIME_IN_ZEROS * len(times)
        are_whole_numbers = type(sum(seqs)) is int
        if not (are_our_times and are_whole_numbers):
            return None
        writers = list(map(itemgetter(*PROCESS_STAMPS), objects))
        is_one_writer = writers.count(writers[0]) == len(writers)
        origins = [_origin(writers[0])] * len(writers) if is_one_writer else list(map(_origin, writers))
        stamps = len(STAMPS)
        fields = [tuple(islice(data.items(), stamps, None)) if len(data) > stamps else () for data in objects]
        if not _STAMP_SET.isdisjoint(name for own in fields for name, _ in own):  # A collector has reordered them.
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if "" in messages:
        messages = list(map(_message_of, objects))
    files, bars = repeat(file), repeat(None)
    values = zip(times, levels, loggers, messages, origins, seqs, fields, files, numbers, bars, strict=False)
    return list(map(tuple.__new__, repeat(Record), values))


def _may_be_too_deep(lines: list[bytes]) -> bool:
    is_long_enough = max(map(len, lines)) > MAX_DEPTH * 2
    return is_long_enough and any(line.count(b"[") + line.count(b"{") > MAX_DEPTH for line in lines)


def _message_of(data: dict[str, Any]) -> Any:
    """A message that was left out, because the program may mask it, says so and isn't blank."""
    withheld = data.get("withheld")
    if data["message"] == "" and isinstance(withheld, list) and "message" in withheld:
        return MESSAGE_WITHHELD
    return data["message"]


@functools.lru_cache(maxsize=1 << 12)
def _origin(stamps: tuple[Any, ...]) -> Origin:
    values: list[Any] = []
    for name, value in zip(PROCESS_STAMPS, stamps, strict=True):
        if name in ("role", "node", "run_id"):
            values.append(str(value) if type(value) in (str, int) else None)
        else:  # A collector or an export may have made "2" or 2.0 of it.
            digits = str(value).removesuffix(".0")
            values.append(int(digits) if digits.isdecimal() and len(digits) < 10 else None)
    return Origin(*values)


class TooDeep(ValueError):
    """JSON that is nested beyond MAX_DEPTH."""


def parse_object(text: str) -> dict[str, Any] | None:
    """The JSON object that `text` is, or None. Other loggers' bare NaN is taken."""
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(text) > MAX_DEPTH:
        raise TooDeep
    try:
        data = orjson.loads(text)
    except ValueError:
        try:
            data = json.loads(_SURROGATE.sub(lambda m: m[1] or "\ufffd", text), parse_constant=str, parse_int=_number)
        except ValueError:
            return None
    return data if isinstance(data, dict) else None


def _number(digits: str) -> int | str:
    return int(digits) if len(digits) < 19 else digits


def _depth(text: str) -> int:
    depth = deepest = 0
    for token in re.finditer(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if (deepest := max(deepest, depth)) > MAX_DEPTH:
            break
    return deepest


def record_of(data: dict[str, Any], time: str, origin: Origin, file: str, line: int) -> Record | None:
    """Any logger's JSON object, with `time` and `origin` for what it doesn't say. None if it has no message."""
    for alias, name in _ALIASES.items():
        if alias in data and name not in data:
            data[name] = data.pop(alias)
    if "message" not in data:
        return None
    if not _PRESET_EXTRAS.isdisjoint(data) and not _MOVED.keys().isdisjoint(data):
        old_names = {name: _MOVED[name] for name in data if name in _MOVED and _MOVED[name] not in data}
        data = {old_names.get(name, name): value for name, value in data.items()}
    is_ours = "dedup_key" in data or "seq" in data
    used = {"level", "logger", "message"}  # What another logger says under our stamps' names stays, as a field.
    if is_ours:
        origin = _writer_in(data, origin.pod)
        used |= _STAMP_SET
    elif type(data.get("rank")) is int:
        origin = _writer_in(data, origin.pod)._replace(pid=None, run_id=None, text=origin.text)
        used |= {"rank", "role"}
    if own_time := _time_of(data.get("timestamp")):
        used.add("timestamp")
    if data.get("time") == data.get("timestamp"):
        data.pop("time", None)
    message, seq = _message_of(data), data.get("seq")
    return Record(
        own_time or time,
        str(data.get("level") or "").upper(),
        str(data.get("logger") or ""),
        message if isinstance(message, str) else json.dumps(message),
        origin,
        seq if type(seq) is int else 0,
        tuple((name, value) for name, value in data.items() if name not in used and name not in _PRESET_EXTRAS),
        file,
        line,
    )


def _writer_in(data: dict[str, Any], pod: str | None) -> Origin:
    origin = _origin(tuple(_stamp(data.get(name)) for name in PROCESS_STAMPS))
    return origin._replace(pod=pod) if pod else origin


def _stamp(value: object) -> object:
    return value if isinstance(value, int | str | float) else None


def _time_of(value: object) -> str | None:
    """Other loggers also write seconds or milliseconds since 1970."""
    if isinstance(value, int | float) and (1e9 < value < 4e9 or 1e12 < value < 4e12):
        return timestamp(value / 1000 if value > 1e12 else value)
    return parse_time(str(value))
