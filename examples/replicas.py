"""Three trainers retry a failed attempt and push their weights to two engines, and rank 0 checks before each step.

    torchrun --nproc-per-node 5 examples/replicas.py [--flip RANK] [--stale RANK ...]
    rankfilter check logs/

From step 3 on, --flip changes one bit on a trainer (0-2), and a --stale engine (3 or 4) keeps its old weights.
"""

import argparse
import logging

import torch
import torch.distributed as dist
from torch import nn

import rankfilter
from rankfilter import events

TRAINERS = [0, 1, 2]
log = logging.getLogger("job")


def train(model, step, group, flip):
    for attempt in range(3):
        model.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean() * (torch.nan if (step, attempt, rank) == (1, 0, 1) else 1)
        loss.backward()
        losses = [None] * len(TRAINERS)
        dist.all_gather_object(losses, loss.item(), group)
        failed = [cell for cell, value in enumerate(losses) if value != value]
        if not failed:
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
            if (step, rank) == (3, flip):
                model.module.bias.data.view(torch.int32)[0] ^= 1 << 16  # An update may round the lowest away.
        events.emit(events.WeightChecksum(step, events.checksum(model), attempt=attempt))
        if rank == 0:
            outcomes = {cell: "error" if cell in failed else "retry" if failed else "ok" for cell in TRAINERS}
            events.emit(events.StepEnd(step, outcomes, attempt))
        if not failed:
            return attempt
    raise RuntimeError(f"step {step} failed three times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--flip", type=int)
    parser.add_argument("--stale", type=int, nargs="+", default=[])
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    rank, group, network = dist.get_rank(), dist.new_group(TRAINERS), nn.Linear(4, 2)
    rankfilter.configure(log_dir="logs", role="trainer" if rank in TRAINERS else "engine")
    model = nn.parallel.DistributedDataParallel(network, process_group=group) if rank in TRAINERS else network
    analyzer = events.Analyzer("logs")

    for step in range(5):
        if rank == 0 and step:
            for finding in analyzer.check():  # With strict=True, the first would stop the job.
                log.warning("step %s: %s", finding.step, finding.message)
        pushed = [train(model, step, group, args.flip), network.state_dict()] if rank in TRAINERS else [None, None]
        dist.broadcast_object_list(pushed, src=1)
        if rank not in TRAINERS:
            if step < 3 or rank not in args.stale:
                model.load_state_dict(pushed[1])
            events.emit(events.WeightChecksum(step, events.checksum(model), source="engine", attempt=pushed[0]))
    dist.destroy_process_group()
