"""Parses the command line, and turns bad input into one line and exit status 2."""

import argparse
import os
import sys
from collections.abc import Sequence

from rankfilter.cli import doctor, run

COMMANDS = {"run": run, "doctor": doctor}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well, 1 for a failure or a finding, and 2 for bad usage or unreadable input."""
    parser = argparse.ArgumentParser(
        prog="rankfilter",
        description="Logging for distributed training: say each line once, and lose no error.",
    )
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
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
    try:
        status = int(COMMANDS[args.name].main(args))
        sys.stdout.flush()
    except ValueError as error:
        print(f"rankfilter {args.name}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
