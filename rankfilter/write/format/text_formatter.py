"""Records as text, for people."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from rankfilter.process import dynamo
from rankfilter.signs.secrets import HIDDEN, is_secret, scrub
from rankfilter.write.filter.backlog import Entries
from rankfilter.write.format.fields import add_without_clash, fields_of, message_fields
from rankfilter.write.format.values import jsonable, text_of, valid_text
from rankfilter.write.own_code import OWN_CLASSES
from rankfilter.write.stamps import copy_of, stamp_of

_DEFAULT = "%(asctime)s [%(role)s %(rank)s] %(levelname)s %(name)s: %(message)s%(fields)s"
_UNKNOWN = "?"
_INDENT = "\n    "
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_BARE = re.compile(r'[^\s"=]+')


class TextFormatter(logging.Formatter):
    """Time, role and rank, level, logger, message and fields; then any backlog and traceback, indented.

    A format may name every stamp (``%(rank)s``, ``%(role)s``, ...), any field, and ``%(fields)s`` for all
    the fields as `` name=value``. What is unknown or absent shows as ``?``. Control characters in users'
    text are spelt out, and only a record's first line starts at the margin.
    """

    def __init__(
        self,
        fmt: str | None = None,
        datefmt: str | None = None,
        style: Literal["%", "{", "$"] = "%",
        validate: bool = True,
        *,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        fmt, style = (fmt, style) if fmt else (_DEFAULT, "%")
        super().__init__(fmt, datefmt, style, validate)
        self._defaults = dict(defaults or {})
        self._names = set(re.findall(r"(?:%\(|\$\{?|\{)(\w+)", fmt))
        # `%(rank)03d` can't show `?`. Where a format fails, the same without its conversions takes over.
        lenient = re.sub(r"(%\(\w+\))[-#0 +.\d]*[a-zA-Z]", r"\1s", re.sub(r"(\{\w+):[^{}]*", r"\1", fmt))
        self._lenient = logging.Formatter(lenient, style=style, validate=False)
        dynamo.apply()

    @dynamo.keep_out_of
    def format(self, record: logging.LogRecord) -> str:
        stamp, dict_message = stamp_of(record), message_fields(record)
        stamps, given, exception = fields_of(record, stamp, self, dict_message)
        backlog = given.pop("backlog") if isinstance(given.get("backlog"), Entries) else Entries()
        named = dict(stamps)
        add_without_clash(named, dict_message)
        add_without_clash(named, given)
        fields = {k: HIDDEN if is_secret(k, v) else jsonable(v) for k, v in named.items() if k not in stamps}

        known = {**self._defaults, **record.__dict__, **fields, **stamps}
        known["asctime"] = self.formatTime(record, self.datefmt)
        known["fields"] = "".join(f" {text_of(name)}={_field(value)}" for name, value in fields.items())
        view = copy_of(record, known | {name: _shown(known.get(name)) for name in self._names})

        below = [f"before: {line}" for line in backlog.as_lines()]
        below += [scrub(text_of(exception[name])) for name in ("exc_info", "stack_info") if name in exception]
        return _INDENT.join([scrub(self._first_line(view)), *map(_as_text, below)])  # The format may name `args`.

    def _first_line(self, view: logging.LogRecord) -> str:
        for formatter in (self, self._lenient):
            with suppress(Exception):
                return formatter.formatMessage(view)
        return _as_text(view.message)


OWN_CLASSES.add(TextFormatter)


def _shown(value: Any) -> Any:
    if value is None:
        return _UNKNOWN
    return _as_text(value) if isinstance(value, str) else value


def _field(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


def _as_text(text: str) -> str:
    if text.isprintable():
        return text
    spelt = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), valid_text(text))
    return spelt.replace("\n", _INDENT)
