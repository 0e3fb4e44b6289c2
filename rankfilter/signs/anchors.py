"""Finds lines by a few words, so that the rest need not be parsed. The words are derived from the patterns."""

import re
import string
from collections.abc import Iterable, Iterator

_SHORTEST = 4
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\{[\d,]+\}|.", re.DOTALL)
_LETTERS_ONLY = bytes(byte if chr(byte) in string.ascii_letters else ord(" ") for byte in range(256))


def anchor_of(pattern: str) -> str:
    """The longest plain text that every match of `pattern` has. Raises ValueError if there is none to speak of."""
    runs, depth = [""], 0
    for token in _TOKEN.findall(pattern):
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        if token == "|" and not depth:
            raise ValueError(f"{pattern!r} has alternatives with no text in common; give each a row of its own")
        if token[0] in "?*{":
            runs[-1] = runs[-1][:-1]  # The character before it need not be there.
        if _is_plain(token) and not depth:
            runs[-1] += token[-1]
        else:
            runs.append("")
    if len((anchor := max(runs, key=len)).strip()) < _SHORTEST:
        raise ValueError(f"{pattern!r} needs {_SHORTEST} characters of plain text outside its groups")
    return anchor


def _is_plain(token: str) -> bool:
    """Whether it matches one fixed character. An escaped letter or digit is a class, a place or a reference."""
    if token.startswith("\\"):
        return not token[1].isalnum()
    return token[0] not in "()[.^$?*+{"


def without_line_starts(pattern: str) -> str:
    """The pattern without its `^` and `\\A`, so that it also matches after a prefix."""
    return "".join(token for token in _TOKEN.findall(pattern) if token not in ("^", r"\A"))


class Anchors:
    """Searching a block for each of a hundred anchors is slow. But a log has few different words, so these are
    listed first, and only the anchors whose words are all among them are searched for.
    """

    def __init__(self, anchors: Iterable[str]) -> None:
        self._by_longest_word: dict[bytes, list[bytes]] = {}
        for anchor in dict.fromkeys(map(str.encode, anchors)):
            self._by_longest_word.setdefault(max(_words(anchor), key=len, default=b""), []).append(anchor)

    def possible_in(self, text: bytes) -> list[bytes]:
        occurs = b" ".join(set(_words(text))).__contains__  # A word may be glued to another.
        likely = (anchor for word in filter(occurs, self._by_longest_word) for anchor in self._by_longest_word[word])
        return [anchor for anchor in likely if all(map(occurs, _words(anchor)))]


def _words(text: bytes) -> list[bytes]:
    return text.translate(_LETTERS_ONLY).split()


def places_of(anchor: bytes, block: bytes) -> Iterator[int]:
    """Where the anchor stands, once for each line."""
    found = block.find(anchor)
    while found >= 0:
        yield found
        end_of_line = block.find(b"\n", found)
        if end_of_line < 0:
            return
        found = block.find(anchor, end_of_line + 1)
