"""How large the report of a large job is, and how soon Chromium shows it, beside a page with nothing in it.

python benchmarks/report_size.py [FOLDER]

Two jobs are made up, each of 1,024 ranks and a million lines. In both, a node falls silent and one rank logs an error.
In the first, every line gives a step and that rank's loss. In the second, half of the lines don't fold, and there are
timings of collectives. With FOLDER, the second page and its screenshots stay there.
"""

import datetime
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson
from playwright.sync_api import sync_playwright

from synthetic import bare_parse

RANKS, LINES = 1024, 980
WORDS = ["alpha", "bravo", "delta", "echo", "kilo", "lima", "oscar", "romeo", "tango", "zulu"]


def write_rank(rank, file, chance, all_fold):
    steps = LINES if all_fold else LINES // 2
    who = {"rank": rank, "local_rank": rank % 8, "world_size": RANKS, "role": "default", "node": f"gpu-{rank // 8}"}

    def say(second, message, level="INFO", logger="train", **fields):
        moment = datetime.datetime(2026, 1, 5, 9, 30) + datetime.timedelta(seconds=second + chance.random() / 100)
        said = {"timestamp": f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z", "level": level, "logger": logger, "message": message}
        stamps = {"pid": 1000 + rank, "run_id": "91842", "seq": file.tell() + 1, "dedup_key": "0-1"}
        file.write(orjson.dumps({**said, **who, **stamps, **fields}, option=orjson.OPT_APPEND_NEWLINE))

    say(0, "rank started", logger="rankfilter", lifecycle="start")
    calls = [[0, step, step * 4_000_000, 20_000 if rank == 700 else 420_000, None, 0] for step in range(1, 100)]
    if not all_fold:
        timings = {"kinds": [["all_reduce", 1 << 28, "0", "0-1023"]], "calls": calls}
        say(1, "timings", logger="rankfilter.comms", comms=timings)
    for step in range(1, steps):
        say(4 * step, f"step {step} loss {3 / step**0.2 + chance.random() / 50:.3f}")
        if not all_fold:
            say(4 * step + 1, f"read shard {'-'.join(chance.choices(WORDS, k=7))}", "DEBUG", "data")
        if (rank, step) == (130, 200):
            say(4 * step + 2, "cannot read a batch; using the last one again", "ERROR")
    if rank // 8 != 41:
        error = {"exc_type": "DistBackendError", "exc_message": "Watchdog caught collective operation timeout"}
        say(4 * steps + 600, "uncaught DistBackendError", "CRITICAL", "py.exceptions", **error)


def measure(all_fold):
    Path("logs").mkdir(exist_ok=True)
    chance = random.Random(0)
    for rank in range(RANKS):
        Path(f"logs/default-{rank}.stacks").touch()
        with open(f"logs/default-{rank}.jsonl", "wb") as file:
            write_rank(rank, file, chance, all_fold)
    peer, before = bare_parse("logs"), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "rankfilter", "report", "logs", "-o", "job.html"], check=True)
    own, peer = sum(os.times()[2:4]) - before, (peer + bare_parse("logs")) / 2
    print(f"written in {own:.0f} s, {own / peer:.1f} times a bare parse: {os.path.getsize('job.html') / 1e6:.1f} MB")
    Path("empty.html").write_text("<p id=status>nothing")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        times = {}
        for name, scheme in (("empty", "light"), ("job", "dark"), ("job", "light")):
            page = browser.new_page(color_scheme=scheme, viewport={"width": 1180, "height": 1000})
            start = time.perf_counter()
            page.goto(Path(f"{name}.html").resolve().as_uri())
            page.screenshot(path=f"{name}-{scheme}.png")
            times[name] = max(times.get(name, 0), time.perf_counter() - start)
    print(f"drawn in {times['job']:.2f} s: {times['job'] / times['empty']:.1f} times an empty page")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(sys.argv[1] if sys.argv[1:] else folder)
        measure(all_fold=True)
        measure(all_fold=False)
