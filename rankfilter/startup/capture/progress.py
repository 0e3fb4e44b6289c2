"""No tqdm bars on quiet ranks."""

import sys
from typing import Any

from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.process.streams import is_standard_stream
from rankfilter.write import kinds, routing
from rankfilter.write.filter.rank_filter import RankFilter, is_shown

_FILE_POSITION = 4  # Among tqdm's arguments.


def start(patches: Patches) -> None:
    after_import(patches, "tqdm.std", lambda std: patches.wrap(std.tqdm, "__init__", _make_bar))


class _Nowhere:
    def __init__(self, stream: Any) -> None:
        self.isatty = getattr(stream or sys.stderr, "isatty", bool)  # Decides for a bar with disable=None.

    def write(self, text: str) -> None:
        pass

    def flush(self) -> None:
        pass


def _make_bar(init: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
    """It draws into nothing. A disabled bar doesn't count, so a loop on `bar.n` would differ between ranks."""
    positional = len(args) > _FILE_POSITION
    file = args[_FILE_POSITION] if positional else kwargs.get("file")
    if (file is None or is_standard_stream(file)) and is_quiet():
        if positional:
            args = (*args[:_FILE_POSITION], _Nowhere(file), *args[_FILE_POSITION + 1 :])
        else:
            kwargs["file"] = _Nowhere(file)
    init(bar, *args, **kwargs)


def is_quiet() -> bool:
    """Whether this process's console shows only its errors."""
    consoles = filter(kinds.is_console, routing.root_handlers())
    filters = [routing.governing_filter(), *(rule for handler in consoles for rule in handler.filters)]
    return any(isinstance(rule, RankFilter) and not is_shown(rule) for rule in filters)
