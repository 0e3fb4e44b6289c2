"""What an event says: in full as an object, or in a line for people."""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from rankfilter.identity.ranks import as_ranges
from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.numbers import NUMBER, cut_out, masked, shapes_of, spread
from rankfilter.read.record import Record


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
    }
    if event.is_late:
        result["late"] = True
    if ranks[-1] is None:
        result["ranks"] = [rank for rank in ranks if rank is not None]
        result["unknown_ranks"] = [_place(record) for record in records if record.origin.rank is None]
    if len(records) == 1:
        return result | {"fields": dict(first.fields)} if first.fields else result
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


def _place(record: Record) -> str:
    origin = record.origin
    parts = [
        origin.node,
        origin.pid and f"pid {origin.pid}",
        origin.local_rank is not None and f"local rank {origin.local_rank}",
    ]
    return " ".join(str(part) for part in parts if part)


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
    for value, rank in zip(values, ranks, strict=True):
        key = value if type(value) in (str, float) else (repr(value),)
        if key not in variants:
            variants[key] = {name: value, "ranks": [] if rank is None else [rank]}
        elif rank is not None:
            variants[key]["ranks"].append(rank)
    return list(variants.values())


def summary(event: Event) -> tuple[str, str]:
    """Who said it, and what: the text and fields with the spread of each value that differs, then any traceback."""
    records = by_rank(event.records)
    ranks = [record.origin.rank for record in records]
    unknown = [_place(record) for record in records if record.origin.rank is None]
    who = [as_ranges(rank for rank in ranks if rank is not None)] if len(unknown) < len(records) else []
    who += [f"{len(unknown)} unknown" if len(unknown) > 1 else f"? {unknown[0]}".strip()] if unknown else []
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
        elif name != "exc_type" and (name, records[0].logger) not in _BOOKKEEPING:
            parts.append(f"{name}={spread(holders, texts)}")
    return ",".join(who), "\n".join([" ".join(parts), *below])


_NEVER_NUMBERS = ("event_data", "exc_info", "stack_info", "exc_message")
_BOOKKEEPING = {
    (name, "rankfilter") for name in ("lifecycle", "format", "stacks_at", "stacks_file", "ray_job", "ray_driver")
}


def _as_texts(values: list[Any]) -> list[str]:
    if set(map(type, values)) <= {int, float, str}:
        return list(map(str, values))
    return [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]


def folded_message(records: Sequence[Record]) -> str:
    """Their text, with the spread of each number that differs."""
    return _folded([record.message for record in records], [record.origin.rank for record in records])


def _traces(texts: list[str], ranks: Sequence[int | None]) -> list[str]:
    """One for each way of getting there."""
    ways: dict[str, tuple[str, list[int]]] = {}
    for text, rank in zip(texts, ranks, strict=True):
        ways.setdefault(masked(text), (text, []))[1].extend([] if rank is None else [rank])
    return [f"on {as_ranges(who) or '?'}: " * (len(ways) > 1) + text for text, who in ways.values()]


def _differ_only_in_numbers(texts: list[str]) -> bool:
    one_of_each_shape = dict(zip(shapes_of(texts), texts, strict=True))
    return len(set(map(masked, one_of_each_shape.values()))) == 1


def _folded(texts: list[str], ranks: Sequence[int | None]) -> str:
    if texts.count(texts[0]) == len(texts) or not _differ_only_in_numbers(texts):
        return texts[0]
    columns = iter(cut_out(texts, lambda text: [match.span() for match in NUMBER.finditer(text)]))
    return NUMBER.sub(lambda match: spread(ranks, next(columns, [match[0]])), texts[0])
