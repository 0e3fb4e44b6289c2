"""Two roles in one job. Every producer keeps its console, and only the first trainer builds the tracker.

Start these together; on one machine they make two nodes:

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 2 --role producer examples/roles.py &
    torchrun --nnodes 2 --node-rank 1 --nproc-per-node 2 --role trainer examples/roles.py
"""

import logging
from pathlib import Path

import torch
import torch.distributed as dist
from evaluate import OUT, CsvTracker

import rankfilter

log = logging.getLogger("job")

if __name__ == "__main__":
    rankfilter.configure(Path(__file__).with_name("roles.yaml"))
    dist.init_process_group("gloo")
    me = rankfilter.whoami()
    tracker = rankfilter.tracker(lambda: CsvTracker(OUT / f"metrics-of-rank-{me.rank}.csv"), roles=["trainer"])

    for step in range(2):
        samples = torch.tensor(16 if me.role == "producer" else 0)
        if me.role == "producer":
            log.info("step %d: made %d samples", step, samples)
        dist.all_reduce(samples)
        if me.role == "trainer":
            log.info("step %d: trained on %d samples", step, samples)
        tracker.log("samples", samples.item(), step)

    tracker.close()
    dist.destroy_process_group()
