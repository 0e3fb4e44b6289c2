"""Finds and masks the numbers in a text."""

import itertools
import re
from collections.abc import Callable, Sequence
from operator import itemgetter

NUMBER = re.compile(
    r"0x[0-9a-fA-F]+|(?:(?<![\w.])-)?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|\b(?:nan|NaN|inf|Infinity)\b)", re.ASCII
)
ZEROS = bytes.maketrans(b"123456789", b"000000000")


def masked(text: str) -> str:
    """The same for texts that differ only in numbers."""
    return NUMBER.sub("\0", text)


def shapes_of(texts: Sequence[str]) -> list[bytes]:
    """The texts with a zero for each digit. Many texts have few shapes, so a slow pattern needs to see only those."""
    return list(map(bytes.translate, map(str.encode, texts), itertools.repeat(ZEROS)))


def cut_out(texts: Sequence[str], spans_in: Callable[[str], list[tuple[int, int]]]) -> list[Sequence[str]]:
    """For each span, that part of every text. `spans_in` is called once for each shape."""
    shapes = shapes_of(texts)
    one_of_each = dict(zip(shapes, texts, strict=True))
    slices = {shape: [slice(*span) for span in spans_in(text)] for shape, text in one_of_each.items()}
    slices_of_each_text = list(map(slices.__getitem__, shapes))
    return [
        list(map(str.__getitem__, texts, map(itemgetter(place), slices_of_each_text)))
        for place in range(min(map(len, slices.values())))
    ]
