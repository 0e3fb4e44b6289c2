"""What the reading commands share on the way out: notes, a progress bar, and text that stays text."""

import argparse
import functools
import gc
import os
import re
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from rankfilter.read.input.files import Source, opened

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # Narrower than `without_colours`, so that other escapes are still spelt out.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MAX_NOTES = 20
_DIGITS = "0123456789-"


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="a log file, a folder of them, or - for standard input"
    )


def as_text(text: str) -> str:
    """`text` without colours, with other control characters spelt out, and with its later lines indented."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text)
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text).replace("\n", "\n    ")


def shortened(text: str, room: int) -> str:
    """`text` without its middle. No number or range is cut, which would name another."""
    if len(text) <= room:
        return text
    return f"{text[: room // 2].rstrip(_DIGITS)} [...] {text[-room // 2 :].lstrip(_DIGITS)}"


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def has_no_reader() -> bool:
    """Whether stdout is a pipe whose other end is closed, as after `| head`. A write would show it only later."""
    if not hasattr(select, "poll"):
        return False
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


class Notes(dict[str, None]):
    """Called with a note on the input. It keeps the first few, each once."""

    def __call__(self, text: str) -> None:
        self[text if len(self) < _MAX_NOTES or text in self else "and more of the kind"] = None


def _say(args: argparse.Namespace, note: str) -> None:
    print(f"rankfilter {args.name}: {as_text(note)}", file=sys.stderr, flush=True)


def notes_at_once(args: argparse.Namespace) -> Callable[[str], object]:
    """For a command that runs for days. A note isn't repeated while it is among the recent ones."""
    return functools.lru_cache(maxsize=4096)(functools.partial(_say, args))


@contextmanager
def notes(args: argparse.Namespace) -> Iterator[Notes]:
    """These go to stderr at the end."""
    texts = Notes()
    try:
        yield texts
    finally:
        with suppress(OSError):  # `main` meets it again.
            sys.stdout.flush()
        for text in texts:
            _say(args, text)


@contextmanager
def without_collecting_garbage() -> Iterator[None]:
    """Reading makes millions of objects and hardly any cycles. Looking for those would take a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def reading(args: argparse.Namespace, passes: int, bar: bool) -> Iterator[tuple[list[Source], Notes]]:
    """The input, and the notes on it."""
    with (
        notes(args) as note,
        opened(args.paths, note) as sources,
        _progress(bar * passes * sum(source.size for source in sources)) as advance,
    ):
        yield [replace(source, advance=advance) for source in sources], note


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    """A bar on stderr, if that is a terminal and there is much to read."""
    if not sys.stderr.isatty() or total < 5_000_000:
        yield int
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("reading", total=total)
        yield lambda size: bar.advance(task, size)
