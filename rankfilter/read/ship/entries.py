"""Turns events into OpenTelemetry's log records, within the limits that Loki has by default."""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, SeverityNumber

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.numbers import NUMBER
from rankfilter.read.merge.summary import folded_message
from rankfilter.read.record import Record, level_number, seconds
from rankfilter.schema import CLASH_PREFIX

# In bytes. Loki discards an entry whose line has over 256 KB, or whose metadata has over 64 KB or 128 items.
_BODY, _ATTRIBUTES, _VARIANTS, _MOST_FIELDS, _NAME = 200_000, 40_000, 16_000, 80, 100
_FEW_TEXTS = 8
_EXCEPTION = {"exc_type": "exception.type", "exc_message": "exception.message", "exc_info": "exception.stacktrace"}
_SEVERITIES = [
    (logging.CRITICAL, SeverityNumber.SEVERITY_NUMBER_FATAL),
    (logging.ERROR, SeverityNumber.SEVERITY_NUMBER_ERROR),
    (logging.WARNING, SeverityNumber.SEVERITY_NUMBER_WARN),
    (logging.INFO, SeverityNumber.SEVERITY_NUMBER_INFO),
    (logging.DEBUG, SeverityNumber.SEVERITY_NUMBER_DEBUG),
    (0, SeverityNumber.SEVERITY_NUMBER_TRACE),
]


class Entry(NamedTuple):
    stream: str  # The job and the role.
    logger: str
    message: LogRecord
    records: Sequence[Record]  # Those that it stands for.


def entries_of(event: Event, records: Sequence[Record]) -> Iterator[Entry]:
    """One entry for these records of the event; or several, if their differing values are too many for one."""
    first = records[0]
    shared, variants = (dict(first.fields), "") if len(records) == 1 else _shared_and_variants(records)
    if len(variants.encode()) > _VARIANTS:
        yield from entries_of(event, records[: len(records) // 2])
        yield from entries_of(event, records[len(records) // 2 :])
        return
    level, when = level_number(first.level), min(record.time for record in records)
    message = LogRecord(
        time_unix_nano=max(0, min(round(seconds(when) * 1e6) * 1000, (1 << 63) - 1)),
        observed_time_unix_nano=time.time_ns(),
        severity_text=first.level[:_NAME],
    )
    if first.level:
        message.severity_number = next(number for least, number in _SEVERITIES if level >= least)
    message.body.string_value = _cut(folded_message(records), _BODY)
    ours = {**_who(event, records), "rankfilter.variants": variants or None}
    theirs = {CLASH_PREFIX + name if name in ours else name: value for name, value in _fitted(shared).items()}
    for name, value in (theirs | ours).items():
        if value is not None:
            _set(message.attributes.add(key=name).value, value)
    role, job = first.origin.role or "default", first.origin.run_id or event.launch.ray_job
    yield Entry(f"{job}/{role}" if job else role, first.logger, message, records)


def _who(event: Event, records: Sequence[Record]) -> dict[str, Any]:
    origin, is_one = records[0].origin, len(records) == 1
    nodes = {record.origin.node for record in records}
    return {
        "rankfilter.ranks": _cut(_ranks_of(records), 4000) or None,
        "rankfilter.count": len(records),
        "rankfilter.rank": origin.rank if is_one else None,
        "rankfilter.world_size": origin.world_size,
        "rankfilter.role": _cut(origin.role or "default", _NAME),
        "rankfilter.run_id": origin.run_id and _cut(origin.run_id, 2 * _NAME),
        "rankfilter.launch": event.launch.number,
        "rankfilter.late": event.is_late or None,
        "host.name": origin.node and _cut(origin.node, 3 * _NAME) if len(nodes) == 1 else None,
        "process.pid": origin.pid if is_one else None,
    }


def _ranks_of(records: Sequence[Record]) -> str:
    return as_ranges(record.origin.rank for record in records if record.origin.rank is not None)


def _shared_and_variants(records: Sequence[Record]) -> tuple[dict[str, Any], str]:
    """The fields that are equal on all ranks; and as JSON, for all else, each value with its ranks."""
    columns: dict[str, dict[str, list[Record]]] = {}
    for record in records:
        for name, value in (("message", record.message), *record.fields):
            columns.setdefault(name, {}).setdefault(_as_text(value), []).append(record)
    differing = {name: own for name, own in columns.items() if len(next(iter(own.values()))) < len(records)}
    if len(differing.get("message", ())) > _FEW_TEXTS:
        differing["message numbers"] = _by_numbers(differing.pop("message"))
    shared = {name: value for name, value in records[0].fields if name not in differing or name in _EXCEPTION}
    variants = {name: {value: _ranks_of(own) for value, own in values.items()} for name, values in differing.items()}
    return shared, _as_text(variants) if variants else ""


def _by_numbers(texts: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """Texts that fold differ only in numbers, so those say it all."""
    columns = [own for own in zip(*map(NUMBER.findall, texts), strict=False) if own.count(own[0]) < len(own)]
    return dict(zip(map(" ".join, zip(*columns, strict=True)), texts.values(), strict=True))


def _fitted(fields: dict[str, Any]) -> dict[str, Any]:
    """As flat attributes that fit. The longest values lose their middle."""
    names = sorted(fields, key=lambda name: name not in _EXCEPTION)
    values = {_EXCEPTION.get(name) or _cut(name, _NAME) or "_": fields[name] for name in names[:_MOST_FIELDS]}
    if rest := names[_MOST_FIELDS:]:
        values["rankfilter.more_fields"] = {name: fields[name] for name in rest}
    texts = {name: _as_text(value) for name, value in values.items() if not _is_plain(value)}
    room = _ATTRIBUTES - sum(len(name.encode()) + 24 for name in values)
    for place, name in enumerate(sorted(texts, key=lambda name: len(texts[name]))):
        values[name] = _cut(texts[name], room // (len(texts) - place))
        room -= len(values[name].encode())
    return values


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _cut(text: str, room: int) -> str:
    data = text.encode(errors="replace")
    if len(data) > room:
        half = max(0, room // 2 - 20)
        data = b"%b[... %d bytes cut ...]%b" % (data[:half], len(data) - 2 * half, data[len(data) - half :])
    return data.decode(errors="ignore")


def _set(target: Any, value: object) -> None:
    kind = {bool: "bool_value", int: "int_value", float: "double_value"}.get(type(value), "string_value")
    setattr(target, kind, value)
