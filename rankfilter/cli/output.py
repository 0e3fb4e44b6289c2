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
from typing import Any

import orjson

from rankfilter.read.input.cores import usable_cores
from rankfilter.read.input.files import Source, opened
from rankfilter.read.launches.launches import parse_launch
from rankfilter.signs.secrets import scrub

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # Narrower than `without_colours`, so that other escapes are still spelt out.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MOST_NOTES = 20
_BYTES_WORTH_A_BAR = 5_000_000
_IN_A_RANGE = "0123456789-"


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="a log file, a folder of them, or - for standard input"
    )


def add_launch(parser: argparse.ArgumentParser, default: str, **options: Any) -> None:
    """`default` says in words what the command takes without it."""
    text = f"a launch's number as `rankfilter launches` lists it, last or all (default: {default})"
    parser.add_argument("--launch", metavar="N", type=_launch, help=text, **options)


def _launch(text: str) -> int | str:
    try:
        return parse_launch(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def print_json(value: object) -> None:
    """As one line of UTF-8, whatever the encoding of stdout."""
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE))


def as_text(text: str) -> str:
    """`text` without colours, with other control characters spelt out, and with its later lines indented."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text)
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text).replace("\n", "\n    ")


def printable(name: str) -> str:
    """A file's name may have bytes that aren't UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def shortened(text: str, room: int) -> str:
    """`text` without its middle. No number or range is cut, which would name another."""
    if len(text) > room:
        text = scrub(text)  # Half of a secret could not be recognised later.
    if len(text) <= room:
        return text
    return f"{text[: room // 2].rstrip(_IN_A_RANGE)} [...] {text[-room // 2 :].lstrip(_IN_A_RANGE)}"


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
        if len(self) >= _MOST_NOTES and text not in self:
            text = "and more of the kind"
        self[text] = None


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
        with suppress(OSError):  # `main` flushes again, and reports the error.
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
def reading(
    args: argparse.Namespace, *, passes: int, may_show_a_bar: bool = True
) -> Iterator[tuple[list[Source], Notes]]:
    """The input, and the notes on it. `passes` is how often the command reads it, which the progress bar must know."""
    with notes(args) as note, opened(args.paths, note) as sources:
        total = passes * sum(source.size for source in sources)
        sources = [replace(source, cores=usable_cores()) for source in sources]
        if may_show_a_bar and sys.stderr.isatty() and total >= _BYTES_WORTH_A_BAR:
            with _progress_bar(total) as advance:
                yield [replace(source, advance=advance) for source in sources], note
        else:
            yield sources, note


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], object]]:
    """Shows a bar on stderr, and gives the function that moves it on by so many bytes."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("reading", total=total)
        yield lambda size: bar.advance(task, size)
