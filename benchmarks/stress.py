"""Everything at once: 16 ranks on one console, threads, forked workers, ranks killed at random, and disks that fill.

python benchmarks/stress.py [RECORDS]

It fails unless every record that was logged is in a file, once, or is counted in a diagnostic. A disk is made full by
a limit on the size of files: for two ranks until the end, and for two only for a while.
"""

import collections
import json
import logging
import mmap
import multiprocessing
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

RANKS, WRITERS, PATIENCE = 16, 4, 600
FULL, FULL_FOR_A_WHILE = (0, 5), (6, 7)


def tallies():
    """For each writer, how many of its logging calls have returned. It outlives a rank that is killed."""
    with open("tallies", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def write(rank, writer, count):
    log, done = logging.getLogger("job"), tallies()
    for number in range(count):
        if number == count // 2 and rank in FULL_FOR_A_WHILE:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        log.log(logging.INFO if number % 100 else logging.ERROR, "writer %d record %d", writer, number)
        done[rank * WRITERS + writer] += 1


def be_a_rank(rank, count):
    if rank in FULL + FULL_FOR_A_WHILE:
        resource.setrlimit(resource.RLIMIT_FSIZE, (count * 100, resource.RLIM_INFINITY))
    kinds = [threading.Thread, multiprocessing.get_context("fork").Process] * (WRITERS // 2)
    writers = [kind(target=write, args=(rank, writer, count)) for writer, kind in enumerate(kinds)]
    for writer in writers:  # So a fork comes while a thread is logging.
        writer.start()
    for writer in writers:
        writer.join()


def run_job(count):
    """Returns the console's text, and the ranks that were killed."""
    Path("tallies").write_bytes(bytes(8 * RANKS * WRITERS))
    done, chance, (reader, console) = tallies(), random.Random(0), os.pipe()
    command = [sys.executable, "-m", "rankfilter", "run", "--", sys.executable, __file__, "rank", str(count)]
    environments = [{**os.environ, "RANK": str(rank), "WORLD_SIZE": str(RANKS)} for rank in range(RANKS)]
    ranks = [subprocess.Popen(command, env=env, stderr=console, start_new_session=True) for env in environments]
    os.close(console)
    with open("console", "wb") as file, subprocess.Popen(["cat"], stdin=reader, stdout=file):
        doomed = {rank: chance.randrange(1, count * 2) for rank in chance.sample(range(8, RANKS), 4)}
        waiting, deadline = dict(doomed), time.monotonic() + PATIENCE
        while running := [rank for rank, process in enumerate(ranks) if process.poll() is None]:
            for rank in running:
                logged = sum(done[rank * WRITERS : (rank + 1) * WRITERS])
                if logged >= waiting.get(rank, float("inf")) or time.monotonic() > deadline:
                    os.killpg(ranks[rank].pid, signal.SIGKILL)
                    waiting.pop(rank, None)
            time.sleep(0.005)
    assert time.monotonic() < deadline, "a rank hung"
    killed = {rank for rank, process in enumerate(ranks) if process.returncode}
    assert killed and killed <= doomed.keys(), f"ranks {killed} failed"
    return Path("console").read_text(), killed


def main(records):
    console, killed = run_job(records // RANKS // WRITERS)
    found, counted = collections.defaultdict(list), collections.Counter()
    for lost, rank in re.findall(r"rankfilter: (\d+) records could not be written to .*-(\d+)\.jsonl", console):
        counted[int(rank)] += int(lost)
    assert all(line.startswith("rankfilter: ") or json.loads(line) for line in console.splitlines())
    command = [sys.executable, "-m", "rankfilter", "merge", "--exact", "--json", "logs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as merge:
        for event in map(json.loads, merge.stdout):
            for rank in event["ranks"]:
                counted[rank] += event.get("fields", {}).get("lost", 0)
                found[rank] += [event["message"]] * (event["logger"] == "job")
    done = tallies()
    for rank in range(RANKS):
        logged, kept = sum(done[rank * WRITERS : (rank + 1) * WRITERS]), len(found[rank])
        assert kept == len(set(found[rank])), f"rank {rank} has a record twice"
        # A kill may come between a write and its tally, and a record that lacks only its newline is counted yet reads.
        spare = WRITERS if rank in killed else WRITERS * bool(counted[rank])
        assert logged <= kept + counted[rank] <= logged + spare, f"rank {rank}: {logged=}, {kept=}, {counted[rank]=}"
        assert bool(counted[rank]) == (rank in FULL + FULL_FOR_A_WHILE)
    print(f"{sum(done):,} logged, {sum(map(len, found.values())):,} in files, {counted.total():,} counted as lost")


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        be_a_rank(int(os.environ["RANK"]), int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            main(int(sys.argv[1]) if sys.argv[1:] else 1_250_000)
