"""The console's handler."""

import logging
import math
import sys
from typing import Any, TextIO

from rankfilter.identity import programs
from rankfilter.process import pipe
from rankfilter.process.streams import is_standard_stream, write_line
from rankfilter.schema import OWN_LOGGER
from rankfilter.write.format.ray_tag import tagged
from rankfilter.write.format.text_formatter import TextFormatter
from rankfilter.write.handlers.base import OwnHandler, open_files
from rankfilter.write.own_code import OWN_CLASSES
from rankfilter.write.stamps import stamp_of


class ConsoleHandler(OwnHandler, logging.StreamHandler):  # type: ignore[type-arg]
    """Writes whole lines, however many ranks share the pipe.

    :param stream: where to; by default whatever ``sys.stderr`` is when a record comes.
    """

    _safe_formatter = TextFormatter

    def __init__(self, stream: TextIO | None = None) -> None:
        if stream is not None and not hasattr(stream, "write"):
            raise ValueError(
                f"stream: {stream!r} is not a stream; in a config, use ext://sys.stdout or ext://sys.stderr"
            )
        super().__init__()
        self._stream = stream
        self._stalled: Any = None  # The stream on which lines were last dropped, and where they are counted.

    @property
    def stream(self) -> Any:
        return sys.stderr if self._stream is None else self._stream

    @stream.setter
    def stream(self, stream: Any) -> None:
        self._stream = stream

    def flush(self) -> None:
        """Does nothing: every line is out when `emit` returns."""

    def _write(self, record: logging.LogRecord, line: str, stream: Any = None) -> None:
        patience = None
        if record.name == OWN_LOGGER and hasattr(record, "lost"):
            stream = self._stalled  # The count of lost lines goes where they are missing.
            patience = pipe.READER_PATIENCE if open_files else math.inf
        elif record.levelno >= logging.ERROR and "file" not in stamp_of(record):
            patience = math.inf  # It would be lost, so it waits as it does in plain logging.
        try:
            if (target := stream or self.stream) is not None:  # pythonw has no stderr.
                write_line(target, tagged(line) if _is_read_by_ray(target) else line, patience)
        except TimeoutError:
            self._stalled = stream
            raise

    def _destination(self) -> str:
        stream = self._stalled or self.stream
        return f"the console ({getattr(stream, 'name', type(stream).__name__)})"


def _is_read_by_ray(stream: Any) -> bool:
    return programs.is_ray_worker() and is_standard_stream(stream)


OWN_CLASSES.add(ConsoleHandler)
