"""What `why` takes on large input, on one core and on all. It needs Linux, and twice the size in temporary files.

python benchmarks/large_input.py [MEGABYTES]

The input is that of read_speed.py, repeated to the size (500 MB by default). Here each rank file has a start note.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import orjson
from read_speed import BARE, OURS, cost, write_files


def repeat(path, times, head=b""):
    """It holds little at a time, since a command's peak memory counts from that of the process which starts it."""
    with open(path.rename("once"), "rb") as once, open(path, "wb") as file:
        file.write(head)
        for _ in range(times):
            once.seek(0)
            shutil.copyfileobj(once, file)


def start_note_of(path):
    with open(path, "rb") as file:
        note = orjson.loads(file.readline()) | {"logger": "rankfilter", "lifecycle": "start"}
    return orjson.dumps(note, option=orjson.OPT_APPEND_NEWLINE)


def main(size):
    write_files(6_000)
    console, rank_files = Path("console"), list(Path("logs").iterdir())
    repeats = {"console": round(size / console.stat().st_size)}
    repeats["logs"] = round(size / sum(path.stat().st_size for path in rank_files))
    repeat(console, repeats["console"])
    for path in rank_files:
        repeat(path, repeats["logs"], start_note_of(path))
    everywhere = os.sched_getaffinity(0)
    for name, times in repeats.items():
        for cores in ({min(everywhere)}, everywhere):
            os.sched_setaffinity(0, cores)
            bare = cost([sys.executable, "-c", BARE])[0] * times / repeats["logs"]  # For as many lines.
            began = time.perf_counter()
            seconds, memory = cost([*OURS, "why", name])
            wall = time.perf_counter() - began
            print(f"{name:<8}{len(cores):3} cores {wall:6.1f} s {seconds / bare:5.1f} times {memory:5.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(1e6 * float(sys.argv[1] if sys.argv[1:] else 500))
