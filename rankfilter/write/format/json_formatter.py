"""One line of strict JSON per record, stamped with rank and role."""

import copy
import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pythonjsonlogger.json

from rankfilter.process import dynamo
from rankfilter.schema import CLASH_PREFIX, EXCEPTION_FIELDS, PRESETS, STAMPS, Preset
from rankfilter.signs.secrets import HIDDEN, is_secret, kind_of_name, scrub
from rankfilter.write.format.encode import encode
from rankfilter.write.format.fields import Fields, add_without_clash, fields_of, message_fields
from rankfilter.write.format.shrink import Shrinker
from rankfilter.write.format.values import MAX_ITEMS, Copier, jsonable, text_of, unique_name
from rankfilter.write.own_code import OWN_CLASSES
from rankfilter.write.stamps import RECORD_ATTRIBUTES, Stamp, stamp_of

MIN_LINE_BYTES = 500  # The stamps alone take about 300.
_MAX_LINE_BYTES = 250_000

_OURS = frozenset({*STAMPS, *EXCEPTION_FIELDS, "stack_info"})
_STANDARD_ATTRIBUTES = RECORD_ATTRIBUTES - {"message", "exc_info", "asctime"}
_AS_STAMPS = {"asctime": "timestamp", "created": "timestamp", "levelname": "level", "name": "logger", "process": "pid"}


class JsonFormatter(pythonjsonlogger.json.JsonFormatter):
    """python-json-logger's formatter, with the job's stamps. It never raises or writes invalid JSON.

    That class's options and subclass hooks all work. Two options are new:

    :param preset: ``"ecs"`` or ``"gcp"``, for their field names.
    :param max_line_bytes: lines stay under this, by losing the middle of their longest values and gaining
        the field ``truncated``. ``None`` sets no limit.
    """

    timestamp: Any
    _data_field: str | None = None

    def __init__(
        self,
        fmt: str | Sequence[str] | None = None,
        datefmt: str | None = None,
        style: str = "%",
        validate: bool = True,
        *,
        preset: str | None = None,
        max_line_bytes: int | None = _MAX_LINE_BYTES,
        **options: Any,
    ) -> None:
        if preset not in (None, *PRESETS):
            raise ValueError(f"preset: cannot read {preset!r}; use {' or '.join(map(repr, PRESETS))}")
        if max_line_bytes is not None and (type(max_line_bytes) is not int or max_line_bytes < MIN_LINE_BYTES):
            raise ValueError(f"max_line_bytes: expected {MIN_LINE_BYTES} or more, or null, got {max_line_bytes!r}")
        super().__init__(fmt, datefmt, style, validate, **options)
        names_other_fields = not _OURS.issuperset(self._required_fields)
        self._shows_attributes = names_other_fields or options.get("reserved_attrs") is not None
        chosen = PRESETS[preset] if preset else Preset()
        self.rename_fields = {**chosen.renames, **self.rename_fields}
        self.static_fields = {**chosen.constants, **self.static_fields}
        self.max_line_bytes, self._objects = max_line_bytes, chosen.objects
        if self.timestamp in (True, False):  # Every line has `timestamp`, so only another name adds a field.
            self.timestamp = chosen.time_field or False
        names = [self.rename_fields.get(name, name) for name in _OURS]
        if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"rename_fields: each field needs a name of its own, got {self.rename_fields!r}")
        self._has_its_defaults = not (fmt or options or preset) and max_line_bytes == _MAX_LINE_BYTES
        dynamo.apply()

    @dynamo.keep_out_of
    def format(self, record: logging.LogRecord) -> str:
        try:
            stamp = stamp_of(record)
            dict_message = {} if type(record.msg) is str else message_fields(record)
            if "data" in stamp:
                self = copy.copy(self)
                self.max_line_bytes, self._data_field = None, stamp["data"]
            if type(self) is JsonFormatter:  # No subclass has hooks to be called, which might change the stamps.
                data, added = self._fields(record, stamp, dict_message)
                return self.prefix + self._line(data, added)
            data = {}
            self.add_fields(data, record, dict_message)
            return self.serialize_log_record(self.process_log_record(data))
        except Exception as error:  # A subclass's hook or a user's serializer failed; the record goes on.
            plain = JsonFormatter(max_line_bytes=self.max_line_bytes, rename_fields=self.rename_fields)
            data, _ = plain._fields(record, stamp_of(record), message_fields(record))
            add_without_clash(data, {"format_error": text_of(error, repr)})
            return plain.jsonify_log_record(data)

    def add_fields(self, log_data: Fields, record: logging.LogRecord, message_dict: Fields) -> None:
        """Add the stamps, then the user's fields, then the exception. No field replaces another."""
        log_data.update(self._fields(record, stamp_of(record), dict(message_dict))[0])

    def _fields(self, record: logging.LogRecord, stamp: Stamp, dict_message: Fields) -> tuple[Fields, Fields]:
        """All that the line holds, and the part of it that may not be fit for JSON."""
        data, fields, exception = fields_of(record, stamp, self, dict_message)
        if self._shows_attributes or self.defaults:
            fields = self._chosen_fields(record, fields, dict_message)
        if dict_message or self.static_fields or self.timestamp or not _OURS.isdisjoint(fields):
            if self.timestamp:
                data[self.timestamp] = data["timestamp"]
            groups, fields = (self.static_fields, dict_message, fields), {}
            for group in groups:
                add_without_clash(fields, group, {*_OURS, self.timestamp})
        if exception and self.exc_info_as_array and isinstance(exception.get("exc_info"), str):
            exception["exc_info"] = exception["exc_info"].splitlines()
        if self.rename_fields:
            data = self._renamed(data, fields, exception)
            return data, data
        if exception:
            fields |= exception
        data |= fields
        return data, fields

    def _renamed(self, stamps: Fields, fields: Fields, exception: Fields) -> Fields:
        rename = self.rename_fields.get
        data = {rename(name, name): value for name, value in stamps.items()}
        reserved = {rename(name, name) for name in _OURS}
        for name, value in fields.items():
            is_misfit = rename(name, name) in self._objects and not isinstance(value, dict)
            add_without_clash(data, {f"{CLASH_PREFIX}{name}" if is_misfit else rename(name, name): value}, reserved)
        data |= {rename(name, name): value for name, value in exception.items()}
        if self.rename_fields_keep_missing:
            data |= {name: None for name in self.rename_fields.values() if name not in data}
        return data

    def _chosen_fields(self, record: logging.LogRecord, fields: Fields, dict_message: Fields) -> Fields:
        """`fields`, as the options `fmt`, `reserved_attrs` and `defaults` have them."""
        attributes = vars(record)
        asked = {name: attributes.get(name) for name in self._required_fields if name not in _OURS}
        if "asctime" in asked:
            asked["asctime"] = record.asctime = self.formatTime(record, self.datefmt)
        standard = {name: value for name, value in attributes.items() if name in _STANDARD_ATTRIBUTES - _OURS}
        chosen = asked | {name: value for name, value in (standard | fields).items() if name not in self.reserved_attrs}
        for name, default in self.defaults.items():
            if chosen.get(name) is None and name not in fields and name not in dict_message:
                chosen[name] = default
        return {name: value for name, value in chosen.items() if not self._repeats_a_stamp(name)}

    def _repeats_a_stamp(self, name: str) -> bool:
        """A format that asks for `asctime` under the name `timestamp` asks for what is there already."""
        stamp = _AS_STAMPS.get(name)
        return stamp is not None and self.rename_fields.get(name) == self.rename_fields.get(stamp, stamp)

    def jsonify_log_record(self, log_data: Fields) -> str:
        """Serialize strictly, whatever the values, and within ``max_line_bytes``."""
        return self._line(log_data, log_data)

    def _line(self, data: Fields, unchecked: Fields) -> str:
        limit, least_size, secret_names = self.max_line_bytes, 0, []
        for name, value in unchecked.items():
            if isinstance(name, str) and scrub(name) != name:
                secret_names.append(name)
            kind = type(value)
            if kind_of_name(name) and is_secret(name, value):
                data[name] = HIDDEN
            elif kind is str:
                data[name] = scrub(value)
            elif not (kind is int or (kind is float and math.isfinite(value)) or name == self._data_field):
                # Each field has its own allowance. With half as many items as the limit has bytes, no more would fit.
                copier = Copier(self._default, limit // 2 if limit else MAX_ITEMS)
                data[name] = copier.copy(value)
                least_size += copier.size
        for name in secret_names:
            data[unique_name(scrub(name), data, "_")] = data.pop(name)
        if limit and least_size >= limit:
            return self._shrunk(data, limit)
        line = self._serialize(data)
        if not limit or len((self.prefix + line).encode()) < limit:
            return line
        return self._shrunk(data, limit)

    def _shrunk(self, data: Fields, limit: int) -> str:
        data = jsonable(data, max_items=math.inf)  # The shrinker needs keys that are text.
        if "truncated" in data:
            add_without_clash(data, {"truncated": data["truncated"]})
        data["truncated"] = True
        keep = frozenset({*(self.rename_fields.get(name, name) for name in _OURS), "truncated"})
        shrinker, prefix = Shrinker(self.json_ensure_ascii), len(self.prefix.encode())
        room = limit - prefix - 1
        while True:  # An indent or another serializer makes a line longer than the shrinker reckons.
            line = self._serialize(shrinker.shrink(data, room, keep))
            size = prefix + len(line.encode())
            if size < limit or room <= 0:
                return line
            room = min(room - 16, int(room * 0.98 * limit / size))

    def _serialize(self, data: Fields) -> str:
        if self.json_serializer is json.dumps and self.json_indent is None:
            return encode(data, self.json_ensure_ascii)
        return super().jsonify_log_record(json.loads(encode(data, ensure_ascii=True)))

    def _default(self, value: object) -> object:
        """The user's `json_default` or `json_encoder` first, then python-json-logger's own."""
        with suppress(Exception):
            if self.json_default:
                return self.json_default(value)
            if self.json_encoder:
                return self.json_encoder().default(value)
        return pythonjsonlogger.json.JsonEncoder().default(value)


OWN_CLASSES.add(JsonFormatter)
