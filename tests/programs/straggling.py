"""Short jobs in which one rank is 50 ms late at each step, or none is. Each has a folder of logs."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import rankfilter

STEPS = 15
dist.init_process_group("gloo")
rank = dist.get_rank()
pair, across = (dist.new_subgroups_by_enumeration(x)[0] for x in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
everyone = [dist.new_group() for _ in range(3)]
layers = [nn.Linear(64, 64) for _ in range(6)]
ddp = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=0.02)
with_buffers = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)))
JOBS = {
    "plain": lambda: dist.all_reduce(torch.ones(1000)),
    "buckets": lambda: ddp(torch.ones(4, 64)).sum().backward(),
    "buffers": lambda: with_buffers(torch.ones(4, 64)).sum().backward(),
    "overlap": lambda: [w.wait() for w in [dist.all_reduce(torch.ones(8), group=g, async_op=True) for g in everyone]],
    "subgroups": lambda: [dist.all_reduce(torch.ones(8), group=group) for group in (pair, across)],
}

for (name, step), slow in itertools.product(JOBS.items(), sys.argv[1:]):
    step(), step()
    rankfilter.configure(log_dir=f"{name}-{slow}")
    dist.barrier()
    with rankfilter.comms.profile():
        for _ in range(STEPS):
            time.sleep(0.01 + 0.05 * (str(rank) == slow))
            step()
