"""Turns events into OpenTelemetry's log records, within the limits that Loki has by default."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, SeverityNumber

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.live import log_of
from rankfilter.read.merge.summary import folded_message
from rankfilter.read.record import Record, level_number
from rankfilter.read.ship.names import distinct, spelled
from rankfilter.signs.numbers import NUMBER
from rankfilter.signs.secrets import HIDDEN, is_secret, scrub, scrub_a_consoles_line

# Loki discards an entry whose line has over 256 KB, or whose metadata has over 64 KB or 128 items.
_BODY_BYTES = 200_000
_FIELDS_BYTES = 40_000
_VARIANTS_BYTES = 16_000
_NAME_BYTES = 100
_MOST_FIELDS = 80
_FEW_TEXTS = 8  # Where the ranks have more different messages, only their numbers are sent.
_MORE_FIELDS = "rankfilter.more_fields"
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
    time: int  # In nanoseconds.
    logger: str
    message: LogRecord
    records: Sequence[Record]  # Those that it stands for.


def entries_of(event: Event, records: Sequence[Record], time: int) -> Iterator[Entry]:
    """One entry for these records of the event; or several, if their differing values are too many for one.

    Nothing in it tells when it was sent, so that Loki knows a repeat for what it is.
    """
    scrubbed = list(map(_scrubbed, records))
    first = scrubbed[0]
    shared, variants = (dict(first.fields), "") if len(records) == 1 else _shared_and_variants(scrubbed)
    if len(variants.encode(errors="replace")) > _VARIANTS_BYTES:
        yield from entries_of(event, records[: len(records) // 2], time)
        yield from entries_of(event, records[len(records) // 2 :], time)
        return
    message = LogRecord(time_unix_nano=time if first.time else 0, observed_time_unix_nano=time)
    if first.level:
        level = level_number(first.level)
        message.severity_text = cut(first.level, _NAME_BYTES)
        message.severity_number = next(number for least, number in _SEVERITIES if level >= least)
    message.body.string_value = cut(folded_message(scrubbed), _BODY_BYTES)
    ours = {**_who(event, records), "rankfilter.variants": cut(variants, _VARIANTS_BYTES) or None}
    for name, value in (_fitted(_named(shared, ours)) | ours).items():
        if value is not None:
            _set(message.attributes.add(key=name).value, value)
    yield Entry(time, cut(first.logger, 3 * _NAME_BYTES), message, records)


def _scrubbed(record: Record) -> Record:
    """A console, or a file of release 0.2, still has its secrets."""
    message = scrub_a_consoles_line(record.message)
    fields = tuple((name, _scrubbed_value(name, value)) for name, value in record.fields)
    return record._replace(message=message, fields=fields)


def _scrubbed_value(name: str, value: Any) -> Any:
    if is_secret(name, value):
        return HIDDEN
    return scrub(_as_text(value)) if isinstance(value, str | list | dict) else value


def _who(event: Event, records: Sequence[Record]) -> dict[str, Any]:
    origin, is_one = records[0].origin, len(records) == 1
    nodes = {record.origin.node for record in records}
    node = origin.node if len(nodes) == 1 else None
    return {
        "rankfilter.ranks": cut(_ranks_of(records), 4000) or None,
        "rankfilter.count": len(records),
        "rankfilter.rank": origin.rank if is_one else None,
        "rankfilter.world_size": origin.world_size,
        "rankfilter.role": cut(origin.role or "default", _NAME_BYTES),
        "rankfilter.run_id": origin.run_id and cut(origin.run_id, 2 * _NAME_BYTES),
        "rankfilter.launch": event.launch.number,
        "rankfilter.late": event.is_late or None,
        "host.name": node and cut(node, 3 * _NAME_BYTES),
        "process.pid": origin.pid if is_one else None,
        "rankfilter.source": _source_of(records[0]),
    }


def _source_of(record: Record) -> str:
    """Without it, Loki would take two equal lines of one second for a repeat, and drop one."""
    return f"{cut(os.path.basename(log_of(record).name) or '-', _NAME_BYTES)}:{record.line}"


def _ranks_of(records: Sequence[Record]) -> str:
    return as_ranges(record.origin.rank for record in records if record.origin.rank is not None)


def _shared_and_variants(records: Sequence[Record]) -> tuple[dict[str, Any], str]:
    """The fields that are equal on all ranks; and as JSON, for all else, each value with its ranks."""
    columns: dict[str, dict[str, list[Record]]] = {}
    for record in records:
        for name, value in (("message", record.message), *record.fields):
            columns.setdefault(name, {}).setdefault(_as_text(value), []).append(record)
    # A field differs unless its first value is that of all records.
    differing = {name: own for name, own in columns.items() if len(next(iter(own.values()))) < len(records)}
    if len(differing.get("message", ())) > _FEW_TEXTS and (numbers := _by_numbers(differing["message"])):
        del differing["message"]
        differing["message numbers"] = numbers
    shared = {name: value for name, value in records[0].fields if name not in differing or name in _EXCEPTION}
    variants = {name: {value: _ranks_of(own) for value, own in values.items()} for name, values in differing.items()}
    return shared, _as_text(variants) if variants else ""


def _by_numbers(texts: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """Replaces each text by those of its numbers that vary. Empty if these don't tell all texts apart."""
    columns = zip(*map(NUMBER.findall, texts), strict=False)
    varying = [column for column in columns if len(set(column)) > 1]
    keys = [" ".join(row) for row in zip(*varying, strict=True)]
    numbers = dict(zip(keys, texts.values(), strict=False))
    return numbers if len(numbers) == len(texts) else {}


def _named(fields: dict[str, Any], ours: Iterable[str]) -> dict[str, Any]:
    """The fields under the names of their attributes. Those that are too many share one attribute."""
    values = {_EXCEPTION[name]: value for name, value in fields.items() if name in _EXCEPTION}
    theirs = [name for name in fields if name not in _EXCEPTION]
    if not theirs:
        return values
    kept, rest = theirs[:_MOST_FIELDS], theirs[_MOST_FIELDS:]
    names = distinct((cut(spelled(name), _NAME_BYTES) for name in kept), [*ours, *values, _MORE_FIELDS])
    values.update(zip(names, (fields[name] for name in kept), strict=True))
    if rest:
        values[_MORE_FIELDS] = {name: fields[name] for name in rest}
    return values


def _fitted(fields: dict[str, Any]) -> dict[str, Any]:
    """As flat values that fit. The longest lose their middle."""
    values = dict(fields)
    texts = {name: _as_text(value) for name, value in values.items() if not _is_a_number_or_none(value)}
    room = _FIELDS_BYTES - sum(len(name.encode()) + 24 for name in values)
    for place, name in enumerate(sorted(texts, key=lambda name: len(texts[name]))):
        values[name] = cut(texts[name], room // (len(texts) - place))
        room -= len(values[name].encode())
    return values


def _is_a_number_or_none(value: object) -> bool:
    """The protocol's integers have 64 bits. A larger one is sent as text."""
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def cut(text: str, room: int) -> str:
    """As valid UTF-8 of at most so many bytes."""
    data = text.encode(errors="replace")
    if len(data) > room:
        half = max(0, room // 2 - 20)
        data = b"%b[... %d bytes cut ...]%b" % (data[:half], len(data) - 2 * half, data[len(data) - half :])
    return data.decode(errors="ignore")


def _set(target: Any, value: object) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif _is_a_number_or_none(value):
        target.int_value = value
    else:
        target.string_value = str(value)
