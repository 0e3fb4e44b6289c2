"""No tqdm bars on quiet ranks. Their states are saved all the same."""

import sys
from typing import Any

from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.process.streams import is_standard_stream
from rankfilter.schema import STDERR_LOGGER, STDOUT_LOGGER
from rankfilter.startup.capture import prints
from rankfilter.startup.capture.audience import rank_filters
from rankfilter.startup.printed.sorter import Sorter
from rankfilter.write.filter.rank_filter import is_shown

_FILE_POSITION = 4  # Among tqdm's arguments.


def start(patches: Patches) -> None:
    after_import(patches, "tqdm.std", lambda std: patches.wrap(std.tqdm, "__init__", _make_bar))


class _Nowhere:
    def __init__(self, stream: Any) -> None:
        self.isatty = getattr(stream or sys.stderr, "isatty", lambda: False)  # Decides for a bar with disable=None.
        self.encoding = "utf-8"  # So that it draws as a shown rank's bar does.
        self._sorter = Sorter(STDOUT_LOGGER if stream is sys.stdout else STDERR_LOGGER, sees_each_write=True)

    def write(self, text: str) -> None:
        prints.save_unshown(self._sorter, text)

    def flush(self) -> None:
        pass


def _make_bar(init: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
    """It draws into nothing. A disabled bar doesn't count, so a loop on `bar.n` would differ between ranks."""
    positional = len(args) > _FILE_POSITION
    file = args[_FILE_POSITION] if positional else kwargs.get("file")
    if (file is None or is_standard_stream(file)) and not all(map(is_shown, rank_filters())):
        if positional:
            args = (*args[:_FILE_POSITION], _Nowhere(file), *args[_FILE_POSITION + 1 :])
        else:
            kwargs["file"] = _Nowhere(file)
    init(bar, *args, **kwargs)
