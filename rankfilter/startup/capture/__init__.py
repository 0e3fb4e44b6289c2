"""`capture`: brings in what bypasses the root logger. One module for each kind of thing."""

import logging
from typing import Any

from rankfilter.process.patches import Patches
from rankfilter.startup.capture import accelerate, loguru_bridge, progress
from rankfilter.startup.capture import exceptions as _exceptions
from rankfilter.startup.capture import prints as _prints
from rankfilter.startup.capture import warnings as _warnings
from rankfilter.write import hooks, routing

_DEFAULTS = dict.fromkeys(("libraries", "warnings", "exceptions", "progress_bars", "loguru"), True) | {"prints": False}

_patches = Patches()
_standing: dict[str, Any] | None = None  # The switches from `capture` or `run`, for a config that names none.
always_prints = False  # Set by `run --prints`, which beats the program.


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

    :param libraries: named loggers' own console handlers write in the format of the root logger's console, and
        Accelerate's loggers leave it to the filter which ranks are shown.
    :param warnings: warnings become records of ``py.warnings``.
    :param exceptions: an uncaught exception becomes one CRITICAL record of ``py.exceptions``.
    :param progress_bars: tqdm draws nothing on quiet ranks.
    :param loguru: loguru's console output becomes records. Pass a private instance to have it join the global one.
    :param prints: lines written to ``sys.stdout`` become INFO records of ``py.stdout``.
    """
    switches = dict(zip(_DEFAULTS, (libraries, warnings, exceptions, progress_bars, loguru, prints), strict=True))
    check_switches(**switches)
    apply(switches, outlasts_configure=True)


def check_switches(**switches: Any) -> None:
    """Raise ValueError unless each is a value that `capture` takes."""
    for name, value in switches.items():
        if not isinstance(value, bool) and not (name == "loguru" and loguru_bridge.is_logger(value)):
            choices = "true, false or a loguru logger" if name == "loguru" else "true or false"
            raise ValueError(f"{name}: cannot read {value!r}; use {choices}")


def apply(switches: dict[str, Any] | None, outlasts_configure: bool) -> None:
    """Capture what the switches say, in place of what was captured."""
    global _standing
    _patches.undo()
    _standing = switches if outlasts_configure else _standing
    switches = _standing if switches is None else switches
    if switches is None and not always_prints:
        return
    on = dict.fromkeys(_DEFAULTS, False) if switches is None else _DEFAULTS | switches
    if not routing.governing_filter():
        logging.root.filters.insert(0, keeps_all := hooks.HookedFilter())
        _patches.add("a filter on the root logger", lambda: hooks.forget(id(keeps_all)))
        _patches.add("a filter on the root logger", lambda: logging.root.removeFilter(keeps_all))
    routing.lend_our_format(True, on["libraries"])
    _patches.add("the format of libraries' consoles", lambda: routing.lend_our_format(False, False))
    if on["libraries"]:
        accelerate.start(_patches)
    if on["warnings"]:
        _warnings.start(_patches)
    if on["exceptions"]:
        _exceptions.start(_patches)
    if on["progress_bars"]:
        progress.start(_patches)
    if on["loguru"]:
        loguru_bridge.start(_patches, on["loguru"])
    if on["prints"] or always_prints:
        _prints.start(_patches)


def undo() -> None:
    global always_prints
    always_prints = False
    apply(None, outlasts_configure=True)
    _exceptions.stop()
    loguru_bridge.private_loggers.clear()
