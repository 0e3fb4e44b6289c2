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

from rankfilter.identity.ranks import parse_ranks
from rankfilter.startup.configure import FORMATS, checked_config
from rankfilter.startup.run import boot
from rankfilter.write.filter.rule import parse_level, parse_quiet_level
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
    parser.add_argument("--prints", action="store_true", help="turn printed lines into records too")
    parser.add_argument(
        "--stdio",
        action="store_true",
        help="keep all that a rank writes to stdout and stderr, from C++ too, in its file",
    )
    parser.add_argument("--comms", action="store_true", help="time every collective, for `rankfilter comms`")
    parser.add_argument(
        "--stall-after",
        metavar="S",
        type=float,
        help="log an error if a collective hasn't finished after this many seconds (default: 300)",
    )
    parser.add_argument("command", metavar="-- CMD...", nargs=argparse.REMAINDER, help="the command to run")


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("no command; put it after --, as in `rankfilter run -- python train.py`")
    for flag in ("config", "log_dir", "level", "quiet_level", "ranks", "role"):
        if (value := getattr(args, flag)) is not None and not value.strip():
            raise ValueError(f"--{flag.replace('_', '-')}: it is empty; is a shell variable not set?")
    if args.stall_after is not None and not (args.comms and args.stall_after > 0):
        raise ValueError(f"--stall-after: it needs --comms and a number of seconds above 0, got {args.stall_after}")
    rotation = {} if args.max_bytes is None else {"max_bytes": parse_size("--max-bytes", args.max_bytes)}
    if args.backup_count is not None:
        if not rotation or args.backup_count < 0:
            raise ValueError(f"--backup-count: it needs --max-bytes and a number from 0 up, got {args.backup_count}")
        rotation["backup_count"] = args.backup_count
    if args.stdio and sys.platform != "linux":
        raise ValueError("--stdio: it works on Linux only")
    if args.level:
        parse_level("--level", args.level)
    if args.quiet_level:
        parse_quiet_level("--quiet-level", args.quiet_level)
    if args.config and args.format != "auto":
        raise ValueError("--format: it is for the default console only; name a formatter in the config instead")
    if ranks := args.ranks or os.environ.get("RANKFILTER_RANKS", "").strip():
        parse_ranks(ranks, "--ranks" if args.ranks else "RANKFILTER_RANKS")
    # Absolute, since the processes below may start in other folders.
    folder = args.log_dir or os.environ.get("RANKFILTER_LOG_DIR", "").strip()
    folder = folder and os.path.abspath(os.path.expanduser(folder))
    if folder and os.path.exists(folder) and not os.path.isdir(folder):
        raise ValueError(f"--log-dir: {folder} is not a folder")
    given = {"RANKFILTER_RANKS": ranks, "RANKFILTER_ROLE": args.role, "RANKFILTER_LOG_DIR": folder}
    os.environ.update({name: value for name, value in given.items() if value})
    if args.config:
        checked_config(args.config)
    flags = {name: getattr(args, name) for name in ("level", "format", "quiet_level", "prints", "stdio")}
    flags["rotation"] = rotation
    stall_after = (args.stall_after or 300) if args.comms else None
    os.environ.update(boot.environment(config=args.config and os.path.abspath(args.config), comms=stall_after, **flags))
    try:
        return _become(command)
    except OSError as error:
        print(f"rankfilter run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell has it.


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
