"""Two ranks that log a loss in each step. The arguments say where the job begins, and how it ends."""

import argparse
import datetime
import logging
import os
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
for name, default in {"--lr": 0.1, "--first": 1, "--crash-at": 0, "--hang-at": 0, "--timeout": 600}.items():
    parser.add_argument(name, type=type(default), default=default)
parser.add_argument("--wait-for", help="a file, until whose making the job stays in its first step")
args, log = parser.parse_args(), logging.getLogger("train")

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    dist.init_process_group("gloo")
else:  # After a restart, gloo can hang on the last launch's addresses in torchrun's store.
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)
group = dist.new_group(timeout=datetime.timedelta(seconds=args.timeout))
weight = torch.ones(1)
for step in range(args.first, 61):
    dist.all_reduce(torch.ones(1), group=group)
    weight *= 1 - (args.lr if step >= 10 else 0.01)  # The warm-up is the same for each rate.
    log.info("step %d loss %.6f", step, weight + dist.get_rank())
    while args.wait_for and not os.path.exists(args.wait_for):
        time.sleep(0.1)
    if dist.get_rank() == 1 and step == args.crash_at:
        raise KeyError("no such sample")
    if dist.get_rank() == 1 and step == args.hang_at:
        time.sleep(600)
dist.destroy_process_group()
