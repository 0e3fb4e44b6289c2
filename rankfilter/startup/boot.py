"""What `rankfilter run` does in each Python process below its command, and how it tells them to."""

import json
import logging
import os
from contextlib import suppress
from typing import Any

from rankfilter.identity import family, programs
from rankfilter.identity.current import whoami
from rankfilter.startup.capture import prints
from rankfilter.startup.configure import DEFAULT_FOLDER, FILE_NAME, set_up
from rankfilter.write import held
from rankfilter.write.file_name import literal
from rankfilter.write.hooks import RootFilter
from rankfilter.write.rank_file import RankFileHandler
from rankfilter.write.sink import warn

SETTINGS = "RANKFILTER_RUN"  # JSON: `config`, `level`, `prints`, and the `cwd` of `run`.
STREAMS = "RANKFILTER_STREAMS"  # Where stdout and stderr lead in the nearest process above that was set up.
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


def environment(config: str | None, level: str | None, prints: bool) -> dict[str, str]:
    """The variables that make every Python below a command call `boot`."""
    site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != site]
    settings = {
        "config": config and os.path.abspath(config),
        "level": level,
        "prints": prints,
        "cwd": os.getcwd(),
    }
    path = os.pathsep.join([site, *(others if any(others) else ())])
    return {"PYTHONPATH": path, SETTINGS: json.dumps(settings), STREAMS: ""}


def boot() -> None:
    """Set this process up. Whatever goes wrong, the program starts."""
    if SETTINGS not in os.environ or programs.is_own_or_internal():
        return
    try:
        settings = json.loads(os.environ[SETTINGS])
        if _is_helper():
            _file_only(settings)
        else:
            _set_up(settings)
    except Exception as error:
        warn(f"cannot set logging up in process {os.getpid()}: {error}")


def _set_up(settings: dict[str, Any]) -> None:
    options = {"level": settings["level"], "run_from": settings["cwd"]}
    try:
        set_up(settings["config"], **options)
    except ValueError as error:  # It was checked, but this may be another node or another Python.
        warn(f"{error}; using the default set-up")
        set_up(None, **options)
    if settings["prints"]:
        prints.switch(True)
    os.environ[STREAMS] = _streams()


def _file_only(settings: dict[str, Any]) -> None:
    """Copy records to the rank's file, and change nothing that the process writes."""
    family.mark_as_child()
    folder = os.environ.get("RANKFILTER_LOG_DIR", "").strip() or DEFAULT_FOLDER
    file = RankFileHandler(os.path.join(literal(os.path.join(settings["cwd"], folder)), FILE_NAME))
    logging.root.addFilter(passes_all := RootFilter())
    held.hold(passes_all, [file])


def _is_helper() -> bool:
    """Whether the process that started this one reads its output. A launcher that starts ranks doesn't count."""
    if programs.is_multiprocessing_child():
        return False
    me = whoami()
    if (above := os.environ.get(STREAMS)) and (me.rank is None or family.is_child(me)) and above != _streams():
        return True
    with suppress(OSError):  # `$(python ...)` in a script. Linux only.
        parent, output = f"/proc/{os.getppid()}", os.readlink("/proc/self/fd/1")
        if output.startswith("pipe:") and os.readlink(f"{parent}/fd/1") != output:
            is_shell = os.path.basename(os.readlink(f"{parent}/exe")) in _SHELLS
            return is_shell and any(_reads(parent, fd, output) for fd in os.listdir(f"{parent}/fd"))
    return False


def _reads(process: str, fd: str, pipe: str) -> bool:
    link = f"{process}/fd/{fd}"
    with suppress(OSError):  # The link's own mode says which end of the pipe it is.
        return os.readlink(link) == pipe and bool(os.lstat(link).st_mode & 0o400)
    return False


def _streams() -> str:
    places = []
    for fd in (1, 2):
        with suppress(OSError):
            status = os.fstat(fd)
            places.append(f"{status.st_dev}:{status.st_ino}")
    return ",".join(places)
