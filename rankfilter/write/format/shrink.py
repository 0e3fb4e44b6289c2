"""Makes a record fit on a line, by cutting the middle out of its longest values."""

from typing import Any

from rankfilter.write.format.encode import encode
from rankfilter.write.format.values import ItemsCut, unique_name

_LEAST = 48  # Bytes that a value is always granted: enough for any stamp, or a note with a little text.


class Shrinker:
    """Works on what `values.jsonable` returns. Sizes are bytes of compact JSON."""

    def __init__(self, ensure_ascii: bool) -> None:
        self._ensure_ascii = ensure_ascii

    def size(self, value: Any, room: int) -> int:
        """Exact if it is within `room`. A gigabyte is not encoded just to find that it isn't."""
        least = _least_size(value, room)
        return least if least > room else len(encode(value, self._ensure_ascii).encode())

    def shrink(self, value: Any, room: int, keep: frozenset[str] = frozenset()) -> Any:
        """`value` in about `room` bytes. Of a dict, the keys in `keep` all stay."""
        if self.size(value, room) <= room:
            return value
        if isinstance(value, list):
            shrunk = self._members([("", item) for item in value], room, keep)
            return [item for _, item in shrunk]
        if isinstance(value, dict):
            result: dict[str, Any] = {}
            members = [(key if key in keep else self._cut(key, 4 * _LEAST), v) for key, v in value.items()]
            for key, item in self._members(members, room, keep):
                result[unique_name(key, result, "_")] = item
            return result
        return self._cut(str(value), room)

    def _members(self, members: list[tuple[str, Any]], room: int, keep: frozenset[str]) -> list[tuple[str, Any]]:
        """Drop middle members if there are too many, then share the room so that only the longest are cut."""
        costs: dict[int, tuple[int, int]] = {}  # By position: the bytes around a value, and its own.

        worth_keeping = max(_LEAST, min(500, room // 10))  # Some whole items say more than many stumps.

        def take(position: int) -> int:
            key, value = members[position]
            around = self.size(key, room) + 2 if key else 1  # The key, a colon and a comma; in a list, a comma.
            size = self.size(value, room)
            costs[position] = around, size
            return around + min(size, _LEAST if key in keep else worth_keeping)

        left = room - _LEAST - sum(take(n) for n, (key, _) in enumerate(members) if key in keep)
        for turn in range(len(members)):  # From both ends, inwards.
            position = turn // 2 if turn % 2 == 0 else len(members) - 1 - turn // 2
            if position in costs:
                continue
            left -= take(position)
            if left < 0:
                del costs[position]
                break
        dropped = len(members) - len(costs)
        room -= 2 + sum(around for around, _ in costs.values()) + (_LEAST if dropped else 0)
        share = max(_LEAST, _fair_share([size for _, size in costs.values()], room))
        kept = [(members[n][0], self.shrink(members[n][1], share)) for n in sorted(costs)]
        if dropped:
            gone = [n for n in range(len(members)) if n not in costs]
            values = [members[n][1] for n in gone]
            count = sum(value.items if type(value) is ItemsCut else 1 for value in values)
            kept.insert(gone[0], ("...", ItemsCut(count)))
        return kept

    def _cut(self, text: str, room: int) -> str:
        cut, ends = text, len(text) // 2
        while (size := self.size(cut, room)) > room and ends:
            ends = max(0, min(ends - 1, ends * (room - _LEAST) // size))  # Characters take 1 to 12 bytes.
            cut = f"{text[:ends]}[... {len(text) - 2 * ends} characters cut ...]{text[len(text) - ends :]}"
        return cut


def _least_size(value: Any, room: float) -> int:
    """A lower bound on the value's size. Counting stops once it is past `room`."""
    size, waiting = 0, [value]
    while waiting and size <= room:
        item = waiting.pop()
        if isinstance(item, str | list | dict):
            size += len(item)
            if not isinstance(item, str) and size <= room:
                waiting += item if isinstance(item, list) else [*item, *item.values()]
    return size


def _fair_share(sizes: list[int], room: int) -> int:
    """The largest cap under which `sizes` fit in `room`."""
    for count, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - count)):
            return share
        room -= size
    return max(sizes, default=0)
