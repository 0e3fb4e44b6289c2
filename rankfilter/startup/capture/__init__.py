"""`capture`: brings in what bypasses the root logger. One module for each kind of thing."""

import logging
from typing import Any

from rankfilter.process.patches import Patches
from rankfilter.startup.capture import accelerate, loguru_bridge, progress
from rankfilter.startup.capture import exceptions as _exceptions
from rankfilter.startup.capture import prints as _prints
from rankfilter.startup.capture import warnings as _warnings
from rankfilter.write import destinations, hooks

SAVE = "save"
_DEFAULTS = dict.fromkeys(("libraries", "warnings", "exceptions", "progress_bars", "loguru"), True) | {"prints": SAVE}
_OTHER_CHOICES = {"loguru": "true, false or a loguru logger", "prints": "true or false, or 'save' for the default"}

_patches = Patches()
_standing: dict[str, Any] | None = None  # The switches from `capture` or `run`, for a config that names none.
prints_of_run: bool | None = None  # From `run --prints` or `--no-prints`, which beat the program.
is_under_stdio = False  # Then prints are at least saved.


def capture(
    *,
    libraries: bool = True,
    warnings: bool = True,
    exceptions: bool = True,
    progress_bars: bool = True,
    loguru: object = True,
    prints: bool | str = SAVE,
) -> None:
    """Put output that bypasses the root logger under its filter and format. Imports none of the libraries.

    Each call sets all six switches.

    :param libraries: named loggers' own console handlers write in the format of the root logger's console, and
        Accelerate's loggers leave it to the filter which ranks are shown.
    :param warnings: warnings become records of ``py.warnings``.
    :param exceptions: an uncaught exception becomes one CRITICAL record of ``py.exceptions``.
    :param progress_bars: tqdm draws nothing on quiet ranks.
    :param loguru: loguru's console output becomes records. Pass a private instance to have it join the global one.
    :param prints: with ``"save"``, what is printed is saved in the rank's file, and a quiet rank shows only its errors.
        With ``True``, the lines on stdout also become records of ``py.stdout``. ``False`` leaves prints alone.
    """
    switches = {
        "libraries": libraries,
        "warnings": warnings,
        "exceptions": exceptions,
        "progress_bars": progress_bars,
        "loguru": loguru,
        "prints": prints,
    }
    check_switches(**switches)
    apply(switches, outlasts_configure=True)


def check_switches(**switches: Any) -> None:
    """Raise ValueError unless each is a value that `capture` takes."""
    for name, value in switches.items():
        is_special = (name == "loguru" and loguru_bridge.is_logger(value)) or (name == "prints" and value == SAVE)
        if not (isinstance(value, bool) or is_special):
            choices = _OTHER_CHOICES.get(name, "true or false")
            raise ValueError(f"{name}: cannot read {value!r}; use {choices}")


def apply(switches: dict[str, Any] | None, *, outlasts_configure: bool) -> None:
    """Capture what the switches say, in place of what was captured."""
    global _standing
    _patches.undo()
    if outlasts_configure:
        _standing = switches
    elif switches is None:
        switches = _standing
    on: dict[str, Any] = dict.fromkeys(_DEFAULTS, False) if switches is None else _DEFAULTS | switches
    prints = on["prints"] if prints_of_run is None else prints_of_run
    if prints or is_under_stdio:
        _prints.start(_patches, as_records=prints is True)
    if switches is None and prints is not True:
        return
    if not destinations.governing_filter():
        logging.root.filters.insert(0, keeps_all := hooks.HookedFilter())
        _patches.add("a filter on the root logger", lambda: hooks.forget(id(keeps_all)))
        _patches.add("a filter on the root logger", lambda: logging.root.removeFilter(keeps_all))
    destinations.managed.is_capturing, destinations.managed.libraries = True, on["libraries"]
    _patches.add("the format of libraries' consoles", _stop_reformatting)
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


def _stop_reformatting() -> None:
    destinations.managed.is_capturing = destinations.managed.libraries = False


def undo() -> None:
    global is_under_stdio, prints_of_run
    is_under_stdio, prints_of_run = False, None
    apply(None, outlasts_configure=True)
    _exceptions.stop()
    loguru_bridge.private_loggers.clear()
