"""Under `run`, tells a helper program, whose output its parent reads, from a process of the job."""

import os
import stat
from contextlib import suppress

from rankfilter.identity import programs
from rankfilter.identity.current import whoami
from rankfilter.process import family

# Where stdout and stderr lead in the nearest Python process above, or HELPER.
STREAMS = "RANKFILTER_STREAMS"
HELPER = "helper"

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_WRAPPERS = ("timeout", "time", "xargs")  # These stay between a shell and the program that they start.


def is_helper() -> bool:
    """Also tells later children. A launcher reads its workers' output too, but gives each a rank of its own."""
    above, me = os.environ.get(STREAMS), whoami()
    outputs = _outputs()
    if programs.is_multiprocessing_child():
        return above == HELPER
    moved = [output for output in outputs if above and f"{output.st_dev}:{output.st_ino}" not in above.split(",")]
    if me.rank is None:  # One that writes to a file may be a whole job, which a sweep has started.
        helper = any(not stat.S_ISREG(output.st_mode) for output in moved)
    else:
        helper = bool(moved) and family.is_child(me)
    helper = helper or _in_command_substitution()
    if helper:
        os.environ[STREAMS] = HELPER
    else:
        note_own_outputs()
    return helper


def note_own_outputs() -> None:
    os.environ[STREAMS] = ",".join(f"{output.st_dev}:{output.st_ino}" for output in _outputs())


def _outputs() -> list[os.stat_result]:
    outputs = []
    for fd in (1, 2):
        with suppress(OSError):
            outputs.append(os.fstat(fd))
    return outputs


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
    for fd in os.listdir(f"{process}/fd") if pipe.startswith("pipe:") else ():
        link = f"{process}/fd/{fd}"
        with suppress(OSError):  # The link's own mode says which end of the pipe it is.
            if os.readlink(link) == pipe and os.lstat(link).st_mode & stat.S_IRUSR:
                return True
    return False
