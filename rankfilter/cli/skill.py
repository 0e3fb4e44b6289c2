"""Print a short guide to these commands for a coding agent.

example:
  mkdir -p skills/rankfilter && rankfilter skill > skills/rankfilter/SKILL.md
"""

import argparse
from importlib import resources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(args: argparse.Namespace) -> int:
    print(resources.files("rankfilter").joinpath("SKILL.md").read_text(encoding="utf-8"), end="")
    return 0
