"""A job in which rank 2 gets stuck at step 5, in the way that its argument names, until the file `go` exists."""

import logging
import os
import sys
import time

import torch
import torch.distributed as dist

import rankfilter

rankfilter.configure(log_dir="logs")
log = logging.getLogger("train")
dist.init_process_group("gloo")
rank, way = dist.get_rank(), sys.argv[1]


def wait_for_go():
    while not os.path.exists("go"):
        time.sleep(0.05)


def read_sample(batch):
    if way == "loader" and rank == 2 and batch == [5]:
        wait_for_go()


for step, _ in enumerate(torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=read_sample)):
    if step == 5 and way == "run_once":
        rankfilter.run_once(wait_for_go, rank=2)
    dist.all_reduce(torch.ones(1))
    log.info("step %d done", step)
    if step == 1 and rank == 3:
        log.warning("disk 95% full")
dist.destroy_process_group()
