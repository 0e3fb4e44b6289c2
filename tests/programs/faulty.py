"""A job that breaks in the way that its argument names. Rank 2 is at fault, where one rank is."""

import contextlib
import ctypes
import datetime
import logging
import os
import resource
import signal
import sys
import time

import torch
import torch.distributed as dist

fault, rank = sys.argv[1], int(os.environ["RANK"])
log = logging.getLogger("train")
first_launch = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def break_down():
    if fault in ("exception", "slow clean-up", "same on all") or (fault == "restart" and first_launch):
        raise ValueError(f"bad batch on rank {rank}")
    if fault == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit 3":
        sys.exit(3)
    if fault == "asleep":
        time.sleep(600)
    if fault == "healthy":
        log.error("failed to read a batch; using the last one", exc_info=OSError("corrupt"))


def train():
    for step in range(4):
        if step == 2 and (rank == 2 or fault == "same on all"):
            break_down()
        dist.all_reduce(torch.ones(1))
        log.info("step %d done", step)


if fault == "before init" and rank == 2:
    raise ValueError("bad batch size")
# A store of its own for each launch: after a restart, gloo can hang on the last one's addresses.
dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{first_launch}", rank=rank, world_size=4)
dist.barrier()
if fault == "asleep":
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
if fault == "slow clean-up":
    from rankfilter import log_errors
else:
    log_errors = contextlib.nullcontext
try:
    with log_errors():
        train()
finally:
    if fault == "slow clean-up":
        dist.destroy_process_group()
        time.sleep(60 * (rank == 2))
