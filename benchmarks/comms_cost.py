"""What the collectives profiler costs, beside the same job without it.

torchrun --nproc-per-node 2 benchmarks/comms_cost.py

It uses NCCL if there are GPUs, one for each rank, and otherwise gloo.
"""

import argparse
import contextlib
import math
import os
import statistics
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn

import rankfilter

ON_GPU = torch.cuda.is_available()
ROUND_SECONDS = 1.0  # The profiler writes its timings about this often, so a round pays for one write.


def profiled(on):
    return rankfilter.comms.profile() if on else contextlib.nullcontext()


def repeat(step, times):
    for _ in range(times):
        step()
    if ON_GPU:
        torch.cuda.synchronize()


def steps_in_a_round(step):
    """The same number on every rank."""
    repeat(step, 5)
    start = time.perf_counter()
    repeat(step, 20)
    steps = torch.tensor(math.ceil(20 * ROUND_SECONDS / (time.perf_counter() - start)))
    dist.broadcast(steps, 0)
    return int(steps)


def measure(step, rounds, clock):
    """The time of a step without the profiler, and what that adds: medians over rounds that take turns."""
    steps, times = steps_in_a_round(step), {False: [], True: []}
    for on in (False, True) * rounds:
        with profiled(on) as profiler:
            repeat(step, 1)
            start = clock()
            repeat(step, steps)
            if on:
                profiler.summary()  # It counts and writes what the profiler's thread hasn't yet.
            times[on].append((clock() - start) / steps)
    return statistics.median(times[False]), statistics.median(b - a for a, b in zip(*times.values(), strict=True))


def memory_by_quarter(step, calls):
    """The process's megabytes after each quarter of the calls."""
    sizes = []
    for _ in range(4):
        repeat(step, calls // 4)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(calls, rounds):
    one = torch.ones(1)
    for title, step in {
        "all_reduce": lambda: dist.all_reduce(one),
        "async all_reduce": lambda: dist.all_reduce(one, async_op=True).wait(),
    }.items():
        off, more = measure(step, rounds, time.process_time)
        say(f"{title:<18}{off * 1e6:6.0f} us of CPU, and {more * 1e6:.0f} more: {1 + more / off:.2f} times")

    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), bucket_cap_mb=2
    )
    batch = torch.ones(320, 512)
    off, more = measure(lambda: model(batch).sum().backward(), rounds, time.perf_counter)
    say(f"{'DDP step':<18}{off * 1e3:6.1f} ms, and {more / off:.1%} more")

    for on in (False, True):  # The backend's own memory may grow too.
        with profiled(on):
            sizes = ", ".join(f"{size:.1f}" for size in memory_by_quarter(lambda: dist.all_reduce(one), calls))
        say(f"MB after each {calls // 4:,} calls, {'with' if on else 'without'} the profiler: {sizes}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="?", type=int, default=200_000, help="how many calls to watch the memory over")
    parser.add_argument("--rounds", type=int, default=20, help="how many, with the profiler and without")
    arguments = parser.parse_args()
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    with tempfile.TemporaryDirectory() as folder:
        rankfilter.configure(log_dir=folder)
        main(arguments.calls, arguments.rounds)
    dist.destroy_process_group()
