"""DDP training in which rank 0 alone evaluates, every few epochs and at shutdown, and owns the one tracker.

    torchrun --nproc-per-node 4 examples/evaluate.py

It writes out/metrics.csv and out/final.json.
"""

import json
import logging
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankfilter

log = logging.getLogger("train")

OUT = Path("out")
EPOCHS, EVALUATE_EVERY, GOOD_ENOUGH = 20, 3, 1e-3


class CsvTracker:
    """Stands for wandb.init(), a SummaryWriter or mlflow, so that the example needs none of them."""

    def __init__(self, path):
        path.parent.mkdir(exist_ok=True)
        self.file = path.open("w")

    def log(self, name, value, step):
        print(step, name, value, sep=",", file=self.file)

    def close(self):
        self.file.close()


def batch(size):
    inputs = torch.randn(size, 8)
    return inputs, inputs.sum(dim=1, keepdim=True)


@torch.no_grad()
def evaluate(module):
    """Takes the bare module: a forward pass through the DDP wrapper may be a collective."""
    inputs, targets = batch(1024)
    return torch.nn.functional.mse_loss(module(inputs), targets).item()


def write_report(module, epochs):
    report = {"epochs": epochs, "loss": evaluate(module)}
    (OUT / "final.json").write_text(json.dumps(report))
    return report


def train():
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracker = rankfilter.tracker(lambda: CsvTracker(OUT / "metrics.csv"))

    for epoch in range(1, EPOCHS + 1):
        for _ in range(4):
            inputs, targets = batch(32)
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        tracker.log("train", loss.item(), epoch)

        if epoch % EVALUATE_EVERY == 0:
            score = rankfilter.run_once(lambda: evaluate(model.module))
            tracker.log("eval", score, epoch)
            log.info("epoch %d: evaluation loss %.6f", epoch, score)
            if score < GOOD_ENOUGH:  # Every rank has the same score, so all stop together.
                break

    report = rankfilter.run_once(lambda: write_report(model.module, epoch))
    tracker.log("final", report["loss"], epoch)
    tracker.close()
    log.info("stopped after %d epochs", report["epochs"])


if __name__ == "__main__":
    rankfilter.configure(log_dir="logs")
    dist.init_process_group("gloo")
    try:
        with rankfilter.log_errors():
            train()
    finally:
        dist.destroy_process_group()
