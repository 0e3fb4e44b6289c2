"""The commit that the program is run from, read from `.git` without running git."""

import os
import re
from contextlib import suppress

from rankfilter.identity import programs
from rankfilter.process.small_files import text_in

_MOST_PACKED = 1 << 20  # Bytes. The file is sorted, so that branches stand before a large project's many tags.


def of_the_program() -> str:
    """HEAD of the repository that holds the script, or else the working directory. Empty if there is none."""
    pythons_words, _ = programs.command_line()
    with suppress(OSError):  # The working directory is gone.
        folders = [os.getcwd()]
        if len(pythons_words) > 1 and os.path.exists(script := pythons_words[-1]):
            folders.insert(0, os.path.dirname(os.path.realpath(script)))
        for folder in folders:
            if repository := _repository_around(folder):
                return _head_of(repository)
    return ""


def _repository_around(folder: str) -> str | None:
    while not os.path.exists(found := os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    if os.path.isdir(found):
        return found
    return os.path.join(folder, text_in(found).removeprefix("gitdir: "))  # A worktree or a submodule.


def _head_of(repository: str) -> str:
    head = text_in(os.path.join(repository, "HEAD"))
    if head.startswith("ref: "):
        branch = head.removeprefix("ref: ")
        shared = os.path.join(repository, text_in(os.path.join(repository, "commondir")))
        head = text_in(os.path.join(shared, branch)) or _packed(shared, branch)
    return head if re.fullmatch(r"[0-9a-f]{40,64}", head) else ""


def _packed(repository: str, branch: str) -> str:
    lines = text_in(os.path.join(repository, "packed-refs"), _MOST_PACKED) + "\n"
    before, found, _ = lines.partition(f" {branch}\n")
    return before.rpartition("\n")[2] if found else ""
