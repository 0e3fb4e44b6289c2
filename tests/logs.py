"""Writes rank files by hand, for cases that a real job can't be made to give, and reads them with the commands."""

import contextlib
import datetime
import io
import json
import time
from pathlib import Path

from rankfilter.cli.main import main

import jobs

START = 1767605400


class Rank:
    def __init__(self, rank, size=4, *, at=0.0, noted=True, path=None, start=None, **stamps):
        self.path = Path(path or f"logs/default-{rank}.jsonl")
        self.stamps = {"rank": rank, "local_rank": rank and rank % 8, "world_size": size, "role": "default"}
        self.stamps |= {"node": f"gpu-{(rank or 0) // 8}", "pid": 1000 + (rank or 0), "run_id": None, **stamps}
        self.time, self.seq, self.noted = START + at, 0, noted
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if noted:
            self.say("rank started", logger="rankfilter", lifecycle="start", **start or {})

    def say(self, message, level="INFO", logger="train", after=1.0, **fields):
        self.time, self.seq = self.time + after, self.seq + 1
        stamp = datetime.datetime.fromtimestamp(self.time, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        record = {"timestamp": stamp, "level": level, "logger": logger, "message": message, **self.stamps}
        with self.path.open("a") as file:
            print(json.dumps({**record, "seq": self.seq, "dedup_key": "0-1", **fields}), file=file)
        return self

    def end(self):
        return self.say("rank ended", logger="rankfilter", lifecycle="end", outcome="exit")

    def crash(self, text, after=1.0, frame=None):
        kind, _, message = text.partition(": ")
        trace = f"Traceback (most recent call last):\n  {frame}\n{text}" if frame else f"Traceback ...\n{text}"
        exception = {"exc_type": kind, "exc_message": message, "exc_info": trace}
        self.say(f"uncaught {text}", "CRITICAL", "py.exceptions", after, **exception)
        if self.noted:
            self.say("rank ended", logger="rankfilter", lifecycle="end", outcome="exception", cause=text)


def unranked(pid, **options):
    """A launcher, or a program on its own."""
    return Rank(None, None, pid=pid, path=f"logs/default-unknown-{pid}.jsonl", **options)


def job(steps, at=0, ending="ok", frame=None, folder="logs", **options):
    """A launch of two ranks that starts at that second and does a step in each. `ending` may be rank 1's error."""
    for number in range(2):
        path, pid = f"{folder}/default-{number}.jsonl", int(at) % 10**6 * 2 + number + 1
        rank = Rank(number, 2, at=at - 1, pid=pid, path=path, **options)
        for step in steps:
            rank.say(f"step {step} loss 2.5")
        if ending == "ok":
            rank.end()
        elif ending:
            rank.crash(ending if number else "RuntimeError: Connection closed by peer", frame=frame)


def command(*arguments, status=0):
    """The command's stdout and stderr."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        assert main(list(map(str, arguments))) == status or status is None
    return out.buffer.getvalue().decode(), err.getvalue()


@contextlib.contextmanager
def following(*arguments, **options):
    """Gives a function that waits for an event with some text, and returns all events so far."""
    with (
        open(".out", "wb") as out,
        jobs.started(*jobs.RANKFILTER, "merge", "--follow", "--json", *arguments, stdout=out, **options) as process,
    ):

        def shown(text):
            jobs.wait_for(lambda: text in (now := Path(".out").read_text()) and now.endswith("\n"), 30)
            return [event for event in jobs.records(Path(".out").read_text()) if event["logger"] != "rankfilter"]

        shown.process = process
        yield shown


def merged(*arguments):
    events = jobs.records(command("merge", "--json", *arguments or ["logs"])[0])
    return [event for event in events if event["logger"] != "rankfilter"]


def said(*arguments):
    return [(event["message"], event["ranks"]) for event in merged(*arguments)]


def launches(*paths):
    return jobs.strict(command("why", "--json", *paths or ["logs"], status=None)[0])["launches"]


def listed(*arguments):
    return jobs.strict(command("launches", "--json", *arguments or ["logs"])[0])


def compared(*arguments):
    return jobs.strict(command("diff", "--json", *arguments or ["logs"])[0])


def ago(seconds):
    """For `Rank(at=...)`, so that its lines are recent."""
    return time.time() - START - seconds


def status(*paths):
    return jobs.strict(command("status", "--json", *paths or ["logs"], status=None)[0])


def verdicts(*paths):
    return [(launch["verdict"], launch["culprits"]) for launch in launches(*paths)]
