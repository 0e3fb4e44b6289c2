"""What torch knows of this rank's collectives. It uses private names of torch's, and gives less where they are gone."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rankfilter.identity.current import C10D
from rankfilter.identity.ranks import as_ranges

_LONGEST_RANKS = 60  # Characters. Every eighth of 16,000 ranks would fill pages.

calls_under_way: list[None] = []  # A thread that is inside torch when Python ends would abort the process.


@contextmanager
def _inside_torch() -> Iterator[Any]:
    calls_under_way.append(None)
    try:
        with suppress(Exception):  # No torch, torch half imported, or a group that is being destroyed.
            yield sys.modules.get(C10D)
    finally:
        calls_under_way.pop()


def counts() -> dict[str, int | None]:
    """How many collectives this rank has begun in each group, by the group's name. None where torch doesn't count."""
    found: dict[str, int | None] = {}
    with _inside_torch() as c10d:
        if not c10d:
            return found
        for group, name in list(c10d._world.pg_names.items()):
            found[name] = None
            with suppress(Exception):
                found[name] = group._get_sequence_number_for_group()
    return found


def describe(counted: dict[str, int | None]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    with _inside_torch() as c10d:
        if not (c10d and counted):
            return rows
        for group, name in list(c10d._world.pg_names.items()):
            if counted.get(name) is not None:
                ranks = as_ranges(c10d._world.pg_group_ranks[group])
                ranks = ranks if len(ranks) <= _LONGEST_RANKS else f"{ranks[:_LONGEST_RANKS].rpartition(',')[0]},..."
                rows.append(
                    {"group": name, "backend": group._get_backend_name(), "ranks": ranks, "count": counted[name]}
                )
    return rows


def flight_recorder_dump(backends: set[str]) -> bytes | None:
    """NCCL has a recorder of its own. The stacks of its calls are left out, since they would be most of the file."""
    with _inside_torch():
        native = sys.modules["torch._C"]._distributed_c10d
        dump = native._dump_fr_trace if backends == {"gloo"} else native._dump_nccl_trace
        return bytes(dump(includeStackTraces=False))
    return None


def has_an_open_call(dump: bytes) -> bool:
    """gloo never says `completed`, and leaves sends and receives out."""
    entries = pickle.loads(dump).get("entries", ())
    return any(entry.get("state") != "completed" and not entry.get("retired") for entry in entries)
