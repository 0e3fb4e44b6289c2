"""`launches` and `why --launch last` on a folder of many launches of 64 ranks, beside a bare parse of the same files.

python benchmarks/launches_speed.py [launches ...]
"""

import os
import subprocess
import sys
import tempfile

from synthetic import append, bare_parse, line

RANKS, STEPS, STEPS_BETWEEN_CHECKPOINTS = 64, 30, 20
SETUP = {"command": ["train.py", "--lr", "0.1"], "python": "3.12.1", "torch": "2.13.0", "NCCL_DEBUG": "WARN"}


def life(launch, rank):
    """Each launch resumes from a checkpoint. Every other one then fails on some rank, and the last one does."""
    began, first = 1767605400 + 100 * launch, STEPS_BETWEEN_CHECKPOINTS * launch
    who = {"world_size": RANKS, "pid": 10_000 + launch * RANKS + rank, "run_id": str(5000 + launch)}
    marks = {"rendezvous": "gpu-0:29500", "node_rank": rank // 8, "agent": f"{launch}-{rank // 8}", "attempt": 0}
    start = {"lifecycle": "start", "signals": "none", "launch": marks, "setup": SETUP}
    lines = [line(rank, 1, began, "rank started", "rankfilter", **who, **start)]
    lines += [
        line(rank, 2 + n, began + 1 + n, f"step {first + n} loss {2 + rank / 9973:.4f}", **who) for n in range(STEPS)
    ]
    end = {"outcome": "exit", "status": 0}
    if launch % 2:
        cause = "KeyError: 7" if rank == launch % RANKS else "RuntimeError: Connection closed by peer"
        end = {"outcome": "exception", "status": 1, "cause": cause}
    lines.append(line(rank, 99, began + 1 + STEPS, "rank ended", "rankfilter", **who, lifecycle="end", **end))
    return b"".join(lines)


def measured(*arguments):
    """The seconds of CPU, and the most memory in MB."""
    process = subprocess.Popen([sys.executable, "-m", "rankfilter", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


for count in map(int, sys.argv[1:] or (100, 300, 1000)):
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            append(folder, rank, b"".join(life(launch, rank) for launch in range(count)))
        bare = bare_parse(folder)
        print(f"{count} launches, {count * RANKS * (STEPS + 2):,} lines; a bare parse takes {bare:.2f} s")
        for command in (["launches"], ["why", "--launch", "last"], ["why", "--launch", "1"], ["status"]):
            seconds, megabytes = measured(*command, folder)
            print(f"  {' '.join(command):20}{seconds:6.2f} s, {seconds / bare:5.1f} times that, {megabytes:.0f} MB")
