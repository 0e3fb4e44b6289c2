"""The escapes with which a terminal is told colours and titles."""

import re

COLOUR = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")


def without_colours(line: str) -> str:
    return COLOUR.sub("", line) if "\x1b" in line else line
