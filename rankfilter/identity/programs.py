"""Knows some Python programs by their command line. A launcher has no rank, whatever variables it inherits."""

import os
import re
import sys

# Scripts and modules. Under srun, each of these inherits a task number, but only starts the ranks.
LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
    *("deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner"),
    *("horovodrun", "fabric", "paddle.distributed.launch"),
)


def _program() -> str:
    """The script's name, the module after -m, or the code after -c. One of Ray's own scripts keeps its folders."""
    arguments = iter(sys.orig_argv[1:])
    for argument in arguments:
        if not argument.startswith("-"):
            of_ray = re.search(r"(?<=/)ray/(?:_private|autoscaler|dashboard)/.*", argument)
            return of_ray[0] if of_ray else os.path.basename(argument).removesuffix(".exe")
        if argument in ("-X", "-W", "--check-hash-based-pycs"):
            next(arguments, None)
        elif (option := argument.lstrip("-bBdEiIOPqsSuvx"))[:1] in ("m", "c"):
            return option[1:] or next(arguments, "")
    return ""


_PROGRAM = _program()
_PID = os.getpid()


def is_launcher() -> bool:
    """Whether this process is a launcher, and not a worker that one has forked."""
    return _PROGRAM in LAUNCHERS and os.getpid() == _PID


def is_multiprocessing_child() -> bool:
    """Whether multiprocessing started this process anew, as a worker or as the server that forks them."""
    return "from multiprocessing." in _PROGRAM and ("spawn_main" in _PROGRAM or "forkserver import" in _PROGRAM)


def is_ray_worker() -> bool:
    return _PROGRAM == "ray/_private/workers/default_worker.py"


def is_ray_daemon() -> bool:
    """Whether this is one of the processes that keep a Ray cluster running. No worker descends from those."""
    return _PROGRAM.startswith(("ray/", "ray.util.client.server")) and "/workers/" not in _PROGRAM


def is_own_or_internal() -> bool:
    """Whether this is one of rankfilter's commands, or the housekeeping of multiprocessing or Ray."""
    is_rays = _PROGRAM in ("ray", "ray.scripts.scripts", "ray/_private/workers/setup_worker.py") or is_ray_daemon()
    return is_rays or _PROGRAM == "rankfilter" or _PROGRAM.startswith("from multiprocessing.resource_tracker")
