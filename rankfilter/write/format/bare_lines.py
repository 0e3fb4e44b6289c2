"""The lines of records that have only a message, as the default JsonFormatter writes them, in a fifth of its time."""

import logging
from json.encoder import encode_basestring_ascii

from rankfilter.signs.secrets import scrub
from rankfilter.write.format.dedup import dedup_key
from rankfilter.write.format.encode import encode
from rankfilter.write.stamps import Origin, next_seq

LONGEST = 10_000  # Characters. A longer message may need the formatter's `max_line_bytes`.

_LEVEL_NAMES = [logging.getLevelName(level) for level in range(logging.CRITICAL + 1)]


class BareLines:
    """For one process. A logger's name must need no escapes."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._stamps = origin, encode(origin["stamps"], ensure_ascii=True)[1:-1]

    def line(self, timestamp: str, logger: str, level: int, message: str) -> str:
        seq, name, text = next_seq(), _LEVEL_NAMES[level], scrub(message)
        key = dedup_key({"origin": self._origin, "seq": seq}, logger, name, message)
        text = encode_basestring_ascii(text) if text.isascii() else encode(text, ensure_ascii=True)
        return (
            f'{{"timestamp":"{timestamp}","level":"{name}","logger":"{logger}","message":{text},'
            f'{self._stamps},"seq":{seq},"dedup_key":"{key}"}}\n'
        )
