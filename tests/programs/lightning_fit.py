"""Two steps of Lightning on two ranks, under the strategy that the command line names."""

import logging
import sys
import warnings

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def on_train_end(self):
        for name in ("job", "lightning.pytorch.trainer", "torchmetrics", "torch.distributed"):
            logging.getLogger(name).warning("a warning from %s", name)
        warnings.warn("a warning from warnings", stacklevel=1)
        logging.getLogger("lightning.pytorch").error("an error on rank %d", self.global_rank)


if __name__ == "__main__":
    options = {"accelerator": "cpu", "devices": 2, "max_steps": 2, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(strategy=sys.argv[1], **options).fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
