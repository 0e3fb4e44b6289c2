"""The command line without its secrets.

Options keep their names. A value stays only if it is a number, a truth value or a path that exists, and any other
becomes a digest.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rankfilter.identity import programs
from rankfilter.schema import digest
from rankfilter.signs.secrets import kind_of_name, scrub

_TRUTH_VALUES = ("true", "false", "yes", "no", "on", "off")
_NUMBER = re.compile(r"[-+]?(?:\d[\d_]{0,18}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE][-+]?\d{1,3})?", re.ASCII)
# A word of a name is short, as `e4m3`, or reads as language, as `wav2vec2` and `batchSize`. A random token does not.
_WORD = re.compile(r"[A-Za-z\d]{0,4}|(?:[A-Z]{1,20}|[A-Z]?[a-z]{1,20}(?:[A-Z][a-z]{2,20})*)(?:\d{1,3}[a-z]{0,8}\d?)?")
_LONGEST_NAME, _LONGEST_WORD = 100, 4096  # Characters. No path is longer than the second.
# Under such a name even a number is secret. `--max-tokens` and `--pad-token-id` are not among them.
_SECRET_NAME = re.compile(r"secret|passw|(?:^|[-_.+])(?:pass|pwd?|pin|otp|key|auth|credentials?)\d*$", re.IGNORECASE)


def without_secrets() -> tuple[int, Iterator[str]]:
    """How many words the command has, and the words. They come one by one, as each may cost a look at the disk."""
    pythons_words, own = programs.command_line()
    own = _point_of_a_sweep() or own
    return len(pythons_words) + len(own), _words(pythons_words, own)


def _point_of_a_sweep() -> list[str]:
    """Hydra runs the jobs of a sweep in one process, each with its own part of the command line."""
    with suppress(Exception):  # No Hydra, or no job of its is running.
        config = sys.modules["hydra.core.hydra_config"].HydraConfig.get()
        return list(config.overrides.task) if config.mode.name == "MULTIRUN" else []
    return []


def _words(pythons_words: list[str], own: list[str]) -> Iterator[str]:
    trusted = {0}  # The places of Python itself and of the module that it runs.
    if pythons_words[-2:-1] == ["-m"]:
        trusted.add(len(pythons_words) - 1)
    before = ""
    for place, word in enumerate([*pythons_words, *own]):
        if len(word) > _LONGEST_WORD or _is_secret_after(before, word):
            yield digest(word)
        elif place in trusted and not _is_masked(word):
            yield word
        else:
            yield _argument(word)
        before = word[:_LONGEST_WORD]


def _is_secret_after(before: str, word: str) -> bool:
    """Whether the option before it says so, or one of the user's patterns matches the two only together."""
    if before.startswith("-") and "=" not in before and _is_secret_name(before):
        return True
    return _is_masked(f"{before} {word}") and not (_is_masked(before) or _is_masked(word))


def _argument(word: str) -> str:
    if _is_harmless(word):
        return word
    name, equals, value = word.partition("=")
    if not _is_a_name(name, has_a_value=bool(value.strip("="))):  # Base64 ends with `=`.
        is_short_option = re.match(r"-[A-Za-z]", word) and not _is_masked(word)  # As in `-pSECRET`.
        return word[:2] + digest(word[2:]) if is_short_option else digest(word)
    if not equals or (_is_harmless(value) and not _is_secret_name(name) and not _is_masked(word)):
        return word
    return f"{name}={digest(value)}"


def _is_harmless(value: str) -> bool:
    is_plain = value in ("", "-", "--") or value.lower() in _TRUTH_VALUES or _NUMBER.fullmatch(value)
    return bool(is_plain or os.path.exists(value)) and not _is_masked(value)


def _is_a_name(name: str, has_a_value: bool) -> bool:
    """Whether it is an option, as `--lr` and `-lr`, or stands before a value, as Hydra's `+a.b` does."""
    if len(name) > _LONGEST_NAME or _is_masked(name):
        return False
    if name.startswith("-") and not name.startswith("--"):
        return bool(re.fullmatch(r"-[A-Za-z]" if has_a_value else r"-(?:[A-Za-z]|[a-z]{2,3})", name))
    words = re.split(r"[-_./@]", name.lstrip("+~"))
    return (name.startswith("--") or has_a_value) and all(map(_WORD.fullmatch, words))


def _is_secret_name(name: str) -> bool:
    return bool(kind_of_name(name) or _SECRET_NAME.search(name))


def _is_masked(text: str) -> bool:
    return scrub(text) != text
