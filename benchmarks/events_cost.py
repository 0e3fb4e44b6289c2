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


def analyzer_cost():
    """One process stands in for 4 replicas with 100 tensors each, and checks after each step."""
    rankfilter.configure(log_dir="logs", level=logging.WARNING)
    analyzer, times, early = events.Analyzer("logs"), [], None
    for step in range(1, 10_001):
        for replica in range(4):
            events.emit(events.WeightChecksum(step, {f"layer.{n}": f"{step:08x}" for n in range(100)}, replica=replica))
        events.emit(events.StepEnd(step, dict.fromkeys(range(4), "ok")))
        start = time.process_time()
        analyzer.check(strict=True)
        times.append(time.process_time() - start)
        if step in (100, 1_000, 10_000):
            now, memory = statistics.median(times[-50:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            early = early or now
            print(f"check at step {step:>6,}: {now * 1e3:.2f} ms, {now / early:.2f} times that at 100; {memory:.0f} MB")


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
