"""Run a command with logging set up in every Python process under it.

examples:
  rankfilter run --format text -- torchrun --nproc-per-node 8 train.py
  srun rankfilter run --log-dir /scratch/logs -- python train.py
"""

import argparse
import errno
import os
import shutil
import signal
import subprocess
import sys
from typing import Any

from rankfilter.cli import signs, termination_log
from rankfilter.identity import launch, owner
from rankfilter.identity.ranks import parse_ranks
from rankfilter.schema import DEFAULT_STALL_AFTER, DUMP_PREFIX, DUMP_VARIABLES
from rankfilter.signs.secrets import parse_patterns
from rankfilter.startup.configure import DEFAULT_FOLDER, FORMATS, checked_config, folder_from_environment
from rankfilter.startup.run import boot
from rankfilter.write.filter.rule import parse_level, parse_quiet_level
from rankfilter.write.handlers.rank_file import parse_seconds
from rankfilter.write.handlers.rotation import parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="F", help="a YAML or JSON config in place of the default set-up")
    parser.add_argument("--log-dir", metavar="D", help="the folder of the per-rank files (default: logs)")
    parser.add_argument("--level", metavar="L", help="the root logger's level (default: INFO)")
    parser.add_argument("--ranks", metavar="R", help="the shown ranks: 0, 0-3,8, last, all or none (default: 0)")
    parser.add_argument("--role", metavar="R", help="the role of the processes under the command")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default="auto",
        help="of the console; the files are always JSON (default: auto, text on a terminal and JSON elsewhere)",
    )
    parser.add_argument("--quiet-level", metavar="L", help="the lowest level shown from other ranks (default: ERROR)")
    parser.add_argument("--max-bytes", metavar="N", help="begin a new rank file at this size, such as 500M")
    parser.add_argument("--backup-count", metavar="N", type=int, help="keep only N rotated files (default: all)")
    parser.add_argument(
        "--mask", metavar="RE", action="append", help="scrub what this regular expression matches; it may be repeated"
    )
    parser.add_argument(
        "--prints",
        action=argparse.BooleanOptionalAction,
        help="turn printed lines into records on the console too, or leave them wholly alone (default: they are saved, "
        "and other ranks show only their errors)",
    )
    parser.add_argument("--stdio", action="store_true", help="also save what C++ code and subprocesses write")
    parser.add_argument("--comms", action="store_true", help="time every collective, for `rankfilter comms`")
    parser.add_argument(
        "--stall-after",
        metavar="S",
        type=float,
        help=f"a rank says where it is after this many seconds without progress (default: {DEFAULT_STALL_AFTER})",
    )
    parser.add_argument(
        "--abort-after", metavar="S", type=float, help="end a rank after this many seconds without progress"
    )
    parser.add_argument(
        "--termination-log",
        metavar="PATH",
        help=f"after a failure, write the answer here too (default: {termination_log.DEFAULT}, if that exists)",
    )
    parser.add_argument(
        "--fix-status", metavar="N", type=int, help="exit with N if a culprit is here, and a retry would not help"
    )
    parser.add_argument("command", metavar="-- CMD...", nargs=argparse.REMAINDER, help="the command to run")


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("no command; put it after --, as in `rankfilter run -- python train.py`")
    _refuse_empty_values(args)
    limits, rotation = _limits_of(args), _rotation_of(args)
    _check_the_other_flags(args)
    ranks, folder = _ranks_of(args), _folder_of(args)
    if signs_path := args.signs or os.environ.get(signs.VARIABLE, "").strip():
        signs.use(signs_path)
        os.environ[signs.VARIABLE] = os.path.abspath(os.path.expanduser(signs_path))
    given = {"RANKFILTER_RANKS": ranks, "RANKFILTER_ROLE": args.role, "RANKFILTER_LOG_DIR": folder}
    os.environ.update({name: value for name, value in given.items() if value})
    os.environ[launch.STARTED_BY] = f"{owner.host_name()}-{os.getpid()}"
    config = checked_config(args.config)[1] if args.config else {}
    folder = os.path.abspath(folder or _folder_in(config))
    if not any(name in os.environ for name in DUMP_VARIABLES):
        os.environ[DUMP_VARIABLES[0]] = os.path.join(folder, DUMP_PREFIX)
    os.environ.update(
        boot.environment(
            config=os.path.abspath(args.config) if args.config else None,
            comms=(args.stall_after or DEFAULT_STALL_AFTER) if args.comms else None,
            level=args.level,
            format=args.format,
            quiet_level=args.quiet_level,
            prints=args.prints,
            stdio=args.stdio,
            mask=args.mask,
            rotation=rotation,
            limits=limits,
            termination_log=termination_log.checked(args.termination_log, folder),
            fix_status=args.fix_status,
        )
    )
    try:
        return _become(command)
    except OSError as error:
        print(f"rankfilter run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell has it.


def _refuse_empty_values(args: argparse.Namespace) -> None:
    for flag in ("config", "log_dir", "level", "quiet_level", "ranks", "role", "termination_log"):
        if (value := getattr(args, flag)) is not None and not value.strip():
            raise ValueError(f"--{flag.replace('_', '-')}: it is empty; is a shell variable not set?")


def _limits_of(args: argparse.Namespace) -> dict[str, Any]:
    limits = {}
    if args.stall_after is not None:
        limits["stall_after"] = parse_seconds("--stall-after", args.stall_after)
    if args.abort_after is not None:
        limits["abort_after"] = parse_seconds("--abort-after", args.abort_after)
    return limits


def _rotation_of(args: argparse.Namespace) -> dict[str, Any]:
    rotation = {} if args.max_bytes is None else {"max_bytes": parse_size("--max-bytes", args.max_bytes)}
    if args.backup_count is not None:
        if not rotation or args.backup_count < 0:
            raise ValueError(f"--backup-count: it needs --max-bytes and a number from 0 up, got {args.backup_count}")
        rotation["backup_count"] = args.backup_count
    return rotation


def _check_the_other_flags(args: argparse.Namespace) -> None:
    if args.stdio and sys.platform != "linux":
        raise ValueError("--stdio: it works on Linux only")
    if args.stdio and args.prints is False:
        raise ValueError("--no-prints: it leaves prints alone, but --stdio saves them; use one of the two")
    if args.fix_status is not None and not 1 <= args.fix_status <= 255:
        raise ValueError(f"--fix-status: expected an exit status from 1 to 255, got {args.fix_status}")
    parse_patterns(args.mask, "--mask")
    if args.level:
        parse_level("--level", args.level)
    if args.quiet_level:
        parse_quiet_level("--quiet-level", args.quiet_level)
    if args.config and args.format != "auto":
        raise ValueError("--format: it is for the default console only; name a formatter in the config instead")


def _ranks_of(args: argparse.Namespace) -> str:
    """The shown ranks, as the flag or the variable names them. Empty if neither does."""
    ranks: str = args.ranks or os.environ.get("RANKFILTER_RANKS", "").strip()
    if ranks:
        parse_ranks(ranks, "--ranks" if args.ranks else "RANKFILTER_RANKS")
    return ranks


def _folder_of(args: argparse.Namespace) -> str:
    """The flag's or the variable's log folder, or empty. It is absolute, since a process below may start elsewhere."""
    folder: str = args.log_dir or folder_from_environment()
    if not folder:
        return ""
    folder = os.path.abspath(os.path.expanduser(folder))
    if os.path.exists(folder) and not os.path.isdir(folder):
        option = "--log-dir" if args.log_dir else "RANKFILTER_LOG_DIR"
        raise ValueError(f"{option}: {folder} is not a folder")
    return folder


def _folder_in(config: dict[str, Any]) -> str:
    """That of the config's rank files, up to the first placeholder."""
    names = [str(entry.get("filename")) for entry in config.get("handlers", {}).values()]
    name = next((name for name in names if "{" in name), os.path.join(DEFAULT_FOLDER, ""))
    return os.path.expanduser(os.path.dirname(name.partition("{")[0]))


def _become(command: list[str]) -> int:
    """Replace this process, so that signals, the exit status, stdin and the terminal are the command's own."""
    if os.name != "posix":
        return subprocess.call(command)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        os.execv("/bin/sh", ["sh", shutil.which(command[0]) or command[0], *command[1:]])  # A script without `#!`.
