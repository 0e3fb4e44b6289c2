"""Parses the command line, and turns bad input into one line and exit status 2."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = ("run", "doctor", "merge", "why", "status", "stacks", "ship", "comms", "check", "report")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        from importlib.metadata import version  # It takes longer than all the rest of a start.

        print(f"rankfilter {version('rankfilter')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 for a failure or a finding, and 2 for bad usage or unreadable input."""
    parser = argparse.ArgumentParser(
        prog="rankfilter",
        description="Logging for distributed training: say each line once, and lose no error.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    arguments = sys.argv[1:] if arguments is None else arguments
    # Only the command in hand is imported, since `run` stands before every rank's start.
    modules = {
        name: import_module(f"rankfilter.cli.{name}")
        for name in [n for n in COMMANDS if n in arguments[:1]] or COMMANDS
    }
    for name, module in modules.items():
        text = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would break when a later option starts alike.
        )
        module.add_arguments(command)
    args = parser.parse_args(arguments)
    if args.name != "run" and isinstance(sys.stdout, io.TextIOWrapper):  # `run` leaves the output to its command.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 0
    try:
        status = int(modules[args.name].main(args))
        sys.stdout.flush()
    except ValueError as error:
        print(f"rankfilter {args.name}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # Most often a full disk, under the output or under the temporary folder.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        place = f"{error.filename}: " if error.filename else "cannot write the output: "
        print(f"rankfilter {args.name}: {place}{error.strerror or error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
