"""What the reading commands cost, in CPU time and peak memory, beside a bare orjson.loads loop.

python benchmarks/read_speed.py [LINES_PER_FILE]

64 files; half the lines are the same on all ranks, and half differ in a number. lnav is shown if it is installed.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson

RANKS, ROUNDS = 64, 3
BARE = """
import glob, orjson
for name in glob.glob("logs/*"):
    for line in open(name, "rb"):
        orjson.loads(line)
"""
DUCKDB = """
import duckdb
duckdb.sql('''COPY (SELECT min(timestamp) AS t, any_value(message), list(rank) FROM read_json('logs/*')
              GROUP BY dedup_key ORDER BY t) TO '/dev/null' ''')
"""


def write_files(lines):
    Path("logs").mkdir()
    numbers = random.Random(0)
    for rank in range(RANKS):
        who = {"rank": rank, "local_rank": rank % 8, "world_size": RANKS, "role": "default", "node": f"n{rank // 8}"}
        with open(f"logs/default-{rank}.jsonl", "wb") as file:
            for line in range(lines):
                moment = 1767605400 + line / 10 + numbers.random() / 100
                stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment)) + f".{int(moment % 1 * 1e6):06d}Z"
                message = f"step {line // 2} " + (f"loss {numbers.random():.6f}" if line % 2 else "begins")
                record = {"timestamp": stamp, "level": "INFO", "logger": "train", "message": message, **who}
                key = f"{hash(message) % 2**64:016x}-1"
                record |= {"pid": 1000 + rank, "run_id": "91842", "seq": line + 1, "dedup_key": key}
                file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def measure(command, rounds):
    """The least CPU time, and the peak memory in MB."""
    results = []
    for _ in range(rounds):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "HOME": os.getcwd()})
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{command} failed")
        results.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3))
    return min(results)


def main(lines):
    write_files(lines)
    ours = [sys.executable, "-m", "rankfilter"]
    rows = {
        "orjson.loads loop": ([sys.executable, "-c", BARE], ""),
        "merge --json": ([*ours, "merge", "--json", "logs"], "goal 8"),
        "merge --json --exact": ([*ours, "merge", "--json", "--exact", "logs"], "goal 5"),
        "why": ([*ours, "why", "logs"], "goal 1.5"),
        "DuckDB, by dedup_key": ([sys.executable, "-c", DUCKDB], ""),
        **({"lnav, without folding": (["lnav", "-n", "logs"], "")} if shutil.which("lnav") else {}),
    }
    bare = None
    for title, (command, goal) in rows.items():
        seconds, memory = measure(command, ROUNDS if lines <= 20_000 and (goal or not bare) else 1)
        bare = bare or seconds
        print(f"{title:<24}{seconds:7.1f} s {seconds / bare:6.1f} times {memory:6.0f} MB  {goal}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
