"""What the collectives profiler costs, beside the same job without it.

torchrun --nproc-per-node 2 benchmarks/comms_cost.py [CALLS_FOR_MEMORY]

It uses NCCL if there are GPUs, one for each rank, and otherwise gloo.
"""

import contextlib
import os
import resource
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import rankfilter

ON_GPU = torch.cuda.is_available()


def measure(step, repeats, rounds, clock):
    """The time of a step without the profiler, and what that adds: medians over rounds that take turns."""
    times = {False: [], True: []}
    for on in (False, True) * rounds:
        with rankfilter.comms.profile() if on else contextlib.nullcontext() as profiler:
            step()
            start = clock()
            for _ in range(repeats):
                step()
            if ON_GPU:
                torch.cuda.synchronize()
            if on:
                profiler.summary()  # Counting and writing are part of the cost.
            times[on].append((clock() - start) / repeats)
    return statistics.median(times[False]), statistics.median(b - a for a, b in zip(*times.values(), strict=True))


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(calls):
    one = torch.ones(1)
    for title, step in {
        "all_reduce": lambda: dist.all_reduce(one),
        "async all_reduce": lambda: dist.all_reduce(one, async_op=True).wait(),
    }.items():
        off, more = measure(step, 500, 30, time.process_time)
        say(f"{title:<18}{off * 1e6:6.0f} us of CPU, and {more * 1e6:.0f} more: {1 + more / off:.2f} times")

    with rankfilter.comms.profile():
        for quarter in range(1, 5):
            for _ in range(calls // 4):
                dist.all_reduce(one)
            say(f"{quarter * calls // 4:>9,} calls: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.1f} MB")

    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), bucket_cap_mb=2
    )
    batch = torch.ones(320, 512)
    off, more = measure(lambda: model(batch).sum().backward(), 2, 300, time.perf_counter)
    say(f"{'DDP step':<18}{off * 1e3:6.1f} ms, and {more / off:.1%} more")


if __name__ == "__main__":
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    with tempfile.TemporaryDirectory() as folder:
        rankfilter.configure(log_dir=folder)
        main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
    dist.destroy_process_group()
