"""`capture`: brings in what bypasses the root logger. One module for each kind of thing."""

import logging
from typing import Any

from rankfilter.startup.capture import exceptions as _exceptions
from rankfilter.startup.capture import loguru_bridge, progress
from rankfilter.startup.capture import prints as _prints
from rankfilter.startup.capture import warnings as _warnings
from rankfilter.write import one_console
from rankfilter.write.hooks import RootFilter, governing_filter


def capture(
    *,
    libraries: bool = True,
    warnings: bool = True,
    exceptions: bool = True,
    progress_bars: bool = True,
    loguru: object = True,
    prints: bool = False,
) -> None:
    """Put output that bypasses the root logger under its filter and format. Imports none of the libraries.

    Each call sets all six switches.

    :param libraries: the root logger's console speaks in place of named loggers' own console handlers.
    :param warnings: warnings become records of ``py.warnings``.
    :param exceptions: an uncaught exception becomes one CRITICAL record of ``py.exceptions``.
    :param progress_bars: tqdm draws nothing on quiet ranks.
    :param loguru: loguru's console output becomes records. Pass a private instance to have it join the global one.
    :param prints: lines written to ``sys.stdout`` become INFO records of ``py.stdout``.
    """
    check_switches(libraries=libraries, warnings=warnings, exceptions=exceptions)
    check_switches(progress_bars=progress_bars, loguru=loguru, prints=prints)
    if libraries and not governing_filter():
        logging.root.filters.insert(0, RootFilter())  # Passes everything, but puts the hooks to work.
    one_console.for_libraries = libraries
    _warnings.switch(warnings)
    _exceptions.switch(exceptions)
    progress.switch(progress_bars)
    loguru_bridge.switch(loguru)
    _prints.switch(prints)


def check_switches(**switches: Any) -> None:
    """Raise ValueError unless each is a value that `capture` takes."""
    for name, value in switches.items():
        if not isinstance(value, bool) and not (name == "loguru" and loguru_bridge.is_logger(value)):
            choices = "true, false or a loguru logger" if name == "loguru" else "true or false"
            raise ValueError(f"{name}: cannot read {value!r}; use {choices}")
