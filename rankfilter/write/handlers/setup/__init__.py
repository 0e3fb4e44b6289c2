"""What was run, for the start record's field `setup`. It holds no secret, and takes at most 8 KB."""

import json
import sys
from collections.abc import Iterable
from typing import TypeVar

from rankfilter.schema import digest
from rankfilter.signs import secrets
from rankfilter.write.format.values import ItemsCut, valid_text
from rankfilter.write.handlers.setup import command, commit, gpus, packages, variables

T = TypeVar("T")

_ROOM = 4000  # Bytes of JSON for the command, and as many for all the rest.
_LONGEST = 500  # Characters of one text.


def describe() -> dict[str, str | list[str]]:
    """Texts by name. Only `command` is a list."""
    secrets.look_at_the_environment()
    named = {"commit": commit.of_the_program(), "python": sys.version.split()[0]}
    named |= packages.versions() | gpus.describe()
    pairs = [(name, text) for name, text in named.items() if text] + variables.that_matter()
    kept = _that_fit((_fit_to_write(name), _fit_to_write(text)) for name, text in pairs)
    setup: dict[str, str | list[str]] = dict(kept)
    if len(kept) < len(pairs):
        setup["..."] = str(ItemsCut(len(pairs) - len(kept)))
    count, words = command.without_secrets()
    shown = _that_fit(map(_shortened, words))
    if len(shown) < count:
        shown.append(str(ItemsCut(count - len(shown))))
    return {"command": shown, **setup} if shown else setup


def _fit_to_write(text: str) -> str:
    return _shortened(text if secrets.scrub(text) == text else digest(text))


def _shortened(text: str) -> str:
    """The digest shows whether two long texts differ in the part that was cut."""
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST]}[... {len(text) - _LONGEST} characters cut ...]{digest(text)}"
    return valid_text(text)


def _that_fit(entries: Iterable[T]) -> list[T]:
    """The first entries, as many as there is room for. The others are never worked out."""
    kept, room = [], _ROOM
    for entry in entries:
        room -= len(json.dumps(entry)) + 1
        if room < 0:
            break
        kept.append(entry)
    return kept
