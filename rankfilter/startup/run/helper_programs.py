"""Under `run`, tells a helper program, whose output its parent reads, from a process of the job."""

import os
import stat
from contextlib import suppress

from rankfilter.identity import programs
from rankfilter.identity.current import whoami
from rankfilter.process import lineage, marks

# Where stdout and stderr lead in the nearest Python process above, or HELPER.
STREAMS = "RANKFILTER_STREAMS"
HELPER = "helper"

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_WRAPPERS = ("timeout", "time", "xargs")  # These stay between a shell and the program that they start.


def is_helper() -> bool:
    """Also tells later children. A launcher reads its workers' output too, but gives each a rank of its own."""
    above, me = os.environ.get(STREAMS), whoami()
    if programs.is_multiprocessing_child():
        return above == HELPER
    moved = [fd for fd, name in _outputs().items() if name not in above.split(",")] if above else []
    if me.rank is None:  # One that writes to a file may be a whole job, which a sweep has started.
        helper = any(not stat.S_ISREG(os.fstat(fd).st_mode) for fd in moved)
    else:
        helper = bool(moved) and lineage.is_child(me)
    helper = helper or _in_command_substitution()
    if helper:
        os.environ[STREAMS] = HELPER
    elif programs.is_launcher():  # Accelerate reads the stderr of a single process, which has no rank.
        os.environ[STREAMS] = ""
    else:
        note_own_outputs()
    return helper


def note_own_outputs() -> None:
    os.environ[STREAMS] = ",".join(_outputs().values())


def _outputs() -> dict[int, str]:
    """Where stdout and stderr lead, unless they are closed."""
    return {fd: name for fd in (1, 2) if (name := marks.name_of(fd))}


def _in_command_substitution() -> bool:
    """Whether a shell above reads this process's output, as for `$(python ... | tr a b)`. Needs Linux's /proc."""
    child, parent = "/proc/self", f"/proc/{os.getppid()}"
    with suppress(OSError):
        while (program := os.path.basename(os.readlink(f"{parent}/exe"))) in (*_SHELLS, *_WRAPPERS):
            if program in _SHELLS and _reads(parent, os.readlink(f"{child}/fd/1")):
                return True
            with open(f"{parent}/stat") as file:
                child, parent = parent, f"/proc/{file.read().rpartition(')')[2].split()[1]}"
    return False


def _reads(process: str, pipe: str) -> bool:
    if not pipe.startswith("pipe:"):
        return False
    for fd in os.listdir(f"{process}/fd"):
        link = f"{process}/fd/{fd}"
        with suppress(OSError):  # The link's own mode says which end of the pipe it is.
            if os.readlink(link) == pipe and os.lstat(link).st_mode & stat.S_IRUSR:
                return True
    return False
