"""A small DDP training loop that knows only the standard logging module.

    torchrun --standalone --nproc-per-node 4 examples/train.py

The console shows rank 0's lines and the error that rank 2 survives. Each rank's file under logs/ has all
that the rank logged.
"""

import logging
import logging.config
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from torch.nn.parallel import DistributedDataParallel

log = logging.getLogger("train")

STEPS = 5


def read_batch(step, rank):
    if (step, rank) == (3, 2):
        raise OSError(f"shard {rank} has a corrupt record")
    inputs = torch.randn(32, 8)
    return inputs, inputs.sum(dim=1, keepdim=True)


def train():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    log.info("training on %d ranks", dist.get_world_size())

    for step in range(1, STEPS + 1):
        try:
            inputs, targets = read_batch(step, rank)
        except OSError:
            log.exception("cannot read a batch; using the last one again", extra={"step": step})
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log.info("step %d done", step, extra={"step": step, "loss": loss})

    log.info("finished")


if __name__ == "__main__":
    logging.config.dictConfig(yaml.safe_load(Path(__file__).with_name("logging.yaml").read_bytes()))
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
