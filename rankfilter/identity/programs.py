"""Knows some Python programs by their command line. A launcher has no rank, whatever variables it inherits."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

# Scripts and modules. Under srun, each of these inherits a task number, but only starts the ranks.
LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
    *("deepspeed", "ds", "deepspeed.launcher.launch", "deepspeed.launcher.runner"),
    *("horovodrun", "fabric", "paddle.distributed.launch"),
    *("composer", "composer.cli.launcher", "colossalai"),
)
TORCHTUNE = ("tune", "torchtune._cli.tune")

_FLAGS = "bBdEiIOPqRsStuvx"  # Python's options that take no value. Another option may follow them, as in `-um`.


def _take_program(arguments: Iterator[str]) -> str:
    """The script's name, the module after -m, or the code after -c. One of Ray's own scripts keeps its folders."""
    for argument in arguments:
        if argument == "-" or not argument.startswith("-"):  # A lone dash is a script on stdin.
            of_ray = re.search(r"(?<=/)ray/(?:_private|autoscaler|dashboard)/.*", argument)
            return of_ray[0] if of_ray else os.path.basename(argument).removesuffix(".exe")
        option = argument.lstrip(f"-{_FLAGS}")
        if option in ("X", "W") or argument == "--check-hash-based-pycs":
            next(arguments, None)  # That is the option's value.
        elif option.startswith(("m", "c")):
            return option[1:] or next(arguments, "")
    return ""


def _launches(program: str, arguments: list[str]) -> bool:
    if program in TORCHTUNE:  # Unless an option stands before the recipe, it runs the recipe in its own process.
        return len(arguments) > 1 and arguments[0] == "run" and arguments[1].startswith("-")
    return program in LAUNCHERS


_arguments = iter(sys.orig_argv[1:])
_PROGRAM = _take_program(_arguments)
_OWN_ARGUMENTS = list(_arguments)
_LAUNCHES = _launches(_PROGRAM, _OWN_ARGUMENTS)
_PID = os.getpid()


def command_line() -> tuple[list[str], list[str]]:
    """Python's part, which ends with the script, the module or the code, and then the program's own arguments.

    A worker of multiprocessing has its parent's once it has read them. Until then it has none, as Ray's workers have.
    """
    if is_ray_worker() or (is_multiprocessing_child() and sys.argv[:1] in ([], ["-c"])):
        return [], []
    if is_multiprocessing_child():
        return [sys.executable, sys.argv[0]], sys.argv[1:]
    return sys.orig_argv[: len(sys.orig_argv) - len(_OWN_ARGUMENTS)], _OWN_ARGUMENTS


def is_launcher() -> bool:
    """Whether this process is a launcher, and not a worker that one has forked."""
    return _LAUNCHES and os.getpid() == _PID


def is_multiprocessing_child() -> bool:
    """Whether multiprocessing started this process anew, as a worker or as the server that forks them."""
    return "from multiprocessing." in _PROGRAM and ("spawn_main" in _PROGRAM or "forkserver import" in _PROGRAM)


def multiprocessing_parent() -> Any:
    """The parent's process object, if multiprocessing has started this process in any way. Otherwise None."""
    process = sys.modules.get("multiprocessing.process")
    return process.parent_process() if process else None


def is_ray_worker() -> bool:
    return _PROGRAM == "ray/_private/workers/default_worker.py"


def is_ray_daemon() -> bool:
    """Whether this is one of the processes that keep a Ray cluster running. No worker descends from those."""
    return _PROGRAM.startswith(("ray/", "ray.util.client.server")) and "/workers/" not in _PROGRAM


def is_own_or_internal() -> bool:
    """Whether this is one of rankfilter's commands, or the housekeeping of multiprocessing or Ray."""
    is_rays = _PROGRAM in ("ray", "ray.scripts.scripts", "ray/_private/workers/setup_worker.py") or is_ray_daemon()
    return is_rays or _PROGRAM == "rankfilter" or _PROGRAM.startswith("from multiprocessing.resource_tracker")
