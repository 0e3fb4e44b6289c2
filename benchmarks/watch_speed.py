"""What it costs to watch a job of 1,024 ranks: `merge --follow` at 10,000 lines a second, `status`, and windows.

python benchmarks/watch_speed.py [SECONDS_TO_FOLLOW]
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import orjson
import psutil

from rankfilter.read.record import seconds

from synthetic import RANKS, append, bare_parse, line, step_line

LINES_A_SECOND, OLD_STEPS = 10_000, 2_000
RANKFILTER = [sys.executable, "-m", "rankfilter"]


def write_history(folder, steps):
    start = time.time() - steps
    for rank in range(RANKS):
        note = line(rank, 1, start, "rank started", "rankfilter", lifecycle="start")
        append(folder, rank, note + b"".join(step_line(rank, step, start + step) for step in range(steps)))


def cpu_time(*arguments):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*RANKFILTER, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def follow(folder, duration):
    delays, folded = [], []
    process = psutil.Popen([*RANKFILTER, "merge", "--follow", "--json", "--tail", "1", folder], stdout=subprocess.PIPE)
    process.stdout.readline()

    def read():
        for event in map(orjson.loads, process.stdout):
            delays.append(time.time() - seconds(event["timestamp"]))
            folded.append(len(event["ranks"]))

    threading.Thread(target=read, daemon=True).start()
    began, cpu, memory = time.time(), sum(process.cpu_times()[:2]), []
    steps = duration * LINES_A_SECOND // RANKS
    for step in range(steps):
        time.sleep(max(0, began + step * RANKS / LINES_A_SECOND - time.time()))
        for rank in range(RANKS):
            append(folder, rank, step_line(rank, OLD_STEPS + step, time.time()))
        if step in (steps // 4, steps - 1):
            memory.append(process.memory_info().rss >> 20)
    share = (sum(process.cpu_times()[:2]) - cpu) / (time.time() - began)
    time.sleep(4)
    process.kill()
    print(f"--follow: {share:.0%} of a core; {sum(folded):,} of {steps * RANKS:,} lines in {len(folded)} events")
    print(f"  delay {statistics.median(delays):.1f} s, at most {max(delays):.1f} s")
    print(f"  memory {memory[0]} MB after a quarter of the time, {memory[1]} MB at the end")


for steps in (OLD_STEPS // 10, OLD_STEPS):
    with tempfile.TemporaryDirectory() as folder:
        write_history(folder, steps)
        peer = bare_parse(folder)
        print(f"{RANKS * steps:,} lines; a bare parse takes {peer:.1f} s")
        for arguments in (["status"], ["merge", "--tail", "10"], ["merge", "--since", "1m"]):
            own = min(cpu_time(*arguments, folder) for _ in range(3))
            print(f"  {' '.join(arguments):18} {own:.1f} s, {own / peer:.2f} times that")
        if steps == OLD_STEPS:
            follow(folder, int(sys.argv[1]) if sys.argv[1:] else 120)
