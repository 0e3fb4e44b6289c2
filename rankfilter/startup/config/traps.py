"""What a config allows but its writer hardly means. `configure` accepts these; `doctor` points them out."""

import logging
from collections.abc import Iterator
from typing import Any

from rankfilter.startup.config.check import build, builds
from rankfilter.write.filter.rank_filter import RankFilter
from rankfilter.write.handlers.rank_file import RankFileHandler

Entries = dict[str, dict[str, Any]]


def as_written(config: dict[str, Any]) -> Iterator[str]:
    """What `configure` forgives and plain dictConfig doesn't. Takes the config before it is checked."""
    if "version" not in config:
        yield "version: plain dictConfig refuses a config without it; add `version: 1`"
    if config.get("disable_existing_loggers", True) is True:
        yield (
            "disable_existing_loggers: true, which is dictConfig's default, silences every library imported "
            "so far, errors included; write `disable_existing_loggers: false`"
        )
    for key, entry in _places(config):
        level = entry.get("level")
        if isinstance(level, str) and level != level.upper() and isinstance(logging.getLevelName(level.upper()), int):
            yield f"{key}.level: plain dictConfig refuses {level!r}; write {level.upper()}"
        for option in ("handlers", "filters"):
            if isinstance(entry.get(option), str):
                yield f"{key}.{option}: plain dictConfig needs a list; write [{entry[option]}]"


def in_effect(config: dict[str, Any]) -> Iterator[str]:
    """What would make a job say things N times, or lose them. Takes the checked config."""
    filters, handlers = _built(config, "filters", RankFilter), _built(config, "handlers", logging.Handler)
    files = _built(config, "handlers", RankFileHandler)
    users = {key: [f for f in _names(entry, "filters") if f in filters] for key, entry in _places(config)}
    if not users.get("root"):
        yield from _not_on_root(filters, [key for key, names in users.items() if names])
    if not _entries(config, "handlers"):
        yield "handlers: there are none, so nothing below WARNING is written; add `class: rankfilter.ConsoleHandler`"
    for name, entry in handlers.items():
        key = f"handlers.{name}"
        if name in files and users[key]:
            yield f"{key}.filters: the filter keeps a quiet rank's records out of its own file; remove it here"
        if name in files and not any(f"{{{field}" in str(entry.get("filename")) for field in ("rank", "pid")):
            yield f"{key}.filename: several ranks would share this file; put {{rank}} in its name"
        if builds(entry, logging.FileHandler):
            yield f"{key}: all ranks would write to this one file; use rankfilter.RankFileHandler with {{rank}}"
        if isinstance(entry.get("level"), int) and entry["level"] > logging.ERROR:
            yield f"{key}.level: it hides errors; use ERROR or a lower level"
        if entry.get("handlers") and isinstance(entry.get("."), dict) and entry["."].get("all_ranks"):
            yield f"{key}: a rank's file behind a queue gets every record as it is; remove `all_ranks` from the queue"
        if not any(name in [*_names(user, "handlers"), user.get("target")] for _, user in _places(config)):
            yield f"{key}: no logger uses it; add it to root's handlers"


def console_filters(config: dict[str, Any]) -> list[RankFilter]:
    """The RankFilters between root and its console: the newest on root, and those on root's consoles."""
    filters = _built(config, "filters", RankFilter)
    consoles = _built(config, "handlers", logging.StreamHandler)
    names = [name for name in _names(config["root"], "filters") if name in filters][-1:]
    for handler in _names(config["root"], "handlers"):
        if handler in consoles and not builds(consoles[handler], logging.FileHandler):
            names += [name for name in _names(consoles[handler], "filters") if name in filters]
    return [build(filters[name], config) for name in names]


def _not_on_root(filters: Entries, users: list[str]) -> Iterator[str]:
    if not filters:
        yield "root.filters: there is no RankFilter, so every rank speaks; add one with `(): rankfilter.RankFilter`"
        return
    fix = f"add `filters: [{next(iter(filters))}]` to root"
    if not users:
        yield f"root.filters: nothing uses the RankFilter, so every rank speaks; {fix}"
    for key in users:
        missed = "loggers that don't propagate, as torch's" if key.startswith("handlers") else "all other loggers"
        yield f"{key}.filters: here the RankFilter misses {missed}; {fix}"


def _built(config: dict[str, Any], section: str, kind: type) -> Entries:
    return {name: entry for name, entry in _entries(config, section).items() if builds(entry, kind)}


def _entries(config: dict[str, Any], section: str) -> Entries:
    entries = config.get(section)
    return {name: e for name, e in entries.items() if isinstance(e, dict)} if isinstance(entries, dict) else {}


def _places(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each handler and logger, with its key."""
    for section in ("handlers", "loggers"):
        for name, entry in _entries(config, section).items():
            yield f"{section}.{name}", entry
    if isinstance(config.get("root"), dict):
        yield "root", config["root"]


def _names(entry: dict[str, Any], option: str) -> list[str]:
    value = entry.get(option)
    values = value if isinstance(value, list) else [value]
    return [name for name in values if isinstance(name, str)]
