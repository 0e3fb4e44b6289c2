"""The one rule for whether a printed line is an error, which a quiet rank shows.

It is one if it holds a message that `why` knows, or if it says so itself: by its level, by an exception's name, or in
words like `Error loading` and `failed to`. Such a word counts neither as the name of a number, nor after `WARNING`.
"""

import functools
import logging
import re
import string

from rankfilter.signs.numbers import ZEROS
from rankfilter.signs.sign import ENDS, ERRORS, Meaning, Sign
from rankfilter.signs.table import SIGNS

# What C, C++ and Rust libraries say besides the signs, and the headings that Python puts over a traceback.
_NATIVE_ERRORS = (
    *(r"Traceback \(most recent call last\)", r'^  File ".*", line \d+$', "^--- Logging error", "^terminate called"),
    *("^Segmentation fault", r"^Aborted\b", "Assertion(?: [`'\"(].*)? failed", "Check failed: ", "NCCL WARN"),
    *("CUDA error", "CUDA failure", " panicked at", r"^free\(\): ", r"^malloc\(\): ", r"^realloc\(\): "),
    *(r"^munmap_chunk\(\): ", "^double free", "^corrupted size", "^corrupted double", r"Caught signal \d"),
    r"\*\*\*: terminated",
)
KNOWN_ERRORS = [
    *(Sign(Meaning.CAUSE, pattern, example="") for pattern in _NATIVE_ERRORS),
    *(s for s in SIGNS if s.meaning in (*ERRORS, *ENDS, Meaning.ENQUEUED, Meaning.ABSENT) and not s.exception),
]

_BEFORE_THE_WORDS = re.compile(r"(?:\[[^\]]*\]|[\W\d]|(?:rank|worker|gpu|process) ?\d+)*", re.IGNORECASE)
# After a word like `error`, these make it the name of a measurement or a setting.
_A_VALUE = r"[ :=]*(?:[-+]?\d[\d/]*(?:\.\d+)?(?:e-\d+)?%?|nan|None|True|False)"
# As in "Error: 0.3, time: 2", "error: tensor(0.3)" and "Error rate 3%".
_ONLY_A_VALUE = rf"{_A_VALUE}(?: *$| *[,;|()±]|\t| \w+[:=])|[ :=]*(?:tensor\(|\[-?\d|\.{{4}})| rate\b"
_A_MEASUREMENT = rf"{_ONLY_A_VALUE}|[ :=]*-?\d*\.\d+(?![.\d])"  # Also "the test error: 0.3 after one epoch".
_ERROR_AT_THE_START = re.compile(
    rf"(?:error|exception|fatal|critical|failed|cannot|could not|unable to)\b(?!{_ONLY_A_VALUE})", re.IGNORECASE
)
_WORDINGS = (
    rf"""\b(?<![='"])(?:ERROR|CRITICAL|FATAL)\b(?!{_A_VALUE} *$|\W*$)""",
    r"""\B(?:Error|Exception)(?:: (?!\d*\.\d+(?:$|,| \w+:)|tensor\()|\(['"\d]|$)""",  # As in `ValueError: ...`.
    rf"(?i:\b(?:error|exception|failed|fatal)(?: \w+){{0,5}}: (?!{_A_MEASUREMENT}))",
    r"(?i:\bfailed (?:to|with)\b|\b(?:error|exception) occurred)",
    r"""(?i:(?:(?<=\[)|(?<=\blevel=)|(?<="level":")|(?<="level": "))(?:error|critical|fatal)(?: *\]|"| \w+=))""",
)
_ERROR_ANYWHERE = re.compile(f"(?=[EeFfCc])(?:{'|'.join(_WORDINGS)})")
_WARNING = re.compile(r"\bWARN(?:ING)?\b|Warning:|\[warning *\]|^warning:")
_LOWER_LEVEL = re.compile(rf"{_WARNING.pattern}|\b(?:INFO|DEBUG)\b")
_GLOG_HEAD = re.compile(r"\[?([IWEF])\d{3,4} \d\d:\d\d")  # torch's lines have it too.
_GLOG_LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR, "F": logging.CRITICAL}
_SEARCHED, _SEARCHED_FOR_SIGNS = 500, 20_000  # Characters at the start of a line.

# The patterns are slow, and most lines need none of them. So each waits for a line that has one of its words.
_WORDS_OF_WORDINGS = b"error exception fatal critical failed cannot could unable warn warning".split()
_LETTERS_OF_GLOG = [b"w", b"e", b"f"]
_SMALL_LETTERS = bytes(ord(chr(n).lower()) if chr(n) in string.ascii_letters else ord(" ") for n in range(256))


def _words(text: bytes) -> list[bytes]:
    """The end of a name like `ValueError` is a word by itself."""
    letters = text.translate(_SMALL_LETTERS)
    return letters.replace(b"error", b" error").replace(b"exception", b" exception").replace(b"warn", b" warn").split()


@functools.cache
def _signs_by_word() -> dict[bytes, list[Sign]]:
    """It has the words of the wordings too. It is made at the first print, so that the start isn't slowed."""
    by_word: dict[bytes, list[Sign]] = {word: [] for word in (*_WORDS_OF_WORDINGS, *_LETTERS_OF_GLOG)}
    for sign in KNOWN_ERRORS:
        # The first and the last word of an anchor may be parts of longer ones.
        anchor = sign.anchor.encode("ascii", "replace")
        surely_whole = [word for word in _words(b"x%sx" % anchor)[1:-1] if len(word) > 4]
        words = [max(surely_whole, key=len)] if surely_whole else [word for word in _words(anchor) if len(word) > 3]
        for word in words:
            by_word.setdefault(word, []).append(sign)
    return by_word


def level_of(line: str) -> int:
    """INFO, unless the line says otherwise. It has no colours, and no label of torch's."""
    shape = line.encode("ascii", "replace").translate(ZEROS)
    level, signs = _judge(shape) if len(shape) <= _SEARCHED else _judge.__wrapped__(shape)
    for sign in signs:
        if sign.anchor in line and sign.regex.search(line, 0, _SEARCHED_FOR_SIGNS):
            return max(level, logging.ERROR)
    return level


@functools.lru_cache(maxsize=1024)
def _judge(shape: bytes) -> tuple[int, list[Sign]]:
    """The level by the wording, and the signs that may match. The lines of a loop differ only in their digits."""
    words = _signs_by_word().keys() & _words(shape)
    if not words:
        return logging.INFO, []
    signs = [sign for word in words for sign in _signs_by_word()[word]]
    return _level_by_wording(shape[:_SEARCHED].decode()), signs


def _level_by_wording(line: str) -> int:
    if head := _GLOG_HEAD.match(line):
        return _GLOG_LEVELS[head[1]]
    if _is_worded_as_an_error(line):
        return logging.ERROR
    return logging.WARNING if _WARNING.search(line) else logging.INFO


def _is_worded_as_an_error(line: str) -> bool:
    before = _BEFORE_THE_WORDS.match(line)
    found = _ERROR_AT_THE_START.match(line, before.end() if before else 0) or _ERROR_ANYWHERE.search(line)
    return found is not None and not _LOWER_LEVEL.search(line, 0, found.start())
