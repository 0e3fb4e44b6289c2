"""Keeps Ray from hiding a worker's console lines.

Ray's driver takes lines of different workers for repeats if their words without digits are equal, whatever their level.
Compact JSON has few such words. So each line gets one that only this process has.
"""

import os
import string

from rankfilter.process import lifetime
from rankfilter.schema import RAY_TAG

_tag = ""


def tagged(lines: str) -> str:
    """`lines` ends with a newline."""
    if lines.startswith('{"') and lines.endswith("}\n") and lines.count("\n") == 1:
        return f'{lines[:-2]}, "{RAY_TAG}":"{_tag}"}}\n'
    return lines.replace("\n", f" {RAY_TAG}={_tag}\n")


def _choose() -> None:
    global _tag
    _tag = "".join(string.ascii_letters[byte % 52] for byte in os.urandom(5))


_choose()
lifetime.after_fork_in_child.append(_choose)
