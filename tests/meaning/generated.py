"""Runs generated logging set-ups for test_oracle.py. Each line on stdin is one, and gets a process of its own.

No name in the program's code tells what that code does.
"""

import atexit
import copy
import json
import logging
import logging.config
import logging.handlers
import os
import queue
import re
import sys
from pathlib import Path

import pythonjsonlogger.json
import yaml

import rankfilter

README_CONFIG = yaml.safe_load((Path(__file__).parents[2] / "examples/logging.yaml").read_text())
SECRET = re.compile(r"zq\d+[mft]x9f3a")
LAYOUT = "%(levelname)s|%(message)s"

seen = {"filters": {}, "masked": []}


def a(text):
    seen["masked"] += SECRET.findall(text)
    return SECRET.sub("###", text)


CHANGES = {
    "nothing": str,
    "mask": a,
    "shorten": lambda text: text[:30],
    "round": lambda text: re.sub(r"(\d\.\d\d)\d+", r"\1", text),
    "colour": lambda text: f"\x1b[31m{text}\x1b[0m",
}


def make_filter(kind, name):
    calls, said = seen["filters"].setdefault(name, []), set()

    def b(record):
        calls.append(record.call)
        if kind == "copy" and sys.version_info >= (3, 12):
            record = copy.copy(record)
        if kind in ("mask", "shorten", "copy"):
            record.msg, record.args = CHANGES["mask" if kind == "copy" else kind](record.getMessage()), ()
        elif kind == "mask the field":
            record.place = a(record.place)
        elif kind == "hide the traceback":
            record.exc_info = record.exc_text = None
        elif kind == "once":
            return record.topic not in said and not said.add(record.topic)
        elif kind == "odd":
            return record.call % 2 == 1
        return record

    return b


def make_formatter(kind):
    class C(logging.Formatter):
        def format(self, record):
            return CHANGES[kind](super().format(record))

    class D(logging.Formatter):
        def formatException(self, info):
            return a(super().formatException(info))

    class E(pythonjsonlogger.json.JsonFormatter):
        def process_log_record(self, data):
            a(data.pop("place"))
            return data

    class F(logging.Formatter):
        count = 0

        def format(self, record):
            self.count += 1
            return f"{super().format(record)} ({self.count})"

    class K(logging.Formatter):
        def format(self, record):
            return f"{record.levelname}|{record.getMessage()}" + (f" ({record.exc_info[1]})" if record.exc_info else "")

    special = {"one line": K, "standard": logging.Formatter, "mask the traceback": D, "json": E, "count": F}
    return special.get(kind, C)("%(levelname)s %(message)s" if kind == "json" else LAYOUT)


class G:
    def __init__(self, inner):
        self.inner = inner

    def write(self, text):
        return self.inner.write(a(text))

    def flush(self):
        self.inner.flush()


class H(logging.StreamHandler):
    def emit(self, record):
        self.stream.write(a(self.format(record)) + "\n")
        self.flush()


def make_handler(number, plan):
    names = {
        "shared file": f"side-{'abc'[number]}.log",
        "own file": f"side-{'abc'[number]}.rank{os.environ['RANK']}.log",
    }
    if plan["writer"] == "standard" and plan["to"] in names:
        handler = logging.FileHandler(names[plan["to"]])
    else:
        stream = open(names[plan["to"]], "w") if plan["to"] in names else getattr(sys, plan["to"])  # noqa: SIM115
        handler = H(stream) if plan["writer"] == "own emit" else logging.StreamHandler(stream)
        handler.setStream(G(stream) if plan["writer"] == "wrapped stream" else stream)
    handler.setLevel(plan["level"])
    handler.setFormatter(make_formatter(plan["formatter"]))
    for place, kind in enumerate(plan["filters"]):
        handler.addFilter(make_filter(kind, f"{number}.{place}"))
    if not plan["behind a queue"]:
        return handler
    listener = logging.handlers.QueueListener(queue.Queue(), handler, respect_handler_level=True)
    listener.start()
    atexit.register(listener.stop)
    return logging.handlers.QueueHandler(listener.queue)


def program(plan):
    log = logging.getLogger("job")
    if plan["way"] == "dictConfig":
        logging.config.dictConfig(README_CONFIG)
    elif plan["way"] == "configure first":
        rankfilter.configure(log_dir="logs")
    logging.root.setLevel(logging.INFO)
    log.propagate = plan["propagates"]
    for number, handler in enumerate(plan["handlers"]):
        (logging.root if handler["on root"] else log).addHandler(make_handler(number, handler))
    if plan["way"] == "configure last":
        rankfilter.configure(log_dir="logs")
    for call in plan["calls"]:
        try:
            raise OSError(call["error"])
        except OSError:
            log.log(call["level"], "%s", call["message"], exc_info=bool(call["error"]), extra=call["fields"])


for name in ("configure", "RankFilter", "JsonFormatter", "RankFileHandler"):
    getattr(rankfilter, name)  # Importing changes nothing, and is quicker before the fork.
for line in sys.stdin:
    if pid := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        continue
    plan = json.loads(line)
    os.chdir(plan["folder"])
    os.environ.update(RANK=str(plan["rank"]), WORLD_SIZE="2")
    for descriptor, name in [(0, os.devnull), (1, "stdout"), (2, "stderr")]:
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
    atexit.register(lambda: Path("seen.json").write_text(json.dumps(seen)))
    program(plan)
    break
