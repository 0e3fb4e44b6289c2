"""Known secrets, which are scrubbed from all that rankfilter writes, also where the program masks nothing."""

import functools
import json
import operator
import os
import re
import weakref
from collections.abc import Iterable
from typing import Any

from rankfilter.signs.numbers import ZEROS

HIDDEN = "***"
_SHORTEST = 12  # Characters. A shorter value of a variable, such as `true`, would be found all over a log.

_VARIABLE = re.compile(r"_TOKEN$|_KEY$|SECRET|PASSWORD", re.IGNORECASE)
# The endings of a field's name. Whatever stands under a password's name is secret. A token may be a tokenizer's.
_PASSWORD = r"pass(?:word|wd|phrase)|secret|(?:api|access|secret|private)[-_]?key|authorization"
_PASSWORD_NAME, _TOKEN_NAME = re.compile(rf"(?:{_PASSWORD})$", re.IGNORECASE), re.compile(r"token$", re.IGNORECASE)
# One word with a letter and a digit, but no measure like `0.123ms` or `1e-05`, and no name like `placeholder_0`.
_TOKEN_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?![-+]?\d*\.\d|[-+\de]+$|[A-Za-z_]+_\d+$)[\w.~+/=-]+", re.ASCII)
# As in `password=x`, `'password': 'x'` and YAML's `password: x`.
_ASSIGNED = re.compile(
    rf"""({_PASSWORD}|token)(\\?["']? ?= ?|\\?["']: ?|: (?=Basic )|(?<!ion): (?=[^\s,]{{1,1000}}(?:,|$)|["']))"""
    r"""([\[(]?(?:b(?=\\?["']))?|(?:Basic|Bearer) )"""
    r"""(?:(\\?["'])(.{1,1000}?)(?=\4)|(?!None\b|null\b|Basic |Bearer |\[)([^\s"'\\,;&)}\]]+))""",
    re.IGNORECASE | re.MULTILINE,
)
# As in `--password x`, in a list of arguments, and in Megatron's table of them.
_AFTER_AN_OPTION = re.compile(
    rf"""((?<=--)[\w-]{{0,40}}(?:{_PASSWORD}|token)(?= |["'], )|(?:{_PASSWORD}|token)(?= \.{{3}}))"""
    r"""( \.{3,200} | |["'], ["'])(?!None\b|-)([^\s"']+)""",
    re.IGNORECASE,
)
_WANDB_KEY = re.compile(r"""(login |key=["'])[0-9a-f]{40}\b""")  # Elsewhere it would be a commit.
# Tokens of well-known shapes, by how they begin. A new one is a new row.
_SHAPES = {
    "hf_": r"[A-Za-z0-9]{30,}",  # Hugging Face
    "sk-": r"(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20,})",  # OpenAI, Anthropic and others
    "gh": r"[pousr]_[A-Za-z0-9]{30,}",  # GitHub
    "github_pat_": r"\w{30,}",
    "glpat-": r"[\w-]{20,}",  # GitLab
    "wandb_v": r"\d_\w{30,}",
    "AKIA": r"[A-Z0-9]{16}\b",  # AWS
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{35}",  # Google
    "xox": r"[abeprs]-[\w-]{10,}",  # Slack
    "eyJ": r"(?<![-_]eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",  # A JSON Web Token
    "Bearer ": r"[\w.~+/=-]{16,}",
    "-----BEGIN ": r"[A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s\\]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
}
# A token begins a word, also after a colour code or an escape such as `\n` and `%3D`.
_AT_A_START = r"(?:(?<![A-Za-z0-9]{0})|(?<=[\d\[]m{0})|(?<=\\[nrt]{0})|(?<=%\w\w{0}))"
_SHAPE = re.compile("|".join(start + _AT_A_START.format(start) + rest for start, rest in _SHAPES.items()))
_IN_URL = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/@,]{1,500}(?=@)")
# A full line from the middle of a private key, or its padded last one.
_LINE_OF_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Z])(?=.*[a-z])(?:[A-Za-z0-9+/]{64,76}|[A-Za-z0-9+/]{18,75}==?)")

_LONGEST_REMEMBERED, _MOST_REMEMBERED = 500, 1000

_harmless: set[bytes] = set()  # Texts in which those patterns found nothing, with a zero for each digit.
_values: list[str] = []  # Of variables, the longest first. One that the program has removed again is still secret.
_seen: tuple[object, Any, object] = (None, None, None)
_patterns: dict[int, list[re.Pattern[str]]] = {}  # The user's own, by the id of what holds them.


def parse_patterns(mask: Any, option: str = "mask") -> list[re.Pattern[str]]:
    """Check the user's own patterns: one regular expression, or a list of them."""
    if mask is None:
        return []
    if isinstance(mask, str) or not isinstance(mask, Iterable):
        mask = [mask]
    patterns = []
    for item in mask:
        try:
            pattern = re.compile(item)
            is_too_wide = pattern.search("")
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{option}: cannot read {item!r} as a regular expression: {error}") from None
        if is_too_wide:
            raise ValueError(f"{option}: {item!r} matches an empty text; make it match only the secret")
        patterns.append(pattern)
    return patterns


def add_patterns(owner: object, patterns: list[re.Pattern[str]]) -> None:
    """Scrub what they match, for as long as `owner` lives or until `remove_patterns`."""
    if patterns:
        _patterns[id(owner)] = patterns
        weakref.finalize(owner, _patterns.pop, id(owner), None).atexit = False


def remove_patterns(owner: object) -> None:
    _patterns.pop(id(owner), None)


def user_patterns() -> list[re.Pattern[str]]:
    return [pattern for patterns in list(_patterns.values()) for pattern in patterns]


def values() -> list[str]:
    """The secrets of this process's variables, for a process that writes on its behalf."""
    look_at_the_environment()
    return _values


def add_values(more: Iterable[str]) -> None:
    global _values
    _values = sorted({*_values, *more}, key=len, reverse=True)


def look_at_the_environment() -> None:
    """Learn the secrets in variables. It runs for each record, so it first checks cheaply if any can have changed."""
    global _seen
    newest, pick, picked = _seen
    try:  # `_data` is private, but a fraction of the cost. A dict keeps its order, so a new name is the last one.
        variables = os.environ._data  # type: ignore[attr-defined]
        if next(reversed(variables)) is newest and pick(variables) == picked:
            return
    except Exception:
        pass
    variables = dict(getattr(os.environ, "_data", os.environ))
    names = [name for name in variables if _VARIABLE.search(os.fsdecode(name))]
    found = {value for name in names if _may_be_secret(value := os.fsdecode(variables[name]).strip())}
    escaped = (quote(value)[1:-1] for value in found for quote in (repr, json.dumps))
    add_values([*found, *escaped])
    pick = operator.itemgetter(*names) if names else len
    _seen = next(reversed(variables), None), pick, pick(variables)


def _may_be_secret(value: str) -> bool:
    """A path is none, and neither is a tokenizer's `<|endoftext|>`. A key in base64 may begin with a slash too."""
    is_path = re.fullmatch(r"(~|\.\.?)/.*|/.*[-_.].*|/[a-z0-9/]*", value) or os.path.exists(value)
    return len(value) >= _SHORTEST and not is_path and not (value[0] == "<" and value[-1] == ">")


def scrub(text: str) -> str:
    """`text` with stars in place of each known secret."""
    for value in _values:
        if value in text:
            text = text.replace(value, HIDDEN)
    if _patterns:
        for pattern in user_patterns():
            text = pattern.sub(HIDDEN, text)
    if len(text) > _LONGEST_REMEMBERED:
        return _without_known_kinds(text)
    # No pattern of ours tells one digit from another, and the lines of a loop differ only in those.
    if (digitless := text.encode("utf-8", "surrogatepass").translate(ZEROS)) in _harmless:
        return text
    if (scrubbed := _without_known_kinds(text)) == text:
        if len(_harmless) > _MOST_REMEMBERED:
            _harmless.clear()
        _harmless.add(digitless)
    return scrubbed


def scrub_a_consoles_line(text: str) -> str:
    """As `scrub`. On a console, each line of a private key is a record, and only the first one says what it is."""
    return HIDDEN if _LINE_OF_A_KEY.fullmatch(text) else scrub(text)


def _without_known_kinds(text: str) -> str:
    if len(text) >= _SHORTEST and _SHAPE.search(text):
        text = _SHAPE.sub(HIDDEN, text)
    if "@" in text:
        text = _IN_URL.sub(rf"\1{HIDDEN}", text)
    if "login" in text:
        text = _WANDB_KEY.sub(rf"\1{HIDDEN}", text)
    lower = text.lower()  # To look for these words takes a fraction of the patterns' time.
    if "pass" in lower or "key" in lower or "token" in lower or "secret" in lower or "authoriz" in lower:
        if "=" in text or ":" in text:
            text = _ASSIGNED.sub(_without_value, text)
        if "--" in text or "..." in text:
            text = _AFTER_AN_OPTION.sub(_without_argument, text)
    return text


def _without_argument(match: re.Match[str]) -> str:
    name, between, value = match.groups()
    return f"{name}{between}{HIDDEN}" if is_secret(name, value) else match[0]


def _without_value(match: re.Match[str]) -> str:
    name, sign, opening, quote, quoted_value, bare_value = match.groups(default="")
    return f"{name}{sign}{opening}{quote}{HIDDEN}" if is_secret(name, quoted_value or bare_value) else match[0]


def is_secret(name: object, value: object) -> bool:
    """Whether a field's name says that its value is secret."""
    if (kind := kind_of_name(name)) is None or value is None or isinstance(value, bool):
        return False
    if kind is _PASSWORD_NAME:
        return not (isinstance(value, str) and value in ("", "True", "False", "true", "false"))
    return isinstance(value, str) and _SHORTEST <= len(value) <= 1000 and bool(_TOKEN_VALUE.fullmatch(value))


@functools.lru_cache(maxsize=4096)
def kind_of_name(name: object) -> re.Pattern[str] | None:
    return next((kind for kind in (_PASSWORD_NAME, _TOKEN_NAME) if isinstance(name, str) and kind.search(name)), None)
