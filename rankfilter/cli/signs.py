"""The option `--signs`, and the variable that stands for it."""

import argparse
import os

VARIABLE = "RANKFILTER_SIGNS"


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--signs", metavar="FILE", help=f"your own known messages, in YAML (default: ${VARIABLE})")


def use(path: str | None = None) -> None:
    """Put those of this file, or else of the variable's, before ours. Raises ValueError for a bad file."""
    from rankfilter.signs.table import put_first

    if path := path or os.environ.get(VARIABLE, "").strip():
        from rankfilter.cli.signs_file import signs_from  # YAML takes long to import.

        put_first(signs_from(path))
    else:
        put_first([])
