"""Sets up each Python process below the command of `rankfilter run`, from the variables that `run` has left."""

import json
import logging
import os
import sys
from typing import Any

from rankfilter.identity import programs
from rankfilter.process import lineage
from rankfilter.process.imports import after_import
from rankfilter.process.notices import warn
from rankfilter.signs import secrets
from rankfilter.startup import capture, set_up
from rankfilter.startup.configure import DEFAULT_FOLDER, FILE_NAME, configure, folder_from_environment, run_options
from rankfilter.startup.run import SETTINGS, SITE, last_words
from rankfilter.startup.run.helper_programs import STREAMS, is_helper
from rankfilter.write import destinations
from rankfilter.write.handlers.file_name import literal
from rankfilter.write.handlers.rank_file import RankFileHandler


def environment(**flags: object) -> dict[str, str]:
    """The variables that make every Python below a command call `boot`."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != SITE]
    path = os.pathsep.join([SITE, *others]) if any(others) else SITE
    return {"PYTHONPATH": path, SETTINGS: json.dumps({**flags, "cwd": os.getcwd()}), STREAMS: ""}


def boot() -> None:
    """Set this process up. Whatever goes wrong, the program starts."""
    if programs.is_ray_daemon():
        os.environ.pop(SETTINGS, None)  # Its children are daemons too.
    if SETTINGS not in os.environ or programs.is_own_or_internal():
        return
    try:
        settings = json.loads(os.environ[SETTINGS])
        secrets.add_patterns(run_options, secrets.parse_patterns(settings.get("mask")))
        run_options.patches.add("the patterns of `--mask`", lambda: secrets.remove_patterns(run_options))
        if programs.is_ray_worker():
            _tidy_for_ray()
        if is_helper():
            _file_only(settings)
        else:
            last_words.start(run_options.patches, settings.get("termination_log"), settings.get("fix_status"))
            _set_up(settings)
    except Exception as error:
        warn(f"cannot set logging up in process {os.getpid()}: {error}")


def _tidy_for_ray() -> None:
    os.environ[STREAMS] = ""  # Ray reads a worker's output, but that makes it no helper.
    # Where the node has no PYTHONPATH, ours ends with an empty entry, which puts the current folder on the path.
    if os.environ.get("PYTHONPATH", "").endswith(f"site{os.pathsep}") and os.getcwd() in sys.path:
        sys.path.remove(os.getcwd())


def _set_up(settings: dict[str, Any]) -> None:
    run_options.cwd, run_options.quiet_level = settings["cwd"], settings.get("quiet_level")
    run_options.format, run_options.is_booting = settings.get("format", "auto"), True
    run_options.file_options = settings.get("rotation", {}) | settings.get("limits", {})
    capture.prints_of_run, capture.is_under_stdio = settings["prints"], bool(settings.get("stdio"))
    try:
        configure(settings["config"], level=settings["level"])
    except ValueError as error:  # It was checked, but this may be another node or another Python.
        warn(f"{error}; using the default set-up")
        configure(level=settings["level"])
    finally:
        run_options.is_booting = False
    if settings.get("comms"):
        after_import(run_options.patches, "torch", lambda torch: _profile(settings["comms"]))
    if settings.get("stdio"):
        from rankfilter.startup.run.stdio import divert

        divert.start(run_options.patches)
    files = [handler._template for handler in destinations.rank_files() if isinstance(handler, RankFileHandler)]
    os.environ[SETTINGS] = json.dumps({**settings, "file": files[0] if files else None})


def _profile(stall_after: float) -> None:
    from rankfilter.comms import profile  # Only now: a process without torch shouldn't pay for it.

    run_options.patches.add("the profiler of `--comms`", profile(stall_after=stall_after).start().stop)


def _file_only(settings: dict[str, Any]) -> None:
    """Copy records to the rank's file, and change nothing that the process writes."""
    lineage.mark_as_child()
    folder = folder_from_environment() or DEFAULT_FOLDER
    name = settings.get("file") or os.path.join(literal(os.path.join(settings["cwd"], folder)), FILE_NAME)

    def build() -> list[Any]:
        logging.root.addHandler(file := RankFileHandler(name, stacks=False, **settings.get("rotation", {})))
        return [file]

    set_up.replace(build)
