"""What an event says: in full as an object, or in a line for people."""

import functools
import json
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.bars import with_picture_of
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.likeness import with_clocks_of
from rankfilter.read.merge.spread import spread
from rankfilter.read.record import Origin, Record
from rankfilter.schema import OWN_LOGGER
from rankfilter.signs.numbers import NUMBER, cut_out, masked, shapes_of

_NEVER_NUMBERS = ("event_data", "exc_info", "stack_info", "exc_message")
# These fields of our own notes are for the commands, and are not shown to people.
_BOOKKEEPING = {
    *("lifecycle", "format", "launch", "launcher", "setup", "ray_job", "ray_driver"),
    *("stacks_at", "stacks_file", "dump_file", "signals", "oom_kills"),
}


def as_object(event: Event) -> dict[str, Any]:
    """Keeps every rank's text and fields."""
    records = by_rank(event.records)
    first, ranks = records[0], [record.origin.rank for record in records]
    result: dict[str, Any] = {
        "timestamp": event.time or None,
        "level": first.level or None,
        "logger": first.logger or None,
        "message": first.message,
        "role": first.origin.role or "default",
        "ranks": ranks,
        "launch": event.launch.number,
        "count": len(records),
    }
    if event.is_late:
        result["late"] = True
    if ranks[-1] is None:
        result["ranks"] = [rank for rank in ranks if rank is not None]
        result["unknown_ranks"] = [_place(record.origin) for record in records if record.origin.rank is None]
    if len(records) == 1:
        if first.fields:
            result["fields"] = dict(first.fields)
        return result
    messages, fields = [record.message for record in records], [record.fields for record in records]
    if messages.count(first.message) < len(records):
        result["variants"] = _variants("message", messages, ranks)
    if fields.count(first.fields) == len(records):
        if first.fields:
            result["fields"] = dict(first.fields)
        return result
    result["fields"], result["field_variants"] = {}, {}
    for name, (values, holders) in _columns(fields, ranks).items():
        if len(values) == len(records) and values.count(values[0]) == len(records):
            result["fields"][name] = values[0]
        else:
            result["field_variants"][name] = _variants("value", values, holders)
    return result


def by_rank(records: Sequence[Record]) -> Sequence[Record]:
    if len(records) == 1:
        return records
    try:
        return sorted(records, key=attrgetter("origin.rank"))
    except TypeError:  # Those of no known rank come last.
        return sorted(records, key=lambda record: (record.origin.rank is None, record.origin.rank or 0))


@functools.lru_cache(maxsize=1 << 14)
def _place(origin: Origin) -> str:
    """What is known of a writer without a rank."""
    parts = [origin.node] if origin.node else []
    if origin.pid:
        parts.append(f"pid {origin.pid}")
    if origin.local_rank is not None:
        parts.append(f"local rank {origin.local_rank}")
    return " ".join(parts)


def _columns(fields: Sequence[Any], ranks: Sequence[Any]) -> dict[str, tuple[list[Any], list[Any]]]:
    """By field: its values, and the ranks that have it."""
    if len(set(map(len, fields))) == 1:  # Mostly all have the same fields in the same order.
        pairs = [tuple(zip(*column, strict=True)) for column in zip(*fields, strict=True)]
        if all(names.count(names[0]) == len(names) for names, _ in pairs):
            return {names[0]: (list(values), list(ranks)) for names, values in pairs}
    columns: dict[str, tuple[list[Any], list[Any]]] = {}
    for own, rank in zip(fields, ranks, strict=True):
        for name, value in own:
            values, holders = columns.get(name) or columns.setdefault(name, ([], []))
            values.append(value)
            holders.append(rank)
    return columns


def _variants(name: str, values: Sequence[Any], ranks: Sequence[Any]) -> list[dict[str, Any]]:
    variants: dict[object, dict[str, Any]] = {}
    has_unknown = ranks[-1] is None
    for value, rank in zip(values, ranks, strict=True):
        key = value if type(value) in (str, float) else (repr(value),)
        if key not in variants:
            variants[key] = {name: value, "ranks": []}
        if has_unknown:
            variants[key]["count"] = variants[key].get("count", 0) + 1
        if rank is not None:
            variants[key]["ranks"].append(rank)
    return list(variants.values())


def summary(event: Event) -> tuple[str, str]:
    """Who said it, and what: the text and fields with the spread of each value that differs, then any traceback."""
    records = by_rank(event.records)
    if len(records) == 1 and not records[0].fields and not records[0].bar:
        rank = records[0].origin.rank
        who = _without_ranks([_place(records[0].origin)]) if rank is None else str(rank)
        return who, records[0].message
    ranks = [record.origin.rank for record in records]
    parts, below = [folded_message(records)], []
    for name, (values, holders) in _columns([record.fields for record in records], ranks).items():
        texts = values if set(map(type, values)) == {float} and name not in _NEVER_NUMBERS else _as_texts(values)
        if name == "backlog" and isinstance(values[0], list):
            parts.append(f"backlog=<{len(values[0])} records>")
        elif name == "event_data" and max(map(len, texts)) > 200:
            parts.append(f"event_data=<{len(set(texts))} different>" if len(set(texts)) > 1 else "event_data=<...>")
        elif name in ("exc_info", "stack_info"):
            below += _traces(texts, holders)
        elif name == "exc_message":
            if len(set(texts)) > 1:
                below.append(f"error text: {_folded(texts, holders)}")
        elif name != "exc_type" and not (name in _BOOKKEEPING and records[0].logger == OWN_LOGGER):
            parts.append(f"{name}={spread(holders, texts)}")
    return _writers_of(records), "\n".join([" ".join(parts), *below])


def _writers_of(records: Sequence[Record]) -> str:
    parts = []
    if ranks := [record.origin.rank for record in records if record.origin.rank is not None]:
        parts.append(as_ranges(ranks))
    if unknown := [_place(record.origin) for record in records if record.origin.rank is None]:
        parts.append(_without_ranks(unknown))
    return ",".join(parts)


def _without_ranks(places: list[str]) -> str:
    if len(places) == 1:
        return f"? {places[0]}".strip()
    if len(set(places)) == len(places):
        return f"{len(places)} unknown"
    return f"? {places[0]} ×{len(places)}" if places[0] and len(set(places)) == 1 else f"×{len(places)}"


def _as_texts(values: list[Any]) -> list[str]:
    if set(map(type, values)) <= {int, float, str}:
        return list(map(str, values))
    return [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]


def folded_message(records: Sequence[Record]) -> str:
    """Their text, with the spread of each number that differs."""
    texts = [record.message for record in records]
    if records[0].bar and records[0].bar.is_state:
        texts = [with_picture_of(texts[0], text).rstrip() for text in texts]
    elif records[0].origin.rank is None and texts.count(texts[0]) < len(texts):
        texts = [with_clocks_of(texts[0], text) for text in texts]  # An event has the time of its first line.
    return _folded(texts, [record.origin.rank for record in records])


def _traces(texts: list[str], ranks: Sequence[int | None]) -> list[str]:
    """Each different traceback once, with its ranks if there are several. Numbers make no difference."""
    ways: dict[str, tuple[str, list[int]]] = {}
    for text, rank in zip(texts, ranks, strict=True):
        _, who = ways.setdefault(masked(text), (text, []))
        if rank is not None:
            who.append(rank)
    if len(ways) == 1:
        return texts[:1]
    return [f"on {as_ranges(who) or '?'}: {text}" for text, who in ways.values()]


def _differ_only_in_numbers(texts: list[str]) -> bool:
    one_of_each_shape = dict(zip(shapes_of(texts), texts, strict=True))
    return len(set(map(masked, one_of_each_shape.values()))) == 1


def _folded(texts: list[str], ranks: Sequence[int | None]) -> str:
    if texts.count(texts[0]) == len(texts) or not _differ_only_in_numbers(texts):
        return texts[0]
    columns = iter(cut_out(texts, lambda text: [match.span() for match in NUMBER.finditer(text)]))
    return NUMBER.sub(lambda match: spread(ranks, next(columns, [match[0]])), texts[0])
