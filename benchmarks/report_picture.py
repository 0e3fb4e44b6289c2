"""Makes docs/report.png, and screenshots of a healthy job, a NaN and a hang in both themes. It needs Chromium.

python benchmarks/report_picture.py [FOLDER_FOR_THE_SCREENSHOTS]

The jobs are made up, with 64 ranks each.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from synthetic import append, line

RANKS, START = 64, 1767605400
PICTURE = Path(__file__).resolve().parent.parent / "docs/report.png"
FRAMES = "".join(
    f'  File "train.py", line {40 + 9 * n}, in {name}\n    ...\n'
    for n, name in enumerate(["<module>", "train", "step"])
)


def write_rank(folder, rank, case, chance):
    lines, now = [], START

    def say(message, logger="train", **fields):
        lines.append(
            line(rank, len(lines) + 1, now + chance.random() / 100, message, logger, world_size=RANKS, **fields)
        )

    say("rank started", "rankfilter", lifecycle="start")
    for step in range(1, 201 if case == "healthy" else 151):
        now += 2 + (case == "hang" and rank == 19) * (step > 90) * 1.5
        is_bad = case == "nan" and step >= (140 if rank == 19 else 141)
        drift = 0.004 * max(0, step - 100) ** 1.5 * (case == "nan" and rank == 19)
        loss, norm = 6 / step**0.3 + chance.gauss(0, 0.08) + drift, 1 + 3 / step + chance.gauss(0, 0.05) + 4 * drift
        say("step done", step=step, loss="NaN" if is_bad else loss, grad_norm="NaN" if is_bad else norm)
    if case == "healthy":
        say("rank ended", "rankfilter", lifecycle="end", outcome="exit")
    elif case == "nan" or rank != 19:
        now += 1 if case == "nan" else 600
        kind, text = (
            ("ValueError", "loss is nan")
            if case == "nan"
            else ("RuntimeError", "Timed out waiting 600000ms for recv operation")
        )
        trace = f"Traceback (most recent call last):\n{FRAMES}{kind}: {text}"
        say(
            f"uncaught {kind}: {text}",
            "py.exceptions",
            level="CRITICAL",
            exc_type=kind,
            exc_message=text,
            exc_info=trace,
        )
        say(f"rank ended with {kind}", "rankfilter", lifecycle="end", outcome="exception", cause=f"{kind}: {text}")
    else:
        Path(folder, "default-19.stacks").write_text(
            'Stack (most recent call first):\n  File "data.py", line 12 in read\n'
        )
    append(folder, rank, b"".join(lines))


def main(screenshots):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        for case in ("healthy", "nan", "hang"):
            shutil.rmtree("logs", ignore_errors=True)
            os.mkdir("logs")
            for rank in range(RANKS):
                write_rank("logs", rank, case, random.Random(rank))
            subprocess.run([sys.executable, "-m", "rankfilter", "report", "logs", "-o", "job.html"], check=True)
            for scheme in ("light", "dark"):
                page = browser.new_page(color_scheme=scheme, viewport={"width": 1180, "height": 1300})
                page.goto(Path("job.html").resolve().as_uri())
                if (case, scheme) == ("nan", "light"):
                    page.screenshot(path=PICTURE)
                page.evaluate("log.scrollTop = log.scrollHeight")
                page.screenshot(path=screenshots / f"{case}-{scheme}.png", full_page=True)


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
    os.chdir(scratch)
    main(folder)
