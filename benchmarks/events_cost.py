"""How fast `checksum` is beside SHA-256, and what a call of `Analyzer.check` costs late in a job beside early.

python benchmarks/events_cost.py
"""

import hashlib
import logging
import os
import resource
import statistics
import tempfile
import time
import timeit

import torch

import rankfilter
from rankfilter import events


def do_step(folder, analyzer, step):
    """One process stands in for 4 replicas with 100 tensors each. Returns the CPU time of the check."""
    rankfilter.configure(log_dir=folder, level=logging.WARNING)
    for replica in range(4):
        events.emit(events.WeightChecksum(step, {f"layer.{n}": f"{step:08x}" for n in range(100)}, replica=replica))
    events.emit(events.StepEnd(step, dict.fromkeys(range(4), "ok")))
    start = time.process_time()
    analyzer.check(strict=True)
    return time.process_time() - start


def analyzer_cost():
    """A job at step 100 and one at step 10,000 take turns."""
    jobs = [(folder, events.Analyzer(folder), steps) for folder, steps in (("young", 100), ("old", 10_000))]
    for folder, analyzer, steps in jobs:
        for step in range(steps):
            do_step(folder, analyzer, step)
            if step + 1 in (1_000, 10_000):
                print(f"{step + 1:>6,} steps: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
    rounds = [[do_step(folder, analyzer, steps + turn) for folder, analyzer, steps in jobs] for turn in range(100)]
    young, old = map(statistics.median, zip(*rounds, strict=True))
    print(f"check after 10,000 steps: {old * 1e3:.2f} ms, {old / young:.2f} times that after 100")


def checksum_speed():
    torch.set_num_threads(1)
    state = {f"layer.{n}": torch.randn(4096, 4096).bfloat16() for n in range(8)}
    size = sum(tensor.nbytes for tensor in state.values()) / 1e9
    works = {
        "SHA-256": lambda: [hashlib.sha256(tensor.view(torch.uint8).numpy()) for tensor in state.values()],
        "checksum": lambda: events.checksum(state),
        "checksum, transposed": lambda: events.checksum({name: tensor.T for name, tensor in state.items()}),
    }
    speeds = {title: size / min(timeit.repeat(work, number=1, repeat=3)) for title, work in works.items()}
    for title, speed in speeds.items():
        print(f"{title:<22}{speed:5.2f} GB/s, {speed / speeds['SHA-256']:.1f} times")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        analyzer_cost()
    checksum_speed()
