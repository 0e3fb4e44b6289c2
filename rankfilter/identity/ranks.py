"""Sets of ranks, as users write them."""

import functools
import operator
import re
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

# A process's index among some ranks, how many those are, and whether an unknown index is known not to be 0.
# A plain tuple, because it travels with records to processes that may not have rankfilter.
Position = tuple[int | None, int | None, bool]

SCOPES = ("job", "node", "role")

_ALL = (0, 1 << 62)  # The span that `all` stands for.
_SPAN = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")


@dataclass(frozen=True)
class RankSet:
    """Inclusive spans of ranks, and perhaps the last rank, whichever that turns out to be."""

    spans: tuple[tuple[int, int], ...] = ()
    last: bool = False

    def holds(self, position: Position) -> bool | None:
        """Whether the process at `position` is in the set; None if too little is known to say."""
        index, size, not_first = position
        if index is None:
            lowest = 1 if not_first else 0
            if _ALL in self.spans:
                return True
            return None if self.last or any(high >= lowest for _, high in self.spans) else False
        if any(low <= index <= high for low, high in self.spans):
            return True
        if self.last:
            return None if size is None else index == size - 1
        return False


def parse_ranks(value: Any, option: str = "ranks") -> RankSet:
    """Read `0`, `[0, 7]`, `"0-3,8"`, `"last"`, `-1`, `"all"` or `"none"`. Errors start with `option`."""
    items = value if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes) else [value]
    spans, last = [], False
    for item in items:
        for word in map(str.strip, _as_text(item).lower().split(",")):
            if word in ("last", "-1"):
                last = True
            elif word == "all":
                spans.append(_ALL)
            elif (match := _SPAN.fullmatch(word)) and int(match[1]) <= int(match[2] or match[1]):
                spans.append((int(match[1]), int(match[2] or match[1])))
            elif word != "none":
                hint = " (YAML reads no, yes, off and on as booleans)" if isinstance(item, bool) else ""
                raise ValueError(
                    f"{option}: cannot read {item!r}{hint}; "
                    "use a number, a list, a range like '0-3,8', 'last', 'all' or 'none'"
                )
    return RankSet(tuple(spans), last)


def check_scope(per: Any) -> str:
    """Return `per` if it is one of SCOPES."""
    if per not in SCOPES:
        raise ValueError(f"per: cannot read {per!r}; use 'job', 'node' or 'role'")
    return str(per)


def _as_text(item: Any) -> str:
    """Empty if it is neither a text nor a whole number."""
    if isinstance(item, str):
        return item
    try:
        return "" if isinstance(item, bool) else str(operator.index(item))
    except (TypeError, ValueError):
        return ""


def as_ranges(ranks: Iterable[int]) -> str:
    """As in `0-5,7`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and rank == spans[-1][1] + 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)


@functools.lru_cache(maxsize=4096)
def members_of(ranges: str) -> frozenset[int]:
    """The reverse of `as_ranges`. Raises ValueError for anything else, and past a million ranks."""
    spans = parse_ranks(ranges).spans
    if not 0 < sum(high - low + 1 for low, high in spans) <= 1 << 20:
        raise ValueError(f"{ranges!r} is no group of ranks")
    return frozenset(rank for low, high in spans for rank in range(low, high + 1))


def named(ranks: Collection[int]) -> str:
    """As in `rank 3` or `ranks 0-5,7`; empty for none."""
    if not ranks:
        return ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {as_ranges(ranks)}"
