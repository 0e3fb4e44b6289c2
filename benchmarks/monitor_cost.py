"""What the monitor costs a healthy rank that logs nothing, beside the same rank with `stacks=False`.

    python benchmarks/monitor_cost.py [SECONDS]

The two ranks of each row run at the same time, for 180 seconds unless you say otherwise.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

RANK = """
import json, logging, os, sys, time, rankfilter, torch, torch.distributed as dist
work, seconds, is_watched = sys.argv[1], float(sys.argv[2]), sys.argv[3] == "True"
logging.root.addHandler(rankfilter.RankFileHandler("logs/{rank}.jsonl", stacks=is_watched))
logging.warning("the file is open")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
groups = [dist.new_group([0]) for _ in range(7)]
writes = []
sys.addaudithook(lambda event, args: event == "os.rename" and writes.append(os.path.getsize(args[0])))

def step(depth):
    if depth:
        return step(depth - 1)
    if work == "collectives":
        dist.all_reduce(torch.ones(1))
    time.sleep(0.5 if work == "collectives" else seconds)

def others_time():
    return time.process_time() - time.thread_time()

began, before = time.monotonic(), others_time()
while time.monotonic() - began < seconds:
    step(30)
print(json.dumps({"share": (others_time() - before) / seconds, "writes": writes}))
"""
EXIT = (
    "import logging, time, rankfilter; logging.root.addHandler(rankfilter.RankFileHandler('{rank}.jsonl', stacks=%s))"
)
EXIT += "; logging.warning('hello'), time.sleep(0.1), print(time.time(), flush=True)"
ENV = {**os.environ, "RANK": "0", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def start(folder, *arguments):
    os.makedirs(folder, exist_ok=True)
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=ENV, stdout=subprocess.PIPE)


def time_to_exit(is_watched):
    last_line = start("exit", EXIT % is_watched).communicate()[0]
    return time.time() - float(last_line)


def main(seconds):
    rows = {
        work: [start(f"{work}-{is_watched}", RANK, work, seconds, is_watched) for is_watched in (True, False)]
        for work in ("collectives", "one long wait")
    }
    print(f"{'the rank does':<16}{'share of a core':>16}{'writes a minute':>17}{'largest':>10}")
    for work, pair in rows.items():
        watched, alone = (json.loads(process.communicate()[0]) for process in pair)
        share, writes = watched["share"] - alone["share"], watched["writes"]
        print(f"{work:<16}{share:>16.3%}{len(writes) / seconds * 60:>17.1f}{max(writes, default=0):>8} B")
    watched, alone = map(min, zip(*((time_to_exit(True), time_to_exit(False)) for _ in range(20)), strict=True))
    print(f"From the last line to the exit: {watched * 1e3:.1f} ms, or {watched / alone:.2f} times as long as without")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        main(float(sys.argv[1]) if sys.argv[1:] else 180.0)
