"""What `rankfilter run` does in each Python process below its command, and how it tells them to."""

import json
import logging
import os
import sys
from typing import Any

from rankfilter.identity import programs
from rankfilter.process import family
from rankfilter.process.imports import after_import
from rankfilter.process.notices import warn
from rankfilter.process.patches import Patches
from rankfilter.startup import capture, ray, set_up
from rankfilter.startup.configure import DEFAULT_FOLDER, FILE_NAME, configure, run_options
from rankfilter.startup.run.helper_programs import STREAMS, is_helper
from rankfilter.write import routing
from rankfilter.write.handlers.file_name import literal
from rankfilter.write.handlers.rank_file import RankFileHandler

SETTINGS = ray.RUN_SETTINGS


def environment(**flags: object) -> dict[str, str]:
    """The variables that make every Python below a command call `boot`."""
    site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != site]
    path = os.pathsep.join([site, *(others if any(others) else ())])
    return {"PYTHONPATH": path, SETTINGS: json.dumps({**flags, "cwd": os.getcwd()}), STREAMS: ""}


def boot() -> None:
    """Set this process up. Whatever goes wrong, the program starts."""
    if programs.is_ray_daemon():
        os.environ.pop(SETTINGS, None)  # Its children are daemons too.
    if SETTINGS not in os.environ or programs.is_own_or_internal():
        return
    try:
        settings = json.loads(os.environ[SETTINGS])
        if programs.is_ray_worker():
            _tidy_for_ray()
        if is_helper():
            _file_only(settings)
        else:
            _set_up(settings)
    except Exception as error:
        warn(f"cannot set logging up in process {os.getpid()}: {error}")


def _tidy_for_ray() -> None:
    """A worker's output is Ray's to read, and makes it no helper. And an empty entry in PYTHONPATH may be ours."""
    os.environ[STREAMS] = ""
    if os.environ.get("PYTHONPATH", "").endswith(f"site{os.pathsep}") and os.getcwd() in sys.path:
        sys.path.remove(os.getcwd())


def _set_up(settings: dict[str, Any]) -> None:
    run_options.cwd, run_options.quiet_level = settings["cwd"], settings.get("quiet_level")
    run_options.format, run_options.is_booting = settings.get("format", "auto"), True
    run_options.rotation, capture.always_prints = settings.get("rotation", {}), settings["prints"]
    try:
        configure(settings["config"], level=settings["level"])
    except ValueError as error:  # It was checked, but this may be another node or another Python.
        warn(f"{error}; using the default set-up")
        configure(level=settings["level"])
    finally:
        run_options.is_booting = False
    if settings.get("comms"):
        after_import(Patches(), "torch", lambda torch: _profile(settings["comms"]))
    if settings.get("stdio"):
        from rankfilter.startup.run.stdio import divert

        divert.start(run_options.patches)
    files = [handler._template for handler in routing.root_handlers() if isinstance(handler, RankFileHandler)]
    os.environ[SETTINGS] = json.dumps({**settings, "file": files[0] if files else None})


def _profile(stall_after: float) -> None:
    from rankfilter.comms import profile  # Only now: a process without torch shouldn't pay for it.

    profile(stall_after=stall_after).start()


def _file_only(settings: dict[str, Any]) -> None:
    """Copy records to the rank's file, and change nothing that the process writes."""
    family.mark_as_child()
    folder = os.environ.get("RANKFILTER_LOG_DIR", "").strip() or DEFAULT_FOLDER
    name = settings.get("file") or os.path.join(literal(os.path.join(settings["cwd"], folder)), FILE_NAME)

    def build() -> list[Any]:
        logging.root.addHandler(file := RankFileHandler(name, stacks=False, **settings.get("rotation", {})))
        return [file]

    set_up.replace(build, under_run=True)
