"""`dedup_key`: a digest of what a record says, and which occurrence of that it is in its process.

Where the occurrence can't be known, the key is made unique instead. An aggregator then shows a line more
than once, but never folds two lines that it should have kept.
"""

import functools
import itertools
from collections.abc import Iterator
from hashlib import blake2b

from rankfilter.process import lifetime
from rankfilter.write.stamps import Stamp, is_own

GENERATION = 10_000  # Texts. A text is still counted if it came up in this generation or the last.

_recent: dict[str, Iterator[int]] = {}
_older: dict[str, Iterator[int]] = {}
_has_forgotten = False
# A Bloom filter of every text so far, two bits each. It tells a new text from one that was forgotten.
_CELLS = (1 << 21) - 1
_seen = bytearray(_CELLS + 1)
_BIT_PAIRS = [1 << (n & 7) | 1 << (n >> 3) for n in range(64)]


def dedup_key(stamp: Stamp, logger: object, level: object, message: str, exception: object = None) -> str:
    """The record's key. It is worked out once, so every handler writes the same."""
    if "key" in stamp:
        return stamp["key"]
    # An exception's text may be long and seldom comes again, so it goes past the cache.
    hasher = _hasher(logger, level, None).copy() if exception is None else _hasher.__wrapped__(logger, level, exception)
    hasher.update(message.encode() if message.isascii() else message.encode("utf-8", "surrogatepass"))
    digest, origin = hasher.hexdigest(), stamp["origin"]
    # A child shares its rank with its parent and its siblings, who each count on their own.
    count = None if origin["child"] else occurrence(digest if is_own(origin) else origin["token"] + digest)
    if count == 1:  # Most records are the first of their kind, and formatting a number takes time.
        ending = "-1"
    elif count:
        ending = f"-{count}"
    else:  # Then the key is one that no other record anywhere has.
        ending = f"-{origin['token']}.{stamp['seq']}"
    key = stamp["key"] = digest + ending
    return key


@functools.lru_cache(maxsize=1024)
def _hasher(logger: object, level: object, exception: object) -> blake2b:
    return blake2b(ascii((logger, level, exception)).encode(), digest_size=8)


def occurrence(digest: str) -> int | None:
    """Which occurrence of `digest` this is; None if earlier ones may have been forgotten."""
    global _has_forgotten, _older, _recent
    number = hash(digest)
    if len(_recent) > GENERATION:
        _has_forgotten, _older, _recent = _has_forgotten or _older != {}, _recent, {}
    # `setdefault` and `next` are each one step, in which no thread or signal handler can cut in. That spares a lock.
    counter = _recent.get(digest) or _older.get(digest)
    if counter is None:
        cell = number & _CELLS
        before = _seen[cell]
        _seen[cell] = after = before | _BIT_PAIRS[number >> 58]
        if after == before and _has_forgotten:
            return None
        counter = itertools.count(1)
    return next(_recent.setdefault(digest, counter))


def _after_fork() -> None:
    """A forked rank counts from 1, as the others do. What the Bloom filter holds can only split keys."""
    global _has_forgotten, _older, _recent
    _has_forgotten, _older, _recent = False, {}, {}


lifetime.after_fork_in_child.append(_after_fork)
