"""The filter's options, checked once, and what they mean for one process and logger."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankfilter.identity.ranks import Position, RankSet, check_scope, parse_ranks


@dataclass
class Rule:
    ranks: RankSet
    per: str
    roles: dict[str, RankSet]
    quiet_level: int
    loggers: dict[str, int]
    _last: tuple[object, bool] = (None, True)  # The positions that were last judged, and whether they are shown.

    def least_level(self, role: str, positions: Mapping[str, Position], logger: str) -> int:
        """The decision: the level from which a process's records of `logger` are kept."""
        judged, shown = self._last
        if positions is not judged:  # A process keeps one such object for as long as its identity stays.
            shown = self.shows(role, positions)
            self._last = (positions, shown)
        if shown:
            return logging.NOTSET
        while self.loggers and logger:  # The nearest ancestor that is named.
            if logger in self.loggers:
                return self.loggers[logger]
            logger = logger.rpartition(".")[0]
        return self.quiet_level

    def shows(self, role: str, positions: Mapping[str, Position]) -> bool:
        """A process is shown unless it is known not to be among the chosen ranks."""
        ranks, per = (self.roles[role], "role") if role in self.roles else (self.ranks, self.per)
        return ranks.holds(positions[per]) is not False


def parse_rule(ranks: Any, per: Any, roles: Any, quiet_level: Any, loggers: Any) -> Rule:
    """Check RankFilter's options, and let RANKFILTER_RANKS replace those that choose the ranks."""
    chosen = parse_ranks(ranks)
    per = check_scope(per)
    roles = {role: parse_ranks(value, f"roles.{role}") for role, value in _items("roles", roles, "{producer: all}")}
    if override := os.environ.get("RANKFILTER_RANKS", "").strip():
        chosen, per, roles = parse_ranks(override, "RANKFILTER_RANKS"), "job", {}
    levels = _items("loggers", loggers, "{my.data: WARNING}")
    return Rule(
        ranks=chosen,
        per=per,
        roles=roles,
        quiet_level=parse_quiet_level("quiet_level", quiet_level),
        loggers={name: parse_quiet_level(f"loggers.{name}", level) for name, level in levels},
    )


def parse_level(option: str, value: Any) -> int:
    """A level's number, from that number or from its name in any case."""
    level = value
    if isinstance(value, str):
        text = value.strip()
        level = int(text) if text.isascii() and text.isdigit() else logging.getLevelName(text)
        if not isinstance(level, int):
            level = logging.getLevelName(text.upper())
    if isinstance(level, int) and not isinstance(level, bool) and level >= 0:
        return level
    raise ValueError(f"{option}: cannot read {value!r}; use DEBUG, INFO, WARNING, ERROR, CRITICAL or a number")


def parse_quiet_level(option: str, value: Any) -> int:
    level = parse_level(option, value)
    if level > logging.ERROR:
        raise ValueError(f"{option}: {value!r} would hide errors; use ERROR or a lower level")
    return level


def _items(option: str, value: Any, example: str) -> list[tuple[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{option}: expected a mapping from names, like {example}, got {value!r}")
    return [(key, value[key]) for key in value]  # dictConfig resolves ext:// only on item access.
