"""Reads small files that may be missing, such as those of /proc, /sys and .git."""

import os
from contextlib import suppress


def text_in(path: str, limit: int = 4096) -> str:
    """The first `limit` bytes without the white space around them, or nothing. A named pipe is not waited for."""
    no_wait = getattr(os, "O_NONBLOCK", 0)
    with suppress(OSError, ValueError), open(path, "rb", opener=lambda name, how: os.open(name, how | no_wait)) as file:
        return os.fsdecode(file.read(limit) or b"").strip()
    return ""
