"""Parses the command line, and turns bad input into one line and exit status 2."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from rankfilter.cli import signs

COMMANDS = (
    "run",
    "doctor",
    "merge",
    "why",
    "launches",
    "diff",
    "status",
    "stacks",
    "ship",
    "comms",
    "check",
    "report",
    "skill",
)
_TAKING_SIGNS = ("run", "why", "launches", "status", "report")  # The commands that have --signs.


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        from importlib.metadata import version  # It takes longer than all the rest of a start.

        print(f"rankfilter {version('rankfilter')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 for a failure or a finding, and 2 for bad usage or unreadable input."""
    if arguments is None:
        arguments = sys.argv[1:]
    # Only the command in hand is imported, since `run` stands before every rank's start.
    names = arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS
    modules = {name: import_module(f"rankfilter.cli.{name}") for name in names}
    args = _parser_for(modules).parse_args(arguments)
    if args.name != "run" and isinstance(sys.stdout, io.TextIOWrapper):  # `run` leaves the output to its command.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 0
    try:
        if args.name != "run":  # That reads signs only if there are any, to start sooner.
            signs.use(getattr(args, "signs", None))
        status = int(modules[args.name].main(args))
        sys.stdout.flush()
    except ValueError as error:
        print(f"rankfilter {args.name}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As under `| head`.
        _discard_stdout()
    except OSError as error:  # Most often a full disk, under the output or under the temporary folder.
        _discard_stdout()
        place = f"{error.filename}: " if error.filename else "cannot write the output: "
        print(f"rankfilter {args.name}: {place}{error.strerror or error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _parser_for(modules: dict[str, ModuleType]) -> argparse.ArgumentParser:
    """Each module is a command, and its docstring is the command's help."""
    parser = argparse.ArgumentParser(
        prog="rankfilter",
        description="Logging for distributed training: say each line once, and lose no error.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, module in modules.items():
        text = module.__doc__ or ""  # PYTHONOPTIMIZE=2 strips docstrings.
        command = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would break when a later option starts alike.
        )
        module.add_arguments(command)
        if name in _TAKING_SIGNS:
            signs.add_argument(command)
    return parser


def _discard_stdout() -> None:
    """Python flushes it once more at the exit, which would fail again and print an error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
